"""A layout cut at the documents' boundaries, and what its pieces need of each other outside attention.

    documents   a a a a a a a b b b
    rank        0 0 1 1 1 0 0 0 1 1
    piece       0 0 1 1 1 2 2 3 4 4      1 continues 0, 2 continues 1, and 4 continues 3

Where the rows of a batch differ in their documents, they are laid end to end, and positions count through all of them.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, check_table_size, distinct, expand, ints
from planner.ir.steps import Links, ShardSpec, Transfer, links_among
from planner.ir.trees import ROOT, Tree, depths
from planner.masks.structured import tree_of

NOWHERE = -1


class Halo(NamedTuple):
    """before: [pieces, width - 1], the positions that come before each piece on its path, or NOWHERE.

    The transfer's source has only the edges: the tokens that are in some halo, and as many from each piece's start.
    """

    before: Ints
    fetch: Transfer


class States(NamedTuple):
    """Each piece that another continues gives its map from the state that enters it to the state that leaves it.

    number: the place of each piece among those, or NOWHERE. The transfer's tokens are these numbers.
    wanted: the numbers that each rank folds, its own among them.
    """

    number: Ints
    wanted: RangeTable
    fetch: Transfer


@dataclass(frozen=True, eq=False)
class Pieces:
    """tree: each piece, with the one that it continues as its parent. rows: how many are laid end to end."""

    tree: Tree
    rank: Ints
    ranks: int
    rows: int

    @classmethod
    def of(cls, layout: RangeTable, shape: Shape, *, by_padding: bool = False) -> "Pieces":
        """by_padding: rows that differ only in their padding are laid end to end too."""
        kinds = {(row.documents, row.parents, row.parents and row.padding) for row in shape.rows}
        differ = len(shape.rows if by_padding else kinds) > 1
        rows, order = shape.rows if differ else shape.rows[:1], np.argsort(layout.start)
        check_table_size(len(rows) * len(order))
        columns, count = [], 0
        for index, row in enumerate(rows):
            start, previous = _cut(row, layout.start)
            rank = layout.row[order[layout.start[order].searchsorted(start, "right") - 1]]
            columns.append((start + index * shape.length, np.where(previous == ROOT, ROOT, previous + count), rank))
            count += len(start)
        start, previous, rank = map(np.concatenate, zip(*columns, strict=True))
        tree = Tree.of(start, np.append(start[1:], len(rows) * shape.length), previous.tolist())
        return cls(tree, rank, layout.rows, len(rows))

    @cached_property
    def tokens(self) -> RangeTable:
        return RangeTable.of(self.ranks, self.rank, self.tree.start, self.tree.stop)

    @cached_property
    def level(self) -> Ints:
        """How many pieces come before each on its path."""
        return ints(depths([1] * len(self.rank), self.tree.parent.tolist()))

    @cached_property
    def ancestors(self) -> tuple[Ints, Ints]:
        return self.tree.ancestors(int(self.tree.stop[-1]))

    def at(self, positions: Ints) -> Ints:
        """The piece of each position."""
        return ints(self.tree.start.searchsorted(positions, "right") - 1)

    def halo(self, width: int) -> Halo:
        """For a causal convolution of this width. A halo may span several short pieces."""
        tree, columns = self.tree, []
        piece, position = np.arange(len(self.rank)), tree.start
        for _ in range(width - 1):
            leaves = (position == tree.start[piece]) & (piece != ROOT)
            piece = np.where(leaves, tree.parent[piece], piece)
            position = np.where(piece == ROOT, NOWHERE, np.where(leaves, tree.stop[piece], position) - 1)
            columns.append(position)
        before = ints(columns[::-1]).reshape(width - 1, len(self.rank)).T
        which = np.nonzero(before != NOWHERE)
        wanted = RangeTable.of(self.ranks, self.rank[which[0]], before[which], before[which] + 1)
        firsts = RangeTable.of(self.ranks, self.rank, tree.start, np.minimum(tree.start + width - 1, tree.stop))
        edges = firsts | RangeTable.of(self.ranks, self.rank[self.at(before[which])], before[which], before[which] + 1)
        return Halo(before, self.fetch_tokens("fetch halo", "halo", wanted - self.tokens, edges))

    def states(self, *, final: bool = False) -> States:
        """final: every rank also needs the state after the last piece, as a cache does."""
        piece, ancestor = self.ancestors
        reader, last = self.rank[piece], len(self.rank) - 1
        if final:
            chain = np.append(ancestor[piece == last], last)
            reader = np.append(reader, np.arange(self.ranks).repeat(len(chain)))
            ancestor = np.append(ancestor, np.tile(chain, self.ranks))
        givers, number = distinct(ancestor), np.full(len(self.rank), NOWHERE)
        number[givers] = np.arange(len(givers))
        held = RangeTable.of(self.ranks, self.rank[givers], number[givers], number[givers] + 1)
        wanted = RangeTable.of(self.ranks, reader, number[ancestor], number[ancestor] + 1)
        away = self.rank[ancestor] != reader
        links = _between(self.rank[ancestor][away], reader[away], self.ranks)
        return States(number, wanted, self._transfer("pass states", "state", held, wanted - held, links))

    def paths(self, name: str, tensor: str) -> Transfer:
        """Each rank gets its own tokens, and all that come before them on their paths."""
        piece, ancestor = self.ancestors
        earlier = RangeTable.of(self.ranks, self.rank[piece], self.tree.start[ancestor], self.tree.stop[ancestor])
        return self.fetch_tokens(name, tensor, earlier | self.tokens)

    def fetch_numbered(self, name: str, tensor: str, first: Ints, count: Ints) -> Transfer:
        """Like `paths`, for a second sequence in which each piece has `count` entries from `first` on."""
        own, (piece, ancestor) = np.arange(len(self.rank)), self.ancestors
        reader, giver = self.rank[np.append(own, piece)], np.append(own, ancestor)
        reader, giver = reader[count[giver] > 0], giver[count[giver] > 0]
        held = RangeTable.of(self.ranks, self.rank, first, first + count)
        wanted = RangeTable.of(self.ranks, reader, first[giver], (first + count)[giver])
        return self._transfer(name, tensor, held, wanted, _between(self.rank[giver], reader, self.ranks))

    def tail(self, count: int) -> Transfer:
        """Each rank gets the last tokens of the row."""
        length = int(self.tree.stop[-1])
        wanted = RangeTable.whole(self.ranks, length) - RangeTable.whole(self.ranks, max(length - count, 0))
        return self.fetch_tokens("gather tail", "tail", wanted)

    def fetch_tokens(self, name: str, tensor: str, wanted: RangeTable, held: RangeTable | None = None) -> Transfer:
        """held: the part of each rank's tokens that it passes to the transfer. Default: all."""
        which, piece = expand(self.at(wanted.start), self.tree.start.searchsorted(wanted.stop))
        links = _between(self.rank[piece], wanted.row[which], self.ranks)
        return self._transfer(name, tensor, held or self.tokens, wanted, links)

    def _transfer(self, name: str, tensor: str, held: RangeTable, wanted: RangeTable, links: Links) -> Transfer:
        heads = np.tile([0, 1], (self.ranks, 1))
        source, target = ShardSpec("own pieces", held.take, heads), ShardSpec("earlier pieces", wanted.take, heads)
        return Transfer(name, "fetch", (tensor,), source, target, links)


def _cut(row: Row, layout_starts: Ints) -> tuple[Ints, Ints]:
    """Where each piece of a row starts, and the piece that it continues. A recurrence runs through padding too."""
    ends = np.cumsum(ints(row.documents))
    firsts = ends - row.documents
    # A child goes on from its parent's last real token.
    stops = tree_of(row).stop if row.parents else ends
    start = distinct(np.concatenate([layout_starts, firsts, stops[stops < ends[-1]]]))
    previous, parents = np.arange(len(start)) - 1, ints(row.parents or [ROOT] * len(ends))
    previous[start.searchsorted(firsts)] = np.where(parents == ROOT, ROOT, start.searchsorted(stops[parents]) - 1)
    return start, previous


def _between(senders: Ints, receivers: Ints, ranks: int) -> Links:
    return partial(links_among, *np.divmod(distinct(senders * ranks + receivers), ranks))
