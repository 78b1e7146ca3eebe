"""The shape of one sequence in one batch: its length, and the documents and padding of each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

_FEW_ROWS = 8


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a batch.

    documents: lengths that add up to the row's. Padding counts as part of a document beside it.
    padding: ascending [start, stop) ranges of positions that no query sees.
    prefixes: for each document, how many leading tokens see each other under a prefix-LM mask.
    unseen: like `padding`, but the queries there are computed as all others are.
    chunks: lengths that add up to the row's, in place of the even chunks of a layer that has `chunk`.
    blocks: [start, stop) ranges whose tokens see each other both ways under a causal mask.
    parents: for each document, the earlier one that it continues, or -1. Empty where none continues another.
    """

    documents: tuple[int, ...]
    padding: tuple[tuple[int, int], ...] = ()
    prefixes: tuple[int, ...] = ()
    unseen: tuple[tuple[int, int], ...] = ()
    chunks: tuple[int, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()
    parents: tuple[int, ...] = ()

    def real_tokens(self) -> NDArray[np.bool_]:
        """False at the positions that no query sees."""
        real = np.ones(sum(self.documents), dtype=bool)
        for start, stop in (*self.padding, *self.unseen):
            real[start:stop] = False
        return real


@dataclass(frozen=True, slots=True)
class Shape:
    """`rows` has one entry where all rows are alike. `batch` is None where any number of rows fits.

    homes: where each rank has brought its own batch, the tokens of each. They lie end to end in the one row.
    """

    rows: tuple[Row, ...]
    batch: int | None = None
    homes: tuple[int, ...] = ()

    @classmethod
    def of_ranks(cls, batches: Sequence["Shape"]) -> "Shape":
        rows = [row for each in batches for row in each.rows * ((each.batch or 1) // len(each.rows))]
        starts = accumulate((sum(row.documents) for row in rows), initial=0)
        placed = list(zip(rows, starts, strict=False))
        padding, unseen, blocks = (
            tuple((at + start, at + stop) for row, at in placed for start, stop in getattr(row, key))
            for key in ("padding", "unseen", "blocks")
        )
        documents, prefixes = (tuple(n for row in rows for n in getattr(row, key)) for key in ("documents", "prefixes"))
        homes = tuple(each.length * (each.batch or 1) for each in batches)
        return cls((Row(documents, padding, prefixes, unseen, blocks=blocks),), 1, homes)

    @classmethod
    def of_rows(cls, rows: Sequence[Row]) -> "Shape":
        return cls((rows[0],) if len(set(rows)) == 1 else tuple(rows), len(rows))

    @property
    def length(self) -> int:
        return sum(self.rows[0].documents)

    @property
    def packed(self) -> bool:
        return any(len(row.documents) > 1 for row in self.rows)

    @property
    def is_tree(self) -> bool:
        return any(row.parents for row in self.rows)

    def segments(self) -> list[int]:
        """The lengths between the document boundaries of all rows, which one layout must serve."""
        return [stop - start for start, stop in pairwise(self._boundaries())]

    def layout_segments(self) -> list[int]:
        """The segments that a layout cuts one by one.

        Each row is cut wherever any row has a boundary, so the tiles would grow with the square of the rows. Beyond a
        few rows, neighbouring segments are therefore joined until there are as many as one row has documents.
        """
        ends = self._boundaries()
        if len(self.rows) > _FEW_ROWS:
            count = min(max(len(row.documents) for row in self.rows), len(ends) - 1)
            ends = [ends[index * (len(ends) - 1) // count] for index in range(count + 1)]
        return [stop - start for start, stop in pairwise(ends)]

    def _boundaries(self) -> list[int]:
        return sorted({end for row in self.rows for end in accumulate(row.documents, initial=0)})
