"""The additive masks of the strips along a diagonal, as views of a few tables."""

import torch
from torch import Tensor

from runtime.kernels.base import Tile
from runtime.kernels.cpu.tiling import STRIP, VECTOR, WIDEST_STRIP

_MOST_TABLES = 8


class BandMasks:
    """A table is STRIP rows of a band of some span, with room for the hidden keys that fill a strip's vectors."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._tables: dict[int, Tensor] = {}
        self._views: dict[tuple[int, int, int, int], Tensor] = {}

    def of(self, strip: Tile) -> Tensor:
        """[queries, keys]: 0 between the two diagonals, and -inf outside."""
        corner = strip.q0 - strip.k0
        form = (strip.q1 - strip.q0, strip.k1 - strip.k0, corner - strip.max_offset, corner - strip.min_offset)
        if form not in self._views:
            self._views[form] = self._view(*form)
        return self._views[form]

    def _view(self, queries: int, keys: int, first: int, last: int) -> Tensor:
        """The first query sees the keys from `first` to `last`, and each later one sees them moved by one."""
        # A diagonal that hides nothing can move further out, so all strips that have only one share a table.
        reach = -(-keys // WIDEST_STRIP) * WIDEST_STRIP + STRIP
        if first + queries <= 1:
            first = last - reach
        elif last >= keys - 1:
            last = first + reach
        return self._table(last - first + 1)[:queries].narrow(1, VECTOR - first, keys)

    def _table(self, span: int) -> Tensor:
        if span not in self._tables:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
                self._views.clear()
            width = span + STRIP + 2 * VECTOR
            table = self._tables[span] = torch.full((STRIP, width), -torch.inf, dtype=self._dtype, device="cpu")
            table.as_strided((STRIP, span), (width + 1, 1), VECTOR).zero_()
        return self._tables[span]
