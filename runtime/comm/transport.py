"""All traffic between ranks, under rules that hold on gloo, NCCL and HCCL alike.

Buffers are contiguous, there are no tags, a step's messages go out in one batch with the receives first, a batch has
one message for a peer, nobody sends to itself, a group's first call is a collective, and each handle is awaited once.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.base.process_groups import backends_of, device_identity
from runtime.base.rng import derive_seed
from runtime.comm.connection import Connection

Value = TypeVar("Value")

Message = tuple[int, Tensor]
"""A peer's index in the group, and the contiguous tensor to send or to fill."""

Wait = Callable[[], None]
"""It returns when a transfer has ended. On an accelerator it is the current stream that waits, not the host."""


@dataclass(eq=False)
class Group(Connection):
    """Ranks that communicate. The argument `step` names a transfer in the error that its failure raises."""

    _greeted: set[str] = field(default_factory=set)

    def all_reduce(self, tensor: Tensor, step: str = "all-reduce", *, maximum: bool = False) -> Tensor:
        """The sum over the group, or the maximum. It may overwrite `tensor`."""
        if tensor.dtype == torch.float64 and self._backend(tensor.device) == "hccl":
            # HCCL cannot add float64, so the members gather each other's bits and add them at home.
            table = tensor.new_zeros(self.size, *tensor.shape)
            table[self.index] = tensor
            table = self.all_reduce(table.view(torch.int64), step).view(torch.float64)
            return table.amax(0) if maximum else table.sum(0)
        if tensor.dtype in (torch.int16, torch.uint16, torch.uint32):  # No back end adds these.
            return self.all_reduce(tensor.long(), step, maximum=maximum).to(tensor.dtype)
        reduce = partial(dist.all_reduce, op=dist.ReduceOp.MAX) if maximum else dist.all_reduce
        return self._collective(step, tensor, reduce)

    def broadcast(self, tensor: Tensor, step: str = "broadcast") -> Tensor:
        """The first member's tensor. It may overwrite `tensor`."""
        return self._collective(step, tensor, lambda wire, **options: dist.broadcast(wire, self.members[0], **options))

    def all_gather(self, numbers: list[int], step: str = "all-gather") -> list[list[int]]:
        """Each member's list of as many int64 numbers."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64)
        table[self.index] = torch.tensor(numbers, dtype=torch.int64)
        return self.all_reduce(table, step).tolist()

    def fill_rows(self, table: Tensor, step: str = "all-gather") -> Tensor:
        """Each member has written its own row of a [members, ...] tensor. Returns the tensor with all of them."""

        def gather(wire: Tensor, **options: Any) -> Any:
            by_rank = [wire[self.members.index(member)] for member in sorted(self.members)]
            return dist.all_gather(by_rank, wire[self.index].clone(), **options)

        return self._collective(step, table, gather)

    def all_gather_objects(self, value: Any, step: str = "all-gather") -> list[Any]:
        """Each member's value, which must pickle."""
        if self.handle is None:
            return [value]
        values = [None] * self.size
        self.begin(step)
        self.attempt(step, self.peers, dist.all_gather_object, values, value, self.handle)
        self.pending -= 1
        # torch orders a group's ranks by their global rank.
        by_rank = dict(zip(sorted(self.members), values, strict=True))
        return [by_rank[member] for member in self.members]

    def broadcast_object(self, value: Value, step: str = "broadcast") -> Value:
        """The first member's value, which must pickle."""
        pickled = pickle.dumps(None if self.index else value)
        size = int(self.broadcast(torch.tensor([len(pickled)], device="cpu"), step))
        data = torch.frombuffer(bytearray(size if self.index else pickled), dtype=torch.uint8)
        received = self.broadcast(data, step)
        return cast(Value, pickle.loads(received.numpy().tobytes())) if self.index else value

    def all_gather_text(self, text: str, limit: int = 2048) -> list[str]:
        rows = self.all_gather(list(text.encode(errors="replace")[:limit].ljust(limit, b"\0")))
        return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in rows]

    def post(self, step: str, sends: list[Message], receives: list[Message], device: torch.device) -> Wait:
        """Start some messages and return the function that awaits them. Every member calls this, even if idle."""
        if self.handle is None:
            return lambda: None
        wire = self._wire_device(device, point_to_point=True)
        if wire.type not in self._greeted:
            self._greeted.add(wire.type)
            self.all_reduce(torch.zeros(1, device=wire), step)
        landing = [(peer, t if wire == device else torch.empty_like(t, device=wire)) for peer, t in receives]
        on_gloo = self._begin(step, wire)
        operations = [dist.P2POp(dist.irecv, t, self.members[peer], self.handle) for peer, t in landing]
        operations += [dist.P2POp(dist.isend, t.to(wire), self.members[peer], self.handle) for peer, t in sends]
        self.meter.add(bytes_sent=sum(t.nbytes for _, t in sends))
        peers = [operation.peer for operation in operations]
        # torch_npu replaces this function, so it is looked up at each call.
        handles = self.attempt(step, peers, dist.batch_isend_irecv, operations) if operations else []

        def wait() -> None:
            with self.meter.stalled(wire):
                for index, handle in enumerate(handles):
                    awaited = peers[index : index + 1] if len(handles) == len(peers) else peers
                    self.attempt(step, awaited, partial(self.wait_for_message, handle) if on_gloo else handle.wait)
            self.pending -= 1
            operations.clear()
            for (_, tensor), (_, landed) in zip(receives, landing, strict=True):
                if landed is not tensor:
                    tensor.copy_(landed)

        return wait

    def all_to_all(self, step: str, sent: Tensor, sends: list[int], received: Tensor, receives: list[int]) -> Wait:
        """Start an all-to-all of flat tensors. sends, receives: how many elements go to, and come from, each member."""
        wire = self._wire_device(sent.device, point_to_point=True)
        landing = received if wire == received.device else torch.empty_like(received, device=wire)
        on_gloo = self._begin(step, wire)
        self.meter.add(bytes_sent=(sum(sends) - sends[self.index]) * sent.itemsize)
        start = partial(dist.all_to_all_single, group=self.handle, async_op=True)
        handles = [self.attempt(step, self.peers, start, landing, sent.to(wire), receives, sends)]

        def wait() -> None:
            handle = handles.pop()
            with self.meter.stalled(wire):
                self.attempt(step, self.peers, partial(self.wait_for_collective, handle) if on_gloo else handle.wait)
            self.pending -= 1
            if landing is not received:
                received.copy_(landing)

        return wait

    def _begin(self, step: str, wire: torch.device) -> bool:
        """Whether gloo carries the transfer, so that the host waits for it."""
        on_gloo = self._backends.get(wire.type) == "gloo"
        if not on_gloo and not self.on_device:
            self._check_devices(wire)
            self.on_device = True
        self.begin(step)
        return on_gloo

    def _check_devices(self, wire: torch.device) -> None:
        """NCCL and HCCL refuse two ranks on one device, in words that do not say what to change."""
        if self._backends.get("cpu") != "gloo" or wire.type == "meta":
            return
        devices = [row[0] for row in self.all_gather([derive_seed(device_identity(wire))], "compare the devices")]
        shared = [rank for rank, device in zip(self.members, devices, strict=True) if devices.count(device) > 1]
        if shared:
            raise ValueError(
                f"Ranks {', '.join(map(str, shared))} share a device: this rank's tensors are on {wire}. That happens "
                "when model.cuda() runs before each rank has chosen its device. Begin the script with "
                'torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"])), and start one rank for each device.'
            )

    def _collective(self, step: str, tensor: Tensor, call: Callable[..., Any]) -> Tensor:
        if self.handle is None:
            return tensor
        wire = tensor.to(self._wire_device(tensor.device)).contiguous()
        if self._begin(step, wire.device):
            work = call(wire, group=self.handle, async_op=True)
            self.attempt(step, self.peers, self.wait_for_collective, work)
        else:
            self.attempt(step, self.peers, partial(call, wire, group=self.handle))
        self.pending -= 1
        return wire.to(tensor.device)

    @cached_property
    def _backends(self) -> dict[str, str]:
        return backends_of(self.handle)

    def _backend(self, device: torch.device) -> str | None:
        return None if self.handle is None else self._backends[self._wire_device(device).type]

    def _wire_device(self, device: torch.device, *, point_to_point: bool = False) -> torch.device:
        """Where a tensor must be for this group to carry it."""
        backends = self._backends
        if device.type == "cpu" and "cpu" not in backends:
            return torch.device(next(iter(backends)), torch.accelerator.current_device_index())
        if device.type not in backends or (point_to_point and backends[device.type] == "gloo"):
            return torch.device("cpu")
        return device
