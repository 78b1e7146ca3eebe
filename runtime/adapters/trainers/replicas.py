"""What every trainer needs in order to treat the ranks of a replica as one process."""

from typing import Any

import torch
from torch import Tensor

from planner.backend import Compiled
from runtime.adapters.trainers.models import Wrapping
from runtime.comm.mesh import ParallelDims, parallel_dims_of
from runtime.comm.rng import broadcast_rng_state, get_rng_state, set_rng_state


class PlanMixin:
    """The base of the mixins for an `Accelerator` and for a strategy of Lightning."""

    _seqplan: Compiled
    _seqplan_wrapping: Wrapping

    @property
    def parallel_dims(self) -> ParallelDims:
        return parallel_dims_of(self._seqplan)

    @property
    def _stock(self) -> Any:
        return super()


def mix_in(instance: object, mixin: type) -> None:
    """Put the mixin's methods and properties in front of those of this one object's class. It still pickles."""
    # accelerate's loaders have a `__class__` property of their own.
    vars(object)["__class__"].__set__(instance, _mixed(type(instance), mixin))


def _mixed(base: type, mixin: type) -> type:
    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new, (base, mixin), state

    # Python changes an object's class only for one whose first base has the same layout in memory.
    first = type(base.__name__, (base,), {"__module__": base.__module__})
    bases = (first, *mixin.__mro__[:-1], base)
    return type(base.__name__, bases, {"__module__": base.__module__, "__reduce_ex__": reduce})


def _new(base: type, mixin: type) -> object:
    return object.__new__(_mixed(base, mixin))


def gather_tensors(parallel_dims: ParallelDims, x: Tensor) -> list[Tensor]:
    """The tensor of each replica's first rank, without a gradient. Their first dims may differ. Collective."""
    x, step = torch.atleast_1d(x.detach()), "gather from the replicas"
    row_bytes = x.shape[1:].numel() * x.element_size()
    shapes = parallel_dims.world.all_gather([len(x), row_bytes], step)
    if len(widths := {width for _, width in shapes}) > 1:
        raise ValueError(
            f"The ranks gather tensors whose rows have {' and '.join(map(str, sorted(widths)))} bytes. Give them one "
            "dtype, and pad all dims but the first, as accelerator.pad_across_processes does."
        )
    lengths = [shapes[first][0] for first in parallel_dims.first_ranks]
    table = x.new_zeros(parallel_dims.dp, max(lengths), *x.shape[1:])
    # All ranks make the groups, though only the first ones use them here.
    replicas, as_bytes = parallel_dims.replicas, table.view(parallel_dims.dp, table[0].numel()).view(torch.uint8)
    if table.numel():
        if parallel_dims.cp_tp.index == 0:
            table[parallel_dims.dp_index, : len(x)] = x
            as_bytes.copy_(replicas.fill_rows(as_bytes, step))
        as_bytes.copy_(parallel_dims.cp_tp.broadcast(as_bytes, step))
    return [rows[:length] for rows, length in zip(table, lengths, strict=True)]


def seed_replicas(parallel_dims: ParallelDims, device: torch.device) -> None:
    """Give the ranks of each replica the same random numbers. Collective.

    Where each rank has been seeded by its number, replica i takes those of rank i, as in a job without CP.
    """
    world = parallel_dims.world
    if parallel_dims.cp_tp.size == 1:
        return
    if len({seed for (seed,) in world.all_gather([torch.initial_seed() % (1 << 63)])}) == world.size:
        own = get_rng_state(device) if world.index < parallel_dims.dp else None
        set_rng_state(world.all_gather_objects(own)[parallel_dims.dp_index], device)
    else:
        broadcast_rng_state(parallel_dims.cp_tp, device)
