"""Partition a cyclic ordering of chunks, so that each rank has as many tokens and as much work as any other.

Slide a segment that holds one share of the tokens along the ordering. On average it has one share of the work, so
somewhere it has just that. A rank takes that segment, the gap closes, and the same holds for what is left.
"""

import numpy as np

from planner.ir.ranges import Ints, total_by, totals_before

# A segment this close to its share of the work is as good as an exact one.
_TOLERANCE = 1 / 1024
_COARSE = 1 / 256
_NUDGE = 8
_FIRST_REACH = 256


def partition_evenly(ordering: Ints, sizes: Ints, work: Ints, ranks: int) -> Ints:
    """The owner of each chunk. Segments lie as near as they can to the wrap point, where the two ends meet."""
    owner = np.full(len(ordering), ranks - 1)
    tokens_left, work_left = int(sizes.sum()), int(work.sum())
    mean_rate = work_left / tokens_left
    for rank in range(ranks - 1):
        if not len(ordering):
            break
        tokens, reach = -(-tokens_left // (ranks - rank)), _FIRST_REACH
        rate = work_left / tokens_left
        # Leaning against the error so far keeps the near misses from piling up on the last ranks.
        rate *= 1 + (_TOLERANCE if rate > mean_rate else -_TOLERANCE) * 3 / 4
        while True:
            # Past half the ordering, the two sides overlap, so that a segment may begin anywhere.
            reach = min(reach, len(ordering))
            near = np.concatenate([ordering[-reach:], ordering[:reach]])
            segment = _even_segment(sizes[near], work[near], tokens, rate, anyhow=reach == len(ordering))
            if segment is not None:
                break
            reach *= 4
        taken = near[segment[0] : segment[1]]
        owner[taken] = rank
        tokens_left, work_left = tokens_left - int(sizes[taken].sum()), work_left - int(work[taken].sum())
        ordering = _without(ordering, segment[0] - reach, segment[1] - reach)
    return owner


def _even_segment(sizes: Ints, work: Ints, tokens: int, rate: float, *, anyhow: bool) -> tuple[int, int] | None:
    """The first and last-but-one chunk of the best segment, among chunks that have the wrap point in their middle."""
    wrap = len(sizes) // 2
    tokens_before, work_before = np.zeros((2, len(sizes) + 1), dtype=np.int64)
    sizes.cumsum(out=tokens_before[1:])
    work.cumsum(out=work_before[1:])
    start = np.arange(tokens_before.searchsorted(tokens_before[-1] - tokens, "right"))
    if not len(start):
        return None
    middles = tokens_before[:-1] + tokens_before[1:]
    stop = np.maximum(middles.searchsorted(2 * (tokens_before[start] + tokens), "right"), start + 1)
    excess = (work_before[stop] - work_before[start]) - (tokens_before[stop] - tokens_before[start]) * rate
    miss = np.abs(excess)
    even = miss <= tokens * rate * _TOLERANCE
    crossings = np.flatnonzero(excess[:-1] * excess[1:] < 0)
    even[crossings + (miss[crossings + 1] < miss[crossings])] = True
    found = np.flatnonzero(even)
    if not len(found):
        if not anyhow:
            return None
        found = miss.argmin()[None]
    distance = np.maximum(np.maximum(start[found] - wrap, wrap - stop[found]), 0)
    # A segment that begins at the wrap point is one run of the ordering, and so has fewer ranges.
    best = found[np.lexsort((miss[found], found != wrap, distance))[0]]
    if miss[best] <= tokens * rate * _COARSE:
        return int(best), int(stop[best])
    # One light chunk has as many tokens as several heavy ones, so the ends are also moved one at a time.
    nudges = np.arange(-_NUDGE, _NUDGE + 1)
    starts, stops = (np.clip(end + nudges, 0, len(sizes)) for end in (best, stop[best]))
    held = tokens_before[stops] - tokens_before[starts, None]
    error = np.abs(work_before[stops] - work_before[starts, None] - tokens * rate)
    error[np.abs(held - tokens) > max(tokens * _COARSE, abs(held[_NUDGE, _NUDGE] - tokens))] = np.inf
    first, last = divmod(int(error.argmin()), len(nudges))
    return int(starts[first]), int(stops[last])


def _without(ordering: Ints, start: int, stop: int) -> Ints:
    """Remove a segment, whose ends count from the wrap point. The gap becomes the wrap point."""
    if start <= 0 <= stop:
        return ordering[stop : len(ordering) + start]
    return np.roll(ordering, -stop)[: len(ordering) - (stop - start)]


def blended(ordering: Ints, owner: Ints, sizes: Ints, work: Ints, ranks: int) -> Ints:
    """An ordering in which every segment has its share of the work, so that another layer type may choose them.

    Rank follows rank, and within each the heavy chunks take turns with the light ones.
    """
    rate = total_by(owner, work, ranks) / np.maximum(total_by(owner, sizes, ranks), 1)
    excess = work - (sizes * rate[owner]).astype(np.int64)
    queue = 2 * owner + (excess > 0)
    ordering = ordering[np.argsort(queue[ordering], kind="stable")]
    amount = np.abs(excess[ordering])
    turn = 2 * totals_before(queue[ordering], amount, 2 * ranks) + amount
    return ordering[np.lexsort((turn, owner[ordering]))]
