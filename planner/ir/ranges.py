"""Sets of token positions, one set for each rank, with set algebra over all ranks at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planner.errors import TooLargeError

Ints = NDArray[np.int64]

# A (row, position) pair is packed in one integer, so that one sort or search serves every row.
_SHIFT = 32
_POSITION = (1 << _SHIFT) - 1


MAX_TABLE = 1 << 24


def check_table_size(entries: int) -> None:
    """Refuse a plan before its tables fill the memory."""
    if entries > MAX_TABLE:
        raise TooLargeError(
            f"The plan needs more than {MAX_TABLE:,} ranges or tiles, which is the limit. Use `layout: balanced` with "
            "`strategy: direct`, which keep each document on few ranks, or fewer documents, chunks or ranks."
        )


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, dtype=np.int64)


def expand(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """List the members of some ranges: the index of each member's range, and the member."""
    counts = np.maximum(stops - starts, 0)
    if not np.count_nonzero(counts > 1):
        which = counts.nonzero()[0]
        return which, starts[which]
    check_table_size(int(counts.sum()))
    which = np.arange(len(counts)).repeat(counts)
    return which, np.arange(len(which)) + (starts + counts - counts.cumsum())[which]


def distinct(values: Ints) -> Ints:
    """As `np.unique`, which hashes and is many times slower on tables that are nearly in order."""
    ordered = np.sort(values)
    new = np.ones(len(ordered), dtype=bool)
    new[1:] = ordered[1:] != ordered[:-1]
    return ordered[new]


def split_points(length: ArrayLike, pieces: int) -> Ints:
    """Where `torch.tensor_split` cuts each length: shape [..., pieces + 1]."""
    check_table_size(np.size(length) * pieces)
    size, extra = np.divmod(ints(length)[..., None], pieces)
    index = np.arange(pieces + 1)
    return ints(index * size + np.minimum(index, extra))


def total_by(group: Ints, values: Ints, groups: int) -> Ints:
    """Exact sums of `values` for each group."""
    totals = np.zeros(groups, dtype=np.int64)
    np.add.at(totals, group, values)
    return totals


def totals_before(group: Ints, values: Ints, groups: int) -> Ints:
    """For each value, the sum of those before it in its group. The groups must ascend."""
    totals = total_by(group, values, groups)
    return ints(values.cumsum() - values - (totals.cumsum() - totals)[group])


def overlapping(a_start: Ints, a_stop: Ints, b_start: Ints, b_stop: Ints) -> tuple[Ints, Ints]:
    """Indices (i, j) of every a[i] that overlaps b[j], in time that follows their number."""
    a_order, b_order = np.argsort(a_start, kind="stable"), np.argsort(b_start, kind="stable")
    a_sorted, b_sorted = a_start[a_order], b_start[b_order]
    i, b_inside = expand(b_sorted.searchsorted(a_start), b_sorted.searchsorted(a_stop))
    j, a_inside = expand(a_sorted.searchsorted(b_start, "right"), a_sorted.searchsorted(b_stop))
    return np.concatenate([i, a_order[a_inside]]), np.concatenate([b_order[b_inside], j])


def count_overlapping(a_start: Ints, a_stop: Ints, b_start: Ints, b_stop: Ints) -> int:
    """How many pairs `overlapping` would list."""
    return int((np.sort(b_start).searchsorted(a_stop) - np.sort(b_stop).searchsorted(a_start, "right")).sum())


@dataclass(frozen=True, eq=False)
class RangeTable:
    """For each of `rows` rows, a set of positions as ascending ranges that do not touch.

    A row is usually a rank, and the order of its positions is the order of the tokens in its tensors.
    """

    rows: int
    _low: Ints
    _high: Ints

    @classmethod
    def of(cls, rows: int, row: Ints, start: Ints, stop: Ints) -> "RangeTable":
        """The union of the given ranges, which may overlap, be empty and come in any order."""
        real = start < stop
        base = row[real] << _SHIFT
        low, high = np.sort(base + start[real]), np.sort(base + stop[real])
        opens = np.ones(len(low) + 1, dtype=bool)
        opens[1:-1] = low[1:] > high[:-1]
        return cls(rows, low[opens[:-1]], high[opens[1:]])

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[Sequence[int]]]) -> "RangeTable":
        flat = ints([(row, *pair) for row, pairs in enumerate(rows) for pair in pairs]).reshape(-1, 3)
        return cls.of(len(rows), *flat.T)

    @classmethod
    def whole(cls, rows: int, length: int) -> "RangeTable":
        return cls.of(rows, np.arange(rows), np.zeros(rows, np.int64), np.full(rows, length))

    @cached_property
    def row(self) -> Ints:
        return self._low >> _SHIFT

    @cached_property
    def start(self) -> Ints:
        return self._low & _POSITION

    @cached_property
    def stop(self) -> Ints:
        return self._high & _POSITION

    @cached_property
    def _before(self) -> Ints:
        """The number of positions ahead of each range, over all rows."""
        before = np.zeros(len(self._low) + 1, dtype=np.int64)
        (self._high - self._low).cumsum(out=before[1:])
        return before

    @cached_property
    def _first(self) -> Ints:
        """The index of each row's first range."""
        first = np.zeros(self.rows + 1, dtype=np.int64)
        np.bincount(self.row, minlength=self.rows).cumsum(out=first[1:])
        return first

    @cached_property
    def _single_rows(self) -> dict[int, "RangeTable"]:
        """A rank asks for its own row again in every step."""
        return {}

    def sizes(self) -> Ints:
        """The number of positions in each row."""
        before = self._before[self._first]
        return before[1:] - before[:-1]

    def ranges(self, row: int) -> list[tuple[int, int]]:
        own = slice(self._first[row], self._first[row + 1])
        return list(zip(self.start[own].tolist(), self.stop[own].tolist(), strict=True))

    def positions(self, row: int) -> Ints:
        own = slice(self._first[row], self._first[row + 1])
        return expand(self.start[own], self.stop[own])[1]

    def take(self, rows: Ints) -> "RangeTable":
        """A table whose row i is this table's row `rows[i]`."""
        if len(rows) == 1:
            row = int(rows[0])
            if row not in self._single_rows:
                self._single_rows[row] = self.part(row, row + 1)
            return self._single_rows[row]
        if not len(rows):
            return RangeTable(0, self._low[:0], self._high[:0])
        if len(rows) == self.rows and (rows == np.arange(self.rows)).all():
            return self
        new, index = expand(self._first[rows], self._first[rows + 1])
        shift = ((np.arange(len(rows)) - rows) << _SHIFT)[new]
        return RangeTable(len(rows), self._low[index] + shift, self._high[index] + shift)

    def part(self, first: int, last: int) -> "RangeTable":
        """The rows from `first` up to `last`, as a table of their own."""
        own, base = slice(self._first[first], self._first[last]), first << _SHIFT
        return RangeTable(last - first, self._low[own] - base, self._high[own] - base)

    def joined(self, into: Ints, rows: int) -> "RangeTable":
        """A table of `rows` rows, where each row i of this one is added to row `into[i]`."""
        return RangeTable.of(rows, into[self.row], self.start, self.stop)

    def cut(self, row: Ints, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints]:
        """The parts of some ranges that lie in the table: the range that each came from, start, stop."""
        base = row << _SHIFT
        which, index = expand(self._high.searchsorted(base + start, "right"), self._low.searchsorted(base + stop))
        return which, np.maximum(start[which], self.start[index]), np.minimum(stop[which], self.stop[index])

    def holds(self, row: Ints, start: Ints, stop: Ints) -> NDArray[np.bool_]:
        """Whether each of some non-empty ranges lies wholly in the table."""
        base = row << _SHIFT
        if not len(self._low):
            return np.zeros(len(row), dtype=bool)
        index = self._low.searchsorted(base + start, "right") - 1
        return np.logical_and(index >= 0, self._high[index] >= base + stop)

    def local(self, row: Ints, position: Ints) -> Ints:
        """The index, within its row, of each position. The table must hold them."""
        packed = (row << _SHIFT) + position
        index = self._high.searchsorted(packed, "right")
        return ints(self._before[index] + packed - self._low[index] - self._before[self._first[row]])

    def count_before(self, row: Ints, position: Ints) -> Ints:
        """How many positions of a row lie below each position, which the table need not hold."""
        packed = (row << _SHIFT) + position
        index = self._low.searchsorted(packed)
        beyond = np.maximum(np.append(0, self._high)[index] - packed, 0)
        return ints(self._before[index] - beyond - self._before[self._first[row]])

    def slices(self, row: Ints, low: Ints, high: Ints) -> "RangeTable":
        """A table whose row i has the positions of `row[i]` with an index from `low[i]` up to `high[i]`."""
        base, end = self._before[self._first[row]], self._before[self._first[row + 1]]
        low, high = base + np.maximum(low, 0), np.minimum(base + high, end)
        first = self._before[1:].searchsorted(low, "right")
        new, index = expand(first, np.where(low < high, self._before[:-1].searchsorted(high), first))
        shift = self.start[index] - self._before[index]
        start, stop = np.maximum(low[new] + shift, self.start[index]), np.minimum(high[new] + shift, self.stop[index])
        return RangeTable(len(row), (new << _SHIFT) + start, (new << _SHIFT) + stop)

    def split_evenly(self, pieces: int) -> "RangeTable":
        """Cut each row, in order, among `pieces` consecutive rows of a new table."""
        if pieces == 1:
            return self
        points = split_points(self.sizes(), pieces)
        return self.slices(np.repeat(np.arange(self.rows), pieces), points[:, :-1].ravel(), points[:, 1:].ravel())

    def __or__(self, other: "RangeTable") -> "RangeTable":
        columns = zip((self.row, self.start, self.stop), (other.row, other.start, other.stop), strict=True)
        return RangeTable.of(self.rows, *map(np.concatenate, columns))

    def __and__(self, other: "RangeTable") -> "RangeTable":
        if self.same(other):
            return self
        ours, theirs = expand(other._high.searchsorted(self._low, "right"), other._low.searchsorted(self._high))
        low, high = np.maximum(self._low[ours], other._low[theirs]), np.minimum(self._high[ours], other._high[theirs])
        return RangeTable(self.rows, low, high)

    def __sub__(self, other: "RangeTable") -> "RangeTable":
        gap_low = np.concatenate([[-1], other._high])
        gap_high = np.concatenate([other._low, [self.rows << _SHIFT]])
        which, gap = expand(gap_high.searchsorted(self._low, "right"), gap_low.searchsorted(self._high))
        low, high = np.maximum(self._low[which], gap_low[gap]), np.minimum(self._high[which], gap_high[gap])
        return RangeTable(self.rows, low, high)

    def same(self, other: "RangeTable") -> bool:
        return self._low.tobytes() == other._low.tobytes() and self._high.tobytes() == other._high.tobytes()
