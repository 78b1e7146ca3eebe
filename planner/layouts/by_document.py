"""Deal whole documents by their work, and lay out only some of them."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, ints, total_by
from planner.layouts.balanced import Demand, balanced_layout

LayOut = Callable[[Shape, list[Demand]], RangeTable]

# A layer's projections and MLP cost a token as much as this many attention pairs for each unit of its width.
PAIRS_A_WIDTH = 6
# The most tokens or pairs on a rank, over the mean, for which another image is not yet worth splitting.
_UNEVEN = 1.03


class Documents(NamedTuple):
    """edges: the boundaries that all rows share. pairs: attention's cost. work: that of the whole layers."""

    edges: Ints
    pairs: np.ndarray
    work: np.ndarray

    @classmethod
    def of(cls, shape: Shape, demands: Sequence[Demand], width: int) -> "Documents":
        edges = ints(sorted(set.intersection(*(set(accumulate(row.documents, initial=0)) for row in shape.rows))))
        pairs, token = np.zeros(len(edges) - 1), 1 + PAIRS_A_WIDTH * width * sum(each.pair_cost for each in demands)
        for each in demands:
            document = edges.searchsorted(each.mask.q0, "right") - 1
            pairs += float(each.pair_cost) * total_by(document, each.mask.pairs(), len(pairs))
        return cls(edges, pairs, pairs + float(token) * np.diff(edges))

    def heaviest_first(self) -> Ints:
        return np.argsort(-self.work, kind="stable")

    def owners(self, which: Ints, count: int) -> Ints:
        """Each of some documents, in turn, goes to the owner with the least work."""
        loads, owners = [(0.0, owner) for owner in range(count)], []
        for work in self.work[which].tolist():
            owners.append(heapq.heapreplace(loads, (loads[0][0] + work, loads[0][1]))[1])
        return ints(owners)

    def table(self, which: Ints, owners: Ints, count: int) -> RangeTable:
        return RangeTable.of(count, owners, self.edges[which], self.edges[which + 1])


def team_layout(
    shape: Shape, demands: Sequence[Demand], *, width: int, teams: int, size: int, lay_out: LayOut
) -> RangeTable:
    """For a sequence with a smaller cp: each team of `size` ranks takes whole documents, and lays them out.

    a a a a a a a a b b c c c c d d     four documents
    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3     on two teams of two ranks
    """
    documents = Documents.of(shape, demands, width)
    order = documents.heaviest_first()
    dealt, columns = documents.table(order, documents.owners(order, teams), teams), []
    for team in np.flatnonzero(dealt.sizes()).tolist():
        own = _part(shape, demands, dealt.part(team, team + 1), lay_out)
        columns.append((team * size + own.row, own.start, own.stop))
    return RangeTable.of(teams * size, *map(np.concatenate, zip(*columns, strict=True)))


def tower_layout(shape: Shape, demands: Sequence[Demand], ranks: int, *, width: int) -> RangeTable:
    """The balanced layout of images. A whole one fetches no keys, so only the heaviest are split, as few as will do."""
    documents = Documents.of(shape, demands, width)
    order, sizes = documents.heaviest_first(), np.diff(documents.edges)
    tries = {*range(min(ranks, 16)), len(order) % ranks, *(1 << power for power in range(len(order).bit_length()))}
    for count in sorted(count for count in tries if count < len(order) and demands):
        split, whole = order[:count], order[count:]
        owners = documents.owners(whole, ranks)
        if all(
            np.bincount(owners, amounts[whole]).max() * ranks + amounts[split].sum() <= _UNEVEN * amounts.sum()
            for amounts in (sizes, documents.pairs)
        ):
            layout = documents.table(whole, owners, ranks)
            held = documents.table(split, np.zeros_like(split), 1)
            return layout | _part(shape, demands, held, partial(balanced_layout, ranks=ranks)) if count else layout
    return balanced_layout(shape, demands, ranks)


def _part(shape: Shape, demands: Sequence[Demand], held: RangeTable, lay_out: LayOut) -> RangeTable:
    """Lay out the documents in a table of one row as if they were the whole sequence."""
    ends = np.cumsum(ints(shape.segments()))
    lengths = np.diff(held.count_before(np.zeros_like(ends), ends), prepend=0)
    own = lay_out(Shape((Row(tuple(lengths[lengths > 0].tolist())),)), [_within(each, held) for each in demands])
    return held.slices(np.zeros_like(own.row), own.start, own.stop).joined(own.row, own.rows)


def _within(demand: Demand, held: RangeTable) -> Demand:
    mask = demand.mask.dealt(held)
    shift = mask.q0 - held.local(mask.rank, mask.q0)
    moved = mask._replace(q0=mask.q0 - shift, q1=mask.q1 - shift, k0=mask.k0 - shift, k1=mask.k1 - shift)
    return replace(demand, mask=moved)
