"""The balanced layout: even tokens and even attention work on each rank, with few keys to fetch.

The tokens are cut into grains and put in a circle. Each rank then takes an arc that has its share of the tokens
and of the work. Any circle can be shared out evenly, so a few are tried, and the one that fetches least wins.

Every rank must reach the same layout. Sums are therefore taken in integers, and sorts are stable.
"""

from collections.abc import Sequence

import numpy as np

from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, total_by
from planner.layouts.balanced.chunks import Grains
from planner.layouts.balanced.cross_attention import near_readers
from planner.layouts.balanced.orderings import circles
from planner.layouts.balanced.partition import blended, share_out
from planner.layouts.balanced.workload import Demand
from planner.layouts.named import named_layout

__all__ = ["Demand", "balanced_layout", "near_readers"]

# Evening out one kind of layer puts each document on more ranks, which is not worth a smaller gain than this.
_UNEVEN = 0.015


def balanced_layout(shape: Shape, demands: Sequence[Demand], ranks: int) -> RangeTable:
    demands = [demand for demand in demands if demand.mask.size]
    if ranks == 1 or not demands:
        return named_layout("contiguous", shape, ranks, 1)
    grains = Grains.of(shape, demands, ranks)
    placed = [_place(grains, circle, ranks) for circle in circles(grains, demands)]
    layouts = [RangeTable.of(ranks, owner, grains.points[:-1], grains.points[1:]) for owner in placed]
    if len(layouts) == 1:
        return layouts[0]
    late = [_waiting(grains, owner, ranks).sum() for owner in placed]
    # A circle that leaves the ranks waiting for a hundredth of their work more than another is out of the race.
    even = [layout for layout, wait in zip(layouts, late, strict=True) if wait <= min(late) + grains.work.sum() // 100]
    return min(even, key=lambda layout: _fetched(layout, demands))


def _place(grains: Grains, circle: Ints, ranks: int) -> Ints:
    """The owner of each grain. Ranks wait for each other in every layer, so an even sum over kinds is not enough."""
    owner = share_out(circle, grains.sizes, grains.work, ranks)
    if len(grains.kinds) == 1:
        return owner
    waiting = _waiting(grains, owner, ranks)
    excess = waiting / np.maximum(grains.kinds.sum(axis=1), 1) * (waiting > grains.work.sum() // 1000)
    if excess.max() <= _UNEVEN:
        return owner
    circle = blended(circle, owner, grains.sizes, grains.work, ranks)
    again = share_out(circle, grains.sizes, grains.kinds[excess.argmax()], ranks)
    return again if _waiting(grains, again, ranks).sum() < waiting.sum() else owner


def _waiting(grains: Grains, owner: Ints, ranks: int) -> Ints:
    """For each kind of layer, the work that all ranks could do while they wait for the busiest."""
    return np.array([total_by(owner, work, ranks).max() * ranks - work.sum() for work in grains.kinds])


def _fetched(layout: RangeTable, demands: Sequence[Demand]) -> int:
    total = 0
    for demand in demands:
        needs = demand.mask.dealt(layout).keys(layout.rows)
        total += demand.key_cost * int((needs if demand.cross else needs - layout).sizes().sum())
    return total
