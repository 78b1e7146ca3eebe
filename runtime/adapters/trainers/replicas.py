"""What every trainer needs in order to treat the ranks of a replica as one process: gathers and random numbers."""

from typing import Any

import torch
from torch import Tensor

from runtime.comm.mesh import ParallelDims
from runtime.comm.rng import broadcast_rng_state, get_rng_state, set_rng_state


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


def gather_objects(parallel_dims: ParallelDims, value: object) -> list[Any]:
    """The value of each replica's first rank. Collective."""
    own = value if parallel_dims.cp_tp.index == 0 else None
    values = parallel_dims.world.all_gather_objects(own, "gather from the replicas")
    return [values[first] for first in parallel_dims.first_ranks]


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
