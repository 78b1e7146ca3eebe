"""The range algebra against Python's sets."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.ir.ranges import RangeTable, ints

tables = st.lists(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=4), min_size=3, max_size=3)


def as_sets(rows):
    return [{position for start, stop in row for position in range(start, stop)} for row in rows]


def members(table):
    return [set(table.positions(row).tolist()) for row in range(table.rows)]


@settings(derandomize=True, database=None, deadline=None)
@given(tables, tables)
def test_range_tables_behave_as_sets(first, second):
    a, b = RangeTable.from_lists(first), RangeTable.from_lists(second)
    pairs = list(zip(as_sets(first), as_sets(second), strict=True))
    assert members(a) == as_sets(first)
    assert members(a & b) == [x & y for x, y in pairs]
    assert members(a - b) == [x - y for x, y in pairs]
    assert (a - b).same(a - (a & b))
    assert members(a.take(ints([2, 2, 0]))) == [pairs[2][0], pairs[2][0], pairs[0][0]]
    assert members(a.joined(ints([1, 0, 1]), 2)) == [pairs[1][0], pairs[0][0] | pairs[2][0]]
    assert members(a.split_evenly(4)) == [set(part.tolist()) for x, _ in pairs for part in np.array_split(sorted(x), 4)]
    inside = [set(range(start, stop)) <= pairs[row][0] for row, start, stop in zip(b.row, b.start, b.stop, strict=True)]
    assert a.holds(b.row, b.start, b.stop).tolist() == inside
    assert a.local(a.row, a.start).tolist() == [
        sorted(pairs[r][0]).index(s) for r, s in zip(a.row, a.start, strict=True)
    ]
