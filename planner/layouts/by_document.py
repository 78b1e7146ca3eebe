"""Assign whole documents by their work, and lay out only some of them."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, ints, total_by
from planner.layouts.balanced import AttentionWorkload, balanced_layout

LayOut = Callable[[Shape, list[AttentionWorkload]], RangeTable]

# A layer's projections and MLP cost a token as much as this many attention pairs for each unit of its width.
PAIRS_A_WIDTH = 6
# The most tokens or pairs on a rank, over the mean, for which another image is not yet worth splitting.
_UNEVEN = 1.03


class Documents(NamedTuple):
    """boundaries: the boundaries that all rows share. pairs: attention's cost. work: that of the whole layers."""

    boundaries: Ints
    pairs: np.ndarray
    work: np.ndarray

    @classmethod
    def of(cls, shape: Shape, workloads: Sequence[AttentionWorkload], width: int) -> "Documents":
        boundaries = ints(sorted(set.intersection(*(set(accumulate(row.documents, initial=0)) for row in shape.rows))))
        pairs, token = (
            np.zeros(len(boundaries) - 1),
            1 + PAIRS_A_WIDTH * width * sum(each.pair_cost for each in workloads),
        )
        for each in workloads:
            document = boundaries.searchsorted(each.mask.q0, "right") - 1
            pairs += float(each.pair_cost) * total_by(document, each.mask.pairs(), len(pairs))
        return cls(boundaries, pairs, pairs + float(token) * np.diff(boundaries))

    def heaviest_first(self) -> Ints:
        return np.argsort(-self.work, kind="stable")

    def owners(self, which: Ints, count: int) -> Ints:
        """Each of some documents, in turn, goes to the owner with the least work."""
        loads, owners = [(0.0, owner) for owner in range(count)], []
        for work in self.work[which].tolist():
            owners.append(heapq.heapreplace(loads, (loads[0][0] + work, loads[0][1]))[1])
        return ints(owners)

    def table(self, which: Ints, owners: Ints, count: int) -> RangeTable:
        return RangeTable.of(count, owners, self.boundaries[which], self.boundaries[which + 1])


def subgroup_layout(
    shape: Shape, workloads: Sequence[AttentionWorkload], *, width: int, subgroups: int, size: int, lay_out: LayOut
) -> RangeTable:
    """For a sequence with a smaller cp: each subgroup of `size` ranks takes whole documents, and lays them out.

    a a a a a a a a b b c c c c d d     four documents
    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3     on two subgroups of two ranks
    """
    documents = Documents.of(shape, workloads, width)
    order = documents.heaviest_first()
    assigned, columns = documents.table(order, documents.owners(order, subgroups), subgroups), []
    for subgroup in np.flatnonzero(assigned.sizes()).tolist():
        own = _part(shape, workloads, assigned.part(subgroup, subgroup + 1), lay_out)
        columns.append((subgroup * size + own.row, own.start, own.stop))
    return RangeTable.of(subgroups * size, *map(np.concatenate, zip(*columns, strict=True)))


def tower_layout(shape: Shape, workloads: Sequence[AttentionWorkload], ranks: int, *, width: int) -> RangeTable:
    """The balanced layout of images. A whole one fetches no keys, so only the heaviest are split, as few as will do."""
    documents = Documents.of(shape, workloads, width)
    order, sizes = documents.heaviest_first(), np.diff(documents.boundaries)
    tries = {*range(min(ranks, 16)), len(order) % ranks, *(1 << power for power in range(len(order).bit_length()))}
    for count in sorted(count for count in tries if count < len(order) and workloads):
        split, whole = order[:count], order[count:]
        owners = documents.owners(whole, ranks)
        if all(
            np.bincount(owners, amounts[whole]).max() * ranks + amounts[split].sum() <= _UNEVEN * amounts.sum()
            for amounts in (sizes, documents.pairs)
        ):
            layout = documents.table(whole, owners, ranks)
            held = documents.table(split, np.zeros_like(split), 1)
            return layout | _part(shape, workloads, held, partial(balanced_layout, ranks=ranks)) if count else layout
    return balanced_layout(shape, workloads, ranks)


def _part(shape: Shape, workloads: Sequence[AttentionWorkload], held: RangeTable, lay_out: LayOut) -> RangeTable:
    """Lay out the documents in a table of one row as if they were the whole sequence."""
    ends = np.cumsum(ints(shape.segments()))
    lengths = np.diff(held.count_before(np.zeros_like(ends), ends), prepend=0)
    own = lay_out(Shape((Row(tuple(lengths[lengths > 0].tolist())),)), [_within(each, held) for each in workloads])
    return held.slices(np.zeros_like(own.row), own.start, own.stop).joined(own.row, own.rows)


def _within(workload: AttentionWorkload, held: RangeTable) -> AttentionWorkload:
    mask = workload.mask.restrict_to_queries(held)
    shift = mask.q0 - held.local(mask.rank, mask.q0)
    moved = mask._replace(q0=mask.q0 - shift, q1=mask.q1 - shift, k0=mask.k0 - shift, k1=mask.k1 - shift)
    return replace(workload, mask=moved)
