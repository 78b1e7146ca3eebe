"""Keep a model's weights equal on all the ranks that hold them."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.base.rng import derive_seed
from runtime.base.torch_internals import inner_tensors, parameters_in
from runtime.comm.dtensor import axes_within, is_dtensor, is_split_by_expert, own_part
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.parallel.buckets import broadcast
from runtime.parallel.engines import is_cut_by_an_engine

_DIFFERENT = "The ranks' models have different parameters. Add the same modules on every rank"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class WeightSync:
    """Weights may be added or changed at any time, on any rank, so each forward compares their checksums."""

    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        self._compiled = compiled
        self._model = model
        self._shared_buffers: set[str] = set()
        self._repairs = 0

    def share(self) -> None:
        """Give all ranks the first rank's parameters and buffers. Collective."""
        parallel_dims = parallel_dims_of(self._compiled)
        self._broadcast(parallel_dims.world, parallel_dims.dp_cp)

    def keep_equal(self, *, with_replicas: bool) -> None:
        """Give the first rank's weights to ranks that have others. Collective over a replica, or over all of them."""
        parallel_dims = parallel_dims_of(self._compiled)
        everyone = parallel_dims.world if with_replicas else parallel_dims.cp_tp
        data = parallel_dims.dp_cp if with_replicas else parallel_dims.cp
        if everyone.size == 1:
            return
        if parallel_dims.ep > 1 and self._compiled.spec.topology.weights == "replicated":
            self._keep_experts_equal(parallel_dims.of_experts.dp_cp)
        whole, cut = self._held(parameters_in(self._model))
        shapes = derive_seed([(x.shape, x.dtype) for x in whole])
        rows = everyone.all_gather([shapes, *_checksums(whole, cut), parallel_dims.tp.index], "compare the weights")
        if len({row[0] for row in rows}) > 1:
            raise ValueError(f"{_DIFFERENT}.")
        if len({tuple(row[1:]) for row in rows}) > parallel_dims.tp.size or len({row[1] for row in rows}) > 1:
            self._broadcast(everyone, data)
            self._repairs += 1
            if self._repairs == 3:
                warnings.warn(
                    "The ranks' weights keep drifting apart, as under an optimizer that rounds at random with a seed "
                    "for each rank. Each time, all ranks get the first one's, which costs a broadcast.",
                    stacklevel=2,
                )

    def _keep_experts_equal(self, holders: Group) -> None:
        own = [own_part(x) for x in parameters_in(self._model) if is_split_by_expert(x)]
        if holders.size > 1 and len({row[0] for row in holders.all_gather(_checksums(own), "compare the experts")}) > 1:
            broadcast(holders, own)

    def _broadcast(self, everyone: Group, data: Group) -> None:
        """A buffer is shared once, since each replica may then keep statistics of its own in it."""
        names = derive_seed([name for name, _ in self._model.named_parameters()])
        if len({row[0] for row in everyone.all_gather([names], "compare the weights")}) > 1:
            raise ValueError(f"{_DIFFERENT}, in the same order: a loop over a set takes another in each process.")
        buffers = {name: x for name, x in buffers_by_name(self._model).items() if name not in self._shared_buffers}
        whole, cut = self._held([*self._model.parameters(), *buffers.values()])
        broadcast(everyone, whole)
        broadcast(data, cut)
        if everyone is parallel_dims_of(self._compiled).world:
            self._shared_buffers.update(buffers)

    def _held(self, tensors: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The memory that all ranks hold alike, and that which tensor parallelism has cut."""
        data = parallel_dims_of(self._compiled).dp_cp
        tensors = [x for x in tensors if not (x.is_meta or is_cut_by_an_engine(x))]
        meshes = {x.device_mesh: x for x in tensors if is_dtensor(x)}
        over_data = {mesh for mesh, x in meshes.items() if axes_within(x, data)}
        cut = [own_part(x) for x in tensors if is_dtensor(x) and x.device_mesh not in over_data]
        return [part for x in tensors if not is_dtensor(x) for part in _memory_of(x)], cut


def buffers_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Sorted, since some models register them in the order of a set, which differs between processes."""
    return dict(sorted(model.named_buffers(), key=lambda item: item[0]))


def _memory_of(x: Any) -> Iterator[Tensor]:
    """A quantised weight has scales beside its codes: inside it in torchao, and as attributes in bitsandbytes."""
    if inner := inner_tensors(x):
        yield from (part for each in inner for part in _memory_of(each))
        return
    yield x.data
    state = getattr(x, "quant_state", None)
    owners = ((x, "SCB"), (state, "absmax"), (state, "offset"), (getattr(state, "state2", None), "absmax"))
    yield from (scale for owner, name in owners if isinstance(scale := getattr(owner, name, None), Tensor))


def _checksums(*groups: list[Tensor]) -> list[int]:
    """One for each group, from the sum of each tensor's bits. It reads each device once."""
    sums = [[_bits(x).sum() for x in group] for group in groups]
    devices = {x.device for group in sums for x in group}
    return [
        derive_seed(sorted(torch.stack(own).tolist() for d in devices if (own := [x for x in group if x.device == d])))
        for group in sums
    ]


def _bits(x: Tensor) -> Tensor:
    """In the widest words that fit, which a sum reads without a copy."""
    flat = x.reshape(-1)
    is_aligned = not (flat.nbytes % 8 or flat.storage_offset() * flat.itemsize % 8)
    return flat.view(torch.int64 if is_aligned and len(flat) else _WORDS[flat.itemsize])
