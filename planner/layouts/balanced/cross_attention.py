"""The balanced layout of a sequence of keys alone: even tokens, each on a rank that reads it if one has room."""

import numpy as np

from planner.ir.ranges import RangeTable, ints, split_points


def near_readers(length: int, needs: RangeTable) -> RangeTable:
    """needs: the keys that the queries of each rank see. Ranks that see the fewest choose first."""
    shares, free = np.diff(split_points(length, needs.rows)), RangeTable.whole(1, length)
    first, chosen = ints([0]), {}
    for rank in np.argsort(needs.sizes(), kind="stable").tolist():
        own = (free & needs.take(ints([rank]))).slices(first, first, shares[rank, None])
        chosen[rank], free = own.ranges(0), free - own
    layout = RangeTable.from_lists([chosen[rank] for rank in range(needs.rows)])
    room = shares - layout.sizes()
    return layout | free.slices(np.zeros_like(room), np.cumsum(room) - room, np.cumsum(room))
