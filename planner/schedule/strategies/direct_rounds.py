"""Sort the keys that each rank lacks into rounds, none over the buffer limit, and all of about the same work.

A rank sends only between its steps. One that met its heaviest keys all in one round would hold up those that wait
for it, so every stretch of keys is spread over the rounds.
"""

from math import gcd

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import Ints, RangeTable, distinct, expand, total_by, totals_before

MOST_ROUNDS = 8192
_RANK = 1 << 32


def in_rounds(tiles: Bands, members: Ints, count: int, limit: int) -> RangeTable:
    """Row `round * ranks + rank` has the keys of `tiles` for that round. members: each rank's place in its ring."""
    ranks = len(members)
    rank, size, work = _stretches(tiles)
    start = totals_before(rank, size, ranks)
    stage = np.maximum(total_by(rank, work, ranks) // count, 1)[rank]
    # Pieces are no smaller than the pace and the buffer call for, since each becomes a tile.
    pieces = np.clip(np.maximum(-(-2 * size // limit), -(-2 * work // stage)), 1, np.minimum(size, count))
    which, index = expand(np.zeros_like(pieces), pieces)
    turn = (index * count + _staggered(rank, work // pieces + 1, ranks, count)[which]) // pieces[which]
    # Each member starts at another turn, so that no owner serves all at once.
    slot = rank[which] * count + (turn + members[rank[which]] * _stride(count)) % count
    order = np.argsort(slot, kind="stable")
    which, index = which[order], index[order]
    low, high = (start[which] + size[which] * each // pieces[which] for each in (index, index + 1))
    before = np.append(0, np.cumsum(high - low))
    edges = before[slot[order].searchsorted(np.arange(ranks)[:, None] * count + np.arange(count + 1))]
    edges = _capped(edges, limit).T
    first, last = edges[:-1].ravel(), edges[1:].ravel()
    row, piece = expand(before[1:].searchsorted(first, "right"), before[:-1].searchsorted(last))
    shift = low[piece] - before[piece]
    low, high = np.maximum(first[row] + shift, low[piece]), np.minimum(last[row] + shift, high[piece])
    return tiles.keys(ranks).slices(row % ranks, low, high).joined(row, count * ranks)


def _stretches(tiles: Bands) -> tuple[Ints, Ints, Ints]:
    """Each rank's keys, in order, as stretches that equally many of its queries read: rank, size and work."""
    opens, closes = tiles.rank * _RANK + tiles.k0, tiles.rank * _RANK + tiles.k1
    points = distinct(np.concatenate([opens, closes]))
    readers = -(-tiles.pairs() // (tiles.k1 - tiles.k0))
    change = total_by(points.searchsorted(np.append(opens, closes)), np.append(readers, -readers), len(points))
    density = np.cumsum(change)
    read = density.nonzero()[0]
    rank, density = points[read] // _RANK, density[read]
    first = np.flatnonzero(np.append(True, (rank[1:] != rank[:-1]) | (density[1:] != density[:-1])))
    size = np.add.reduceat(points[read + 1] - points[read], first)
    return rank[first], size, size * density[first]


def _staggered(rank: Ints, weight: Ints, ranks: int, count: int) -> Ints:
    """A phase below `count` for each stretch, so that a rank's pieces do not all fall in the same rounds."""
    share = (totals_before(rank, weight, ranks) + weight // 2) / total_by(rank, weight, ranks)[rank]
    return np.minimum((share * count).astype(np.int64), count - 1)


def _stride(count: int) -> int:
    """A step that visits each of `count` places, near the golden section so that any few visits lie far apart."""
    return next(step for step in range(count * 618 // 1000, count + 1) if gcd(step, count) == 1)


def _capped(edges: Ints, limit: int) -> Ints:
    """Move the edges between each rank's rounds until none is more than `limit` from the next."""
    room = np.arange(edges.shape[1]) * limit
    late_enough = np.maximum(edges - room, edges[:, -1:] - room[-1])
    capped: Ints = np.minimum.accumulate(late_enough, axis=1) + room
    return capped
