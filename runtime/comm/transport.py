"""All traffic between ranks, under rules that hold on gloo, NCCL and HCCL alike.

Buffers are contiguous, there are no tags, a step's messages go out in one batch with the receives first, a batch has
one message for a peer, nobody sends to itself, a group's first call is a collective, and each handle is awaited once.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Message = tuple[int, Tensor]
"""A peer's index in the group, and the contiguous tensor to send or to fill."""

Wait = Callable[[], None]
"""It returns when a transfer has ended. On an accelerator it is the current stream that waits, not the host."""


@dataclass(eq=False)
class Group:
    """Ranks that communicate. members: their global ranks. index: this rank's place. A lone rank has no handle."""

    members: tuple[int, ...]
    index: int
    handle: dist.ProcessGroup | None = None
    _greeted: set[str] = field(default_factory=set)

    @property
    def size(self) -> int:
        return len(self.members)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the group. It may overwrite `tensor`."""
        if tensor.dtype == torch.float64 and self._backend(tensor.device) == "hccl":
            # HCCL cannot add float64, so the members gather each other's bits and add them at home.
            table = tensor.new_zeros(self.size, *tensor.shape)
            table[self.index] = tensor
            return self.all_reduce(table.view(torch.int64)).view(torch.float64).sum(0)
        return self._collective(tensor, lambda wire: dist.all_reduce(wire, group=self.handle))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first member's tensor. It may overwrite `tensor`."""
        return self._collective(tensor, lambda wire: dist.broadcast(wire, self.members[0], group=self.handle))

    def all_gather(self, numbers: list[int]) -> list[list[int]]:
        """Each member's list of as many int64 numbers."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64)
        table[self.index] = torch.tensor(numbers, dtype=torch.int64)
        return self.all_reduce(table).tolist()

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
            self.all_reduce(torch.zeros(1, device=wire))
        landing = [(peer, t if wire == device else torch.empty_like(t, device=wire)) for peer, t in receives]
        operations = [dist.P2POp(dist.irecv, t, self.members[peer], self.handle) for peer, t in landing]
        operations += [dist.P2POp(dist.isend, t.to(wire), self.members[peer], self.handle) for peer, t in sends]
        peers = [operation.peer for operation in operations]
        # torch_npu replaces this function, so it is looked up at each call.
        handles = _naming(step, peers, dist.batch_isend_irecv, operations) if operations else []

        def wait() -> None:
            for index, handle in enumerate(handles):
                _naming(step, peers[index : index + 1] if len(handles) == len(peers) else peers, handle.wait)
            operations.clear()
            for (_, tensor), (_, landed) in zip(receives, landing, strict=True):
                if landed is not tensor:
                    tensor.copy_(landed)

        return wait

    def all_to_all(self, step: str, sent: Tensor, sends: list[int], received: Tensor, receives: list[int]) -> Wait:
        """Start an all-to-all of flat tensors. sends, receives: how many elements go to, and come from, each member."""
        wire = self._wire_device(sent.device, point_to_point=True)
        landing = received if wire == received.device else torch.empty_like(received, device=wire)
        peers = [member for index, member in enumerate(self.members) if index != self.index]
        start = partial(dist.all_to_all_single, group=self.handle, async_op=True)
        handles = [_naming(step, peers, start, landing, sent.to(wire), receives, sends)]

        def wait() -> None:
            _naming(step, peers, handles.pop().wait)
            if landing is not received:
                received.copy_(landing)

        return wait

    def _collective(self, tensor: Tensor, call: Callable[[Tensor], Any]) -> Tensor:
        if self.handle is None:
            return tensor
        wire = tensor.to(self._wire_device(tensor.device)).contiguous()
        call(wire)
        return wire.to(tensor.device)

    @cached_property
    def _backends(self) -> dict[str, str]:
        return _backends(self.handle)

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


@contextmanager
def gloo_batch_scheduling() -> Iterator[None]:
    """The threads of a gloo group that is made inside do not take the core from a running thread when they wake.

    Where no core is free, gloo's socket thread would stop the thread that is posting a message, and then spin on that
    thread's lock for the rest of a time slice. New threads inherit Linux's batch policy from their maker, whose own
    policy is put back. A policy that the user has chosen, and the threads of other backends, are left alone.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and set(_backends(None).values()) == {"gloo"}:
            with suppress(OSError):  # Some sandboxes forbid these calls.
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _backends(handle: dist.ProcessGroup | None) -> dict[str, str]:
    """For each type of device. None is the default group."""
    return dict(entry.split(":") for entry in dist.get_backend_config(handle).split(","))


def _naming(step: str, peers: list[int], call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        ranks = ", ".join(map(str, sorted(set(peers))))
        raise RuntimeError(f"Step '{step}' on rank {dist.get_rank()} lost rank {ranks}: {error}") from error
