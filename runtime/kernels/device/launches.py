"""From the tiles of a step to the calls of a device kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planner.backend import ALL_ROWS
from runtime.kernels.base import Call, Tile
from runtime.kernels.device.varlen import PackedRanges, Span
from runtime.kernels.device.windows import FULL, Takes, Window, grouped, joined, sorted_out

# The largest piece for which a bias or a mask is built.
_MASKED_BLOCK = (1024, 2048)
# Tiles that share tokens each get a copy. A pack may have twice the tokens that the rank holds, or this many.
_SMALL_PACK = 1 << 16
_MOST_PADDING = 4


@dataclass(frozen=True)
class Limits:
    """What one call of a kernel can take.

    pads: the kernel's work space is as large as if every sequence were the longest.
    """

    sequences: int
    tokens: int = 1 << 30
    takes: Takes = lambda window, tile: True
    pads: bool = False


@dataclass(frozen=True, eq=False)
class Single:
    """A call on one tile, for all of its rows. masked: an explicit mask says what is visible, in place of a window."""

    tile: Tile
    window: Window
    masked: bool = False

    @property
    def queries(self) -> Span:
        return Span(*self.tile.queries)

    @property
    def keys(self) -> Span:
        return Span(*self.tile.keys)


@dataclass(frozen=True, eq=False)
class Pack:
    """A variable-length call, with a sequence for each tile and row. tables: what a kernel has worked out for it."""

    queries: PackedRanges
    keys: PackedRanges
    window: Window
    tables: dict[int, Any] = field(default_factory=dict)


Launch = Single | Pack


def launches(call: Call, tiles: list[Tile], limits: Limits) -> list[Launch]:
    """One call for each window, as far as the limits allow, and one for each block that needs a mask."""
    all_masked = call.scores.bias is not None or call.scores.mask is not None
    masked = [tile for tile in tiles if all_masked or tile.partial]
    banded = joined([tile for tile in tiles if not (all_masked or tile.partial)])
    if max(call.q.shape[1], call.k.shape[1]) > limits.tokens:
        banded = [block for tile in banded for block in tile.blocks(limits.tokens, limits.tokens)]
    banded, refused = sorted_out(banded, limits.takes)
    result: list[Launch] = []
    for window, group in grouped(banded, limits.takes).items():
        if limits.sequences == 1 or (len(group) == 1 and _stands_alone(group[0])):
            result += [Single(tile, Window.of(tile)) for tile in group]
        else:
            result += _packs(call, group, window, limits)
    size = [min(side, limits.tokens) for side in _MASKED_BLOCK]
    blocks = [block for tile in masked + refused for block in tile.blocks(*size)]
    return result + [Single(block, FULL, masked=True) for block in blocks]


def _stands_alone(tile: Tile) -> bool:
    """Flash attention caps a window at the number of keys, which only its variable-length call lets us raise."""
    return tile.is_rectangle or tile.q1 - tile.q0 <= tile.k1 - tile.k0


def _packs(call: Call, tiles: list[Tile], window: Window, limits: Limits) -> Iterator[Pack]:
    (batch, queries), keys = call.q.shape[:2], call.k.shape[1]
    sequences = sorted(
        (row * queries + tile.q0, row * queries + tile.q1, row * keys + tile.k0, row * keys + tile.k1)
        for tile in tiles
        for row in (range(batch) if tile.row == ALL_ROWS else [tile.row])
    )
    room = [min(max(2 * batch * held, _SMALL_PACK), limits.tokens) for held in (queries, keys)]
    pending = [np.array(sequences)]
    while pending:
        table = pending.pop()
        sizes = table[:, 1::2] - table[:, ::2]
        fitting = min(int((sizes.cumsum(0) <= room).all(1).sum()), limits.sequences)
        max_seqlen, total = sizes[:, 0].max(), sizes[:, 0].sum()
        if fitting < len(table):
            pending += [table[fitting:], table[:fitting]]
        elif limits.pads and len(table) * max_seqlen > max(_MOST_PADDING * total, _SMALL_PACK):
            short = sizes[:, 0] * _MOST_PADDING < max_seqlen
            pending += [table[short], table[~short]]
        else:
            q0, q1, k0, k1 = table.T
            yield Pack(PackedRanges(q0, q1, call.q.device), PackedRanges(k0, k1, call.q.device), window)
