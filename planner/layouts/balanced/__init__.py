"""The balanced layout: even tokens and even attention work on each rank, with few keys to fetch.

The tokens are cut into chunks and put in a cyclic order. Each rank then takes a run of it that has its share of the
tokens and of the work. Any order can be shared out evenly, so a few are tried, and the one that fetches least wins.

Every rank must reach the same layout. Sums are therefore taken in integers, and sorts are stable.
"""

from collections.abc import Sequence

import numpy as np

from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, total_by
from planner.layouts.balanced.chunks import Chunks
from planner.layouts.balanced.cross_attention import near_readers
from planner.layouts.balanced.orderings import candidate_orderings
from planner.layouts.balanced.partition import blended, partition_evenly
from planner.layouts.balanced.workload import AttentionWorkload
from planner.layouts.named import named_layout

__all__ = ["AttentionWorkload", "balanced_layout", "near_readers"]

# Evening out one layer type puts each document on more ranks, which is not worth a smaller gain than this.
_UNEVEN = 0.015


def balanced_layout(shape: Shape, workloads: Sequence[AttentionWorkload], ranks: int) -> RangeTable:
    workloads = [workload for workload in workloads if workload.mask.size]
    if ranks == 1 or not workloads:
        return named_layout("contiguous", shape, ranks, 1)
    chunks = Chunks.of(shape, workloads, ranks)
    placed = [_place(chunks, ordering, ranks) for ordering in candidate_orderings(chunks, workloads)]
    layouts = [RangeTable.of(ranks, owner, chunks.points[:-1], chunks.points[1:]) for owner in placed]
    if len(layouts) == 1:
        return layouts[0]
    late = [_waiting(chunks, owner, ranks).sum() for owner in placed]
    # An order that leaves the ranks waiting for a hundredth of their work more than another is out of the race.
    even = [layout for layout, wait in zip(layouts, late, strict=True) if wait <= min(late) + chunks.work.sum() // 100]
    return min(even, key=lambda layout: _fetched(layout, workloads))


def _place(chunks: Chunks, ordering: Ints, ranks: int) -> Ints:
    """The owner of each chunk. Ranks wait for each other in every layer, so an even sum is not enough."""
    owner = partition_evenly(ordering, chunks.sizes, chunks.work, ranks)
    if len(chunks.work_by_type) == 1:
        return owner
    waiting = _waiting(chunks, owner, ranks)
    excess = waiting / np.maximum(chunks.work_by_type.sum(axis=1), 1) * (waiting > chunks.work.sum() // 1000)
    if excess.max() <= _UNEVEN:
        return owner
    ordering = blended(ordering, owner, chunks.sizes, chunks.work, ranks)
    again = partition_evenly(ordering, chunks.sizes, chunks.work_by_type[excess.argmax()], ranks)
    return again if _waiting(chunks, again, ranks).sum() < waiting.sum() else owner


def _waiting(chunks: Chunks, owner: Ints, ranks: int) -> Ints:
    """For each layer type, the work that all ranks could do while they wait for the busiest."""
    return np.array([total_by(owner, work, ranks).max() * ranks - work.sum() for work in chunks.work_by_type])


def _fetched(layout: RangeTable, workloads: Sequence[AttentionWorkload]) -> int:
    total = 0
    for workload in workloads:
        needs = workload.mask.restrict_to_queries(layout).keys(layout.rows)
        total += workload.key_cost * int((needs if workload.cross else needs - layout).sizes().sum())
    return total
