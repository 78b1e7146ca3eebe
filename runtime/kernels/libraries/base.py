"""What a library is given, and what it must do.

A call's tiles lie end to end in contiguous [tokens, heads, dim] tensors. Its log-sum-exp is [heads, tokens].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.kernels.base import Tile
from runtime.kernels.device.varlen import PackedRanges
from runtime.kernels.device.windows import Window, grouped, sorted_out
from runtime.kernels.score_mod import ScoreMod

DTYPES = (torch.float16, torch.bfloat16)
# The libraries put the tiles of a call on an axis of their grid that ends here.
_MOST_TILES = 65535


class LibraryCall(NamedTuple):
    """overlaps: a transfer may run beside the call."""

    queries: PackedRanges
    keys: PackedRanges
    window: Window
    overlaps: bool

    @classmethod
    def of(cls, window: Window, tiles: list[Tile], device: torch.device, *, overlaps: bool) -> "LibraryCall":
        q0, q1, k0, k1 = np.array(tiles, dtype=np.int64).T[:4]
        return cls(PackedRanges(q0, q1, device), PackedRanges(k0, k1, device), window, overlaps)

    @property
    def cu_seqlens(self) -> tuple[Tensor, Tensor]:
        return self.queries.device_cu_seqlens, self.keys.device_cu_seqlens


@dataclass
class ShapeBudget:
    """cuDNN builds a plan for each new shape, in 50 ms to 1 s. A seqplan plan pays for only so many odd shapes."""

    limit: int = 24
    shapes: set[tuple[int, int, Window]] = field(default_factory=set)

    def admits(self, tile: Tile) -> bool:
        shape = (tile.q1 - tile.q0, tile.k1 - tile.k0, Window.of(tile))
        if len(self.shapes) < self.limit:
            self.shapes.add(shape)
        return shape in self.shapes


class Room(NamedTuple):
    """smallest: the shortest side that is worth a call. budget: None where shapes will not repeat.

    tokens: the most queries, and the most keys, that a call may gather. Tiles may share theirs many times over.
    """

    smallest: int
    tokens: int
    budget: ShapeBudget | None


Calls = list[tuple[Window, list[Tile]]]


class Library(ABC):
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.version})"

    @property
    @abstractmethod
    def version(self) -> str:
        """Whatever tells one build from another."""

    def takes(self, window: Window, tile: Tile) -> bool:
        return True

    def cut(self, tiles: list[Tile], room: Room) -> tuple[Calls, list[Tile]]:
        """The tiles of each call, and those that it leaves. A call has one window, so a step mostly has one call."""
        taken, left = sorted_out(tiles, self.takes)
        groups = grouped(taken, self.takes) if taken else {}
        return [
            (window, part) for window, group in groups.items() for part in _within(sorted(group), room.tokens)
        ], left

    @abstractmethod
    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        """The output and the log-sum-exp, from q, k and v."""

    @abstractmethod
    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        """dq, dk and dv, from dout, q, k, v, and the merged output and log-sum-exp."""


def _within(tiles: list[Tile], most: int) -> Iterator[list[Tile]]:
    first = queries = keys = 0
    for index, tile in enumerate(tiles):
        queries, keys = queries + tile.q1 - tile.q0, keys + tile.k1 - tile.k0
        if index > first and (max(queries, keys) > most or index - first == _MOST_TILES):
            yield tiles[first:index]
            first, queries, keys = index, tile.q1 - tile.q0, tile.k1 - tile.k0
    yield tiles[first:]
