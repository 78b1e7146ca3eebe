"""What every trainer needs in order to treat the ranks of a replica as one process: gathers and random numbers."""

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.comm.mesh import ParallelDims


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


def gather_objects(parallel_dims: ParallelDims, value: Any) -> list[Any]:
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
        own = _generators(device) if world.index < parallel_dims.dp else None
        _set_generators(world.all_gather_objects(own)[parallel_dims.dp_index], device)
    else:
        share_generators(parallel_dims, device)


def share_generators(parallel_dims: ParallelDims, device: torch.device) -> None:
    """Give the ranks of a replica the first one's generators of torch, numpy and Python. Collective over it."""
    group, states = parallel_dims.cp_tp, _generators(device)
    if len({row[0] for row in group.all_gather([zlib.crc32(pickle.dumps(states))])}) > 1:
        _set_generators(group.all_gather_objects(None if group.index else states)[0], device)


def _generators(device: torch.device) -> tuple[Any, ...]:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).numpy()
    return torch.get_rng_state().numpy(), on_device, np.random.get_state(), random.getstate()


def _set_generators(states: tuple[Any, ...], device: torch.device) -> None:
    on_host, on_device, of_numpy, of_python = states
    torch.set_rng_state(torch.from_numpy(on_host.copy()))
    if on_device is not None:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(on_device.copy()), device)
    np.random.set_state(of_numpy)
    random.setstate(of_python)
