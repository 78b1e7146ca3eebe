"""Bands: the one form in which masks and tiles are held."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planner.ir.ranges import Ints, RangeTable, count_overlapping, ints, overlapping

ALL_ROWS = -1
UNBOUNDED = 1 << 40


class Bands(NamedTuple):
    """A table of bands, one array for each column.

    A band is the pairs (q, k) of [q0, q1) x [k0, k1) with  min_offset <= q - k <= max_offset.

    A causal window of 3 has the offsets 0 to 2:     k 0 1 2 3
                                                   q 0 # . . .
                                                     1 # # . .
                                                     2 # # # .
                                                     3 . # # #

    row: the row of the batch, or ALL_ROWS.
    partial: 1 where a general mask hides some of the band's pairs.
    rank: who computes the band, once it has been cut into a tile.

    Every table is tight: each query and each key of a band's rectangle is in at least one of its pairs.
    """

    q0: Ints
    q1: Ints
    k0: Ints
    k1: Ints
    min_offset: Ints
    max_offset: Ints
    row: Ints
    partial: Ints
    rank: Ints

    @classmethod
    def of(
        cls,
        queries: tuple[ArrayLike, ArrayLike],
        keys: tuple[ArrayLike, ArrayLike],
        *,
        min_offset: ArrayLike = -UNBOUNDED,
        max_offset: ArrayLike = UNBOUNDED,
        row: ArrayLike = ALL_ROWS,
        partial: ArrayLike = 0,
    ) -> "Bands":
        columns = (np.atleast_1d(ints(column)) for column in (*queries, *keys, min_offset, max_offset, row, partial, 0))
        return cls(*np.broadcast_arrays(*columns)).tight()

    @classmethod
    def concat(cls, tables: Sequence["Bands"]) -> "Bands":
        if not tables:
            return cls.of((0, 0), (0, 0))
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    @property
    def size(self) -> int:
        return len(self.q0)

    def select(self, which: NDArray[Any] | slice) -> "Bands":
        return Bands._make([column[which] for column in self])

    def joined(self, other: "Bands") -> "Bands":
        return Bands.concat([self, other])

    def flipped(self) -> "Bands":
        """With queries and keys in each other's place."""
        return self._replace(
            q0=self.k0, q1=self.k1, k0=self.q0, k1=self.q1, min_offset=-self.max_offset, max_offset=-self.min_offset
        )

    def tight(self) -> "Bands":
        """Shrink each rectangle and pair of diagonals to the band's pairs, and drop the empty bands."""
        q0, q1 = np.maximum(self.q0, self.k0 + self.min_offset), np.minimum(self.q1, self.k1 + self.max_offset)
        k0, k1 = np.maximum(self.k0, q0 - self.max_offset), np.minimum(self.k1, q1 - self.min_offset)
        min_offset, max_offset = np.maximum(self.min_offset, q0 - k1 + 1), np.minimum(self.max_offset, q1 - 1 - k0)
        real = (q0 < q1) & (k0 < k1) & (min_offset <= max_offset)
        shrunk = Bands(q0, q1, k0, k1, min_offset, max_offset, self.row, self.partial, self.rank)
        return shrunk if np.count_nonzero(real) == len(real) else shrunk.select(real)

    def pairs(self) -> Ints:
        """The number of pairs in each band, with those that a general mask hides."""
        q0, q1, k0, k1 = self[:4]
        # Each corner of the rectangle, with each diagonal, bounds a triangle. The band is a signed sum of the eight.
        corners = np.array([q1 - k0, q0 - k1, q0 - k0, q1 - k1])
        from_near, past_far = np.maximum(corners - self.min_offset, 0), np.maximum(corners - (self.max_offset + 1), 0)
        twice = (from_near - past_far) * (from_near + past_far + 1)
        return ints((twice[0] + twice[1] - twice[2] - twice[3]) >> 1)

    def intersect(self, other: "Bands") -> "Bands":
        """The pairs that are in both tables."""
        i, j = self._candidates(other)
        same_row = (self.row[i] == other.row[j]) | (self.row[i] == ALL_ROWS) | (other.row[j] == ALL_ROWS)
        return self.select(i[same_row])._common(other.select(j[same_row])).tight()

    def disjoint(self) -> "Bands":
        """The same pairs, each in one band alone. All bands are for the same rows."""
        ordered = self.select(np.argsort(-self.pairs(), kind="stable"))
        # A piece gives way to the larger bands, one at a time. Its rank is meanwhile the number of its own band.
        pieces = ordered = ordered._replace(rank=np.arange(ordered.size))
        done = []
        while pieces.size:
            i, j = pieces._candidates(ordered)
            i, j = i[j < pieces.rank[i]], j[j < pieces.rank[i]]
            common = pieces.select(i)._common(ordered.select(j))._replace(rank=np.arange(len(i))).tight().rank
            larger = pieces.rank.copy()
            np.minimum.at(larger, i[common], j[common])
            covered = larger < pieces.rank
            done.append(pieces.select(~covered))
            pieces = pieces.select(covered)._without(ordered.select(larger[covered]))
        bands = Bands.concat(done)
        return bands._replace(rank=np.zeros_like(bands.rank))

    def _candidates(self, other: "Bands") -> tuple[Ints, Ints]:
        """The pairs of bands that overlap in their queries, or in their keys if those are fewer."""
        sides = [(*self[:2], *other[:2]), (*self[2:4], *other[2:4])]
        return overlapping(*min(sides, key=lambda side: count_overlapping(*side)))

    def _common(self, other: "Bands") -> "Bands":
        """What each band shares with the one in the same place of another table. It is not yet tight."""
        most, least = np.maximum, np.minimum
        return Bands(
            *(most(self.q0, other.q0), least(self.q1, other.q1), most(self.k0, other.k0), least(self.k1, other.k1)),
            *(most(self.min_offset, other.min_offset), least(self.max_offset, other.max_offset)),
            *(most(self.row, other.row), self.partial | other.partial, self.rank),
        )

    def _without(self, other: "Bands") -> "Bands":
        """Each band less the one in the same place of another table: what is above, below, left, right and between."""
        common = self._common(other)
        beside = self._replace(q0=common.q0, q1=common.q1)
        inside = beside._replace(k0=common.k0, k1=common.k1)
        pieces = [
            self._replace(q1=common.q0),
            self._replace(q0=common.q1),
            beside._replace(k1=common.k0),
            beside._replace(k0=common.k1),
            inside._replace(max_offset=common.min_offset - 1),
            inside._replace(min_offset=common.max_offset + 1),
        ]
        return Bands.concat(pieces).tight()

    def restrict_to_queries(self, queries: RangeTable) -> "Bands":
        """Cut the bands to the queries in each row of a table. That row becomes the `rank`."""
        band, held = overlapping(self.q0, self.q1, queries.start, queries.stop)
        cut = self.select(band)
        q0, q1 = np.maximum(cut.q0, queries.start[held]), np.minimum(cut.q1, queries.stop[held])
        return cut._replace(q0=q0, q1=q1, rank=queries.row[held]).tight()

    def restrict_to_keys(self, keys: RangeTable) -> "Bands":
        """Cut each band to the keys in its rank's row of a table."""
        which, k0, k1 = keys.cut(self.rank, self.k0, self.k1)
        q0, q1, min_offset, max_offset, row, partial, rank = (column[which] for column in (*self[:2], *self[4:]))
        return Bands(q0, q1, k0, k1, min_offset, max_offset, row, partial, rank).tight()

    def keys(self, ranks: int) -> RangeTable:
        """The keys that the bands of each rank read."""
        return RangeTable.of(ranks, self.rank, self.k0, self.k1)

    def queries(self, ranks: int) -> RangeTable:
        """The queries that the bands of each rank serve."""
        return RangeTable.of(ranks, self.rank, self.q0, self.q1)
