"""Replicated code must see the same floats, and the same Python and numpy random numbers, on all ranks of a group."""

import pickle
import random
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.base.readback import read_back
from runtime.base.rng import derive_seed
from runtime.base.torch_internals import is_inferring_pipeline_shapes
from runtime.base.trees import tensors_in
from runtime.comm.consistency import agreement
from runtime.comm.mesh import ParallelDims

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHECKSUM_PARTS = 64


class Comparison(NamedTuple):
    """Whether some rank's model holds code of the caller's, and whether Python's or numpy's generators differ."""

    has_user_code: bool
    generators_differ: bool


def compare_ranks(
    parallel_dims: ParallelDims, arguments: Mapping[str, object], *, has_user_code: bool, with_replicas: bool
) -> Comparison:
    """Call it after `agreement`, which has compared the shapes and the integers. Collective.

    Raises on every rank where a float argument differs by more than rounding within a CP group.
    """
    group = parallel_dims.cp_tp
    if group.size == 1:
        return Comparison(False, False)
    floats = {
        name if index == 0 else f"{name}[{index}]": x.detach()
        for name in sorted(arguments)
        for index, x in enumerate(tensors_in(arguments[name]))
        if x.is_floating_point() and x.numel() and type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta
    }
    checksum = derive_seed([part.tolist() for part in read_back({n: _checksum(x) for n, x in floats.items()}).values()])
    generators = derive_seed(hash(random.getstate()[1]), zlib.crc32(pickle.dumps(np.random.get_state(legacy=False))))
    everyone = parallel_dims.world if with_replicas or parallel_dims.lockstep else group
    rows = everyone.all_gather([group.members[0], checksum, generators, has_user_code])
    ours = [row for row in rows if row[0] == group.members[0]]
    if len({(row[0], row[1]) for row in rows}) > len({row[0] for row in rows}):
        differs = len({row[1] for row in ours}) > 1 and not is_inferring_pipeline_shapes()
        # A list, since every rank must take part in each broadcast.
        names = [name for name, x in floats.items() if differs and not _close(x, group.broadcast(x.clone()))]
        with agreement(parallel_dims, with_replicas=with_replicas):
            if names:
                raise ValueError(
                    f"The ranks of a CP group disagree on {', '.join(names)}: rank {parallel_dims.rank} has other "
                    f"values than rank {group.members[0]}. Load the same batch and draw noise with the same seed on "
                    "all of them; only replicas take different batches."
                )
    return Comparison(any(row[3] for row in ours), len({row[2] for row in ours}) > 1)


def _checksum(x: Tensor) -> Tensor:
    bits = x.contiguous().view(-1).view(_BITS[x.element_size()])
    cut = len(bits) - len(bits) % _CHECKSUM_PARTS
    return torch.cat([bits[:cut].view(_CHECKSUM_PARTS, -1).sum(1), bits[cut:].long()])


def _close(x: Tensor, first: Tensor) -> bool:
    """Replicated kernels, such as an encoder that made this input, need not agree in the last bits."""
    rounding = max(4 * torch.finfo(x.dtype).eps, 1e-5 if x.dtype != torch.float64 else 1e-12)
    typical = float(first.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float32))
    return torch.allclose(x, first, rtol=rounding, atol=rounding * typical, equal_nan=True)
