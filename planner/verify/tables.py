"""The rows of all ranks for each step, gathered once."""

from collections.abc import Callable
from functools import cache

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import RangeTable, check_table_size
from planner.ir.steps import Messages, ShardSpec, Tiles, Transfer

# Up to here the verifier asks each rank for its own rows, as the runtime does. Beyond, that is too slow,
# and it reads each step's whole table, which the same code computes.
_ASK_EACH_RANK = 16


class Tables:
    """sound: the transfers that have been checked. Backward repeats those that fetch."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._entries = 0
        self.sound: set[Transfer] = set()
        self.held: Callable[[ShardSpec], RangeTable] = cache(ShardSpec.table)
        self.messages: Callable[[Transfer], tuple[Messages, Messages]] = cache(self._messages)
        self.tiles: Callable[[Tiles], Bands] = cache(self._tiles)

    def _messages(self, step: Transfer) -> tuple[Messages, Messages]:
        if self.ranks > _ASK_EACH_RANK:
            sides = step.messages()
            self._count(len(sides[0].tokens.start))
            return sides
        sends, receives = zip(*map(step.messages, range(self.ranks)), strict=True)
        return _stacked(sends), _stacked(receives)

    def _tiles(self, tiles: Tiles) -> Bands:
        table = tiles(None) if self.ranks > _ASK_EACH_RANK else Bands.concat([tiles(r) for r in range(self.ranks)])
        self._count(table.size)
        return table

    def _count(self, entries: int) -> None:
        self._entries += entries
        check_table_size(self._entries)


def _stacked(tables: tuple[Messages, ...]) -> Messages:
    offsets = np.cumsum([0, *(table.tokens.rows for table in tables)])
    rows = [(t.tokens.row + offset, t.tokens.start, t.tokens.stop) for t, offset in zip(tables, offsets, strict=False)]
    tokens = RangeTable.of(int(offsets[-1]), *map(np.concatenate, zip(*rows, strict=True)))
    senders, receivers, _, heads = zip(*tables, strict=True)
    return Messages(np.concatenate(senders), np.concatenate(receivers), tokens, np.concatenate(heads))
