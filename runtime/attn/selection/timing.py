"""Time a kernel on three kinds of tile, with its gathers and merges."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from planner.backend import pair_flops
from runtime.attn.selection.lone_rank import LoneRank
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice

# The side of a typical tile of each kind.
KINDS = {"large": 8192, "ragged long": 1024, "ragged short": 128}
_REPEATS, _QUEUED = 3, 4


class Rates(NamedTuple):
    """TFLOP/s on each of `KINDS`."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]


class _Sizes(NamedTuple):
    tokens: int
    heads: tuple[int, int]
    sides: tuple[int, ...]


# Enough work to fill the largest GPU, in about 1 GB. A dense mask or bias, or a CPU, cannot afford that.
_FULL = _Sizes(16384, (16, 4), tuple(KINDS.values()))
_DENSE = _Sizes(2048, (16, 4), (1024, 512, 128))
_CPU = _Sizes(512, (4, 2), (256, 128, 64))


def measure(kernels: KernelChoice, traits: Traits) -> Rates:
    traits = replace(traits, planned_mask=False)  # It concerns only the tiles on the edges of the mask.
    sizes = _CPU if traits.device.type == "cpu" else _DENSE if traits.mask or traits.bias else _FULL
    forward, backward = [], []
    for side in sizes.sides:
        documents = _documents(side, sizes.tokens)
        rank = LoneRank(traits, {"text": {"documents": documents}}, {}, cp=1, heads=sizes.heads)
        job, pairs = rank.job(kernels), sum(n * (n + 1) // 2 for n in documents) * rank.sizes.heads
        _, saved = rank.forward(job)
        seconds = _seconds(partial(rank.forward, job), traits.device)
        forward.append(pairs * pair_flops(rank.sizes, backward=False) / seconds / 1e12)
        seconds = _seconds(partial(rank.backward, job, saved), traits.device)
        backward.append(pairs * pair_flops(rank.sizes, backward=True) / seconds / 1e12)
    return Rates(tuple(forward), tuple(backward))


def _documents(side: int, tokens: int) -> list[int]:
    """Ragged lengths about `side`. Single tokens lie between them, as tiles that a library's call must skip."""
    if 2 * side >= tokens:
        return [side, side]
    return [side * 3 // 4 + 1, 1, side * 5 // 4 - 3, 1] * (tokens // side // 2)


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    """Several runs are queued at once, so that the host runs ahead of the device as it does in training."""
    queued, synchronize = 1 if device.type == "cpu" else _QUEUED, torch.get_device_module(device).synchronize
    readings = []
    for _ in range(1 + _REPEATS):
        synchronize(device)
        start = clock()
        for _ in range(queued):
            action()
        synchronize(device)
        readings.append((clock() - start) / queued)
    return min(readings[1:])


def clock() -> float:
    return time.perf_counter()
