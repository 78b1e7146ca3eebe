"""Even out the batches that the ranks have brought, with few moves and few documents cut.

A document is folded in the middle, so that any layer of the fold, some early tokens and as many late ones, has its
share of the attention work. What remains is to pack amounts of documents into nodes, and then into each node's ranks.
One bin is filled at a time: with the heaviest document, then others that fit whole, then the lightest.

Every rank must reach the same layout. Sums are therefore taken in integers, and sorts are stable.
"""

from typing import NamedTuple

import numpy as np

from planner.ir.ranges import Ints, RangeTable, ints, totals_before

_NOWHERE = -1
_STEPS = np.arange(65) / 64


class Documents(NamedTuple):
    """density: the attention work of a token. home: the rank that brought it."""

    sizes: Ints
    density: Ints
    home: Ints


class Pieces(NamedTuple):
    """So many tokens of a document lie on a rank. They are sorted by document."""

    document: Ints
    rank: Ints
    sizes: Ints


class _Load(NamedTuple):
    tokens: float
    work: float

    def times(self, factor: float) -> "_Load":
        return _Load(self.tokens * factor, self.work * factor)


# How far a rank may lie above the mean, to spare a move or a cut. The nodes may use a part of that.
_SLACK, _OF_NODES = _Load(0.09, 0.045), 0.9
# Attention's work may also differ by this share of the linear layers' work.
_NEGLIGIBLE = 0.01


def place(documents: Documents, node: Ints, token_work: int, *, across_nodes: bool = True) -> Pieces:
    """node: that of each rank. token_work: what a token costs outside attention, in the units of `density`."""
    sizes, density, home = documents
    ranks = np.bincount(node)

    def limit(among: Ints, count: int, part: float) -> _Load:
        tokens, work = int(among.sum()) / count, int(among @ density) / count
        spare = max(_SLACK.work * work, _NEGLIGIBLE * token_work * tokens)
        return _Load(tokens * (1 + part * _SLACK.tokens), work + part * spare)

    in_nodes = [sizes * (node[home] == index) for index in range(len(ranks))]
    if across_nodes:
        in_nodes = _pack(Documents(sizes, density, node[home]), ranks, limit(sizes, len(node), _OF_NODES))
    found = []
    for index, (amounts, first) in enumerate(zip(in_nodes, ranks.cumsum() - ranks, strict=True)):
        here = np.flatnonzero(amounts)
        most = limit(sizes, len(node), 1) if across_nodes else limit(amounts, ranks[index], 1)
        own = Documents(amounts[here], density[here], np.where(node[home[here]] == index, home[here] - first, _NOWHERE))
        in_ranks = np.stack(_pack(own, np.ones(ranks[index], np.int64), most))
        rank, which = np.nonzero(in_ranks)
        found.append((here[which], first + rank, in_ranks[rank, which]))
    document, rank, amounts = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(document, kind="stable")
    return Pieces(document[order], rank[order], amounts[order])


def layout_of(pieces: Pieces, sizes: Ints, folds: Ints, ranks: int) -> RangeTable:
    """sizes: of the documents, which lie end to end. folds: 0 for those whose pieces are to be single runs."""
    document, rank, amounts = pieces
    outer = totals_before(document, amounts, len(sizes))
    inner, stop, fold = outer + amounts, sizes.cumsum()[document], folds[document]
    start, late = stop - sizes[document], (fold * (outer // 2), fold * (inner // 2))
    starts = np.concatenate([start + outer - late[0], stop - late[1]])
    stops = np.concatenate([start + inner - late[1], stop - late[0]])
    return RangeTable.of(ranks, np.tile(rank, 2), starts, stops)


def _pack(documents: Documents, ranks: Ints, most: _Load) -> list[Ints]:
    """For each bin, its tokens of each document. ranks: of each bin. most: for one rank."""
    sizes, density, home = documents
    left, packed = sizes.copy(), {}
    brought = [_load(sizes * (home == index), density) for index in range(len(ranks))]
    while unfilled := [index for index in range(len(ranks)) if index not in packed]:
        total, count = _load(left, density), int(ranks[unfilled].sum())
        bounds = {size: _bounds(total, size, count, most) for size in set(ranks[unfilled].tolist())}
        # A bin whose own documents are a fair share keeps them.
        whole = (index for index in unfilled if _is_within(brought[index], bounds[ranks[index]]))
        index = next((each for each in whole if (left == sizes)[home == each].all()), None)
        if len(unfilled) == 1 or not total.tokens:
            index, taken = unfilled[0], left.copy()
        elif index is not None:
            taken = left * (home == index)
        else:
            heaviest = int(np.where(left > 0, density, -1).argmax())
            index = int(home[heaviest]) if home[heaviest] in unfilled else unfilled[0]
            room = ints([(each not in packed) * size * total.tokens // count for each, size in enumerate(ranks)])
            negligible = 2 * (most.work * count - total.work) / total.tokens
            order = _lightest_first(Documents(left, density, home), index, room, negligible)
            taken = _Bin(left, density, order, bounds[ranks[index]]).fill(heaviest)
        packed[index], left = taken, left - taken
    return [packed[index] for index in range(len(ranks))]


class _Bounds(NamedTuple):
    low: _Load
    fair: _Load
    high: _Load


def _bounds(total: _Load, ranks: int, all_ranks: int, most: _Load) -> _Bounds:
    """A bin may take less than its share only while the others have room for the rest."""
    fair = total.times(ranks / all_ranks)
    high = _Load(*map(max, fair, most.times(ranks)))
    others = min(all_ranks / ranks - 1, 1.5)
    return _Bounds(_Load(*(mean - others * (top - mean) for mean, top in zip(fair, high, strict=True))), fair, high)


def _load(amounts: Ints, density: Ints) -> _Load:
    return _Load(int(amounts.sum()), int(amounts @ density))


def _is_within(load: _Load, bounds: _Bounds) -> bool:
    return all(low <= own <= high for low, own, high in zip(bounds.low, load, bounds.high, strict=True))


def _lightest_first(documents: Documents, index: int, room: Ints, negligible: float) -> Ints:
    """Among documents of negligible density, the bin's own come first, and last those that another bin can keep.

    room: the tokens that each bin has yet to get.
    """
    left, density, home = documents
    by_home = np.argsort(home, kind="stable")
    through = np.empty_like(left)
    through[by_home] = totals_before(home[by_home] + 1, left[by_home], len(room) + 1) + left[by_home]
    can_stay = (home != _NOWHERE) & (through <= room[home])
    return ints(np.lexsort((np.where(home == index, 0, 1 + can_stay), density * (density > negligible))))


class _Bin:
    """light: the order in which documents fill the room that the heavy ones leave."""

    def __init__(self, left: Ints, density: Ints, light: Ints, bounds: _Bounds) -> None:
        self._left, self._density, self._light = left.copy(), density, light
        self._low, self._fair, self._high = bounds
        self._taken = np.zeros_like(left)
        self._light_tokens, self._light_work = np.zeros((2, len(left) + 1), np.int64)
        self._take(0, 0)

    def fill(self, heaviest: int) -> Ints:
        # The last bins could not hold the heaviest document, unless it is light too.
        if self._density[heaviest] * self._fair.tokens > self._high.work:
            if self._fits_whole()[heaviest]:
                self._take(heaviest, self._left[heaviest])
            else:
                self._cut(heaviest)
        while self._work + self._filler(self._fair.tokens - self._tokens) < self._low.work and self._add_work():
            pass
        self._add_tokens()
        return self._taken

    def _take(self, document: int | Ints, amount: int | Ints) -> None:
        self._taken[document] += amount
        self._left[document] -= amount
        self._tokens, self._work = _load(self._taken, self._density)
        self._left[self._light].cumsum(out=self._light_tokens[1:])
        (self._left * self._density)[self._light].cumsum(out=self._light_work[1:])

    def _filler(self, tokens: float | np.ndarray) -> np.ndarray:
        """The work of so many of the lightest tokens."""
        return np.asarray(np.interp(tokens, self._light_tokens, self._light_work))

    def _fits_whole(self) -> np.ndarray:
        tokens = self._tokens + self._left
        work = self._work + self._left * self._density + self._filler(self._low.tokens - tokens)
        return np.asarray((self._left > 0) & (tokens <= self._high.tokens) & (work <= self._high.work))

    def _add_work(self) -> bool:
        """Take the heaviest document that fits whole, or else cut the lightest that has enough. True to go on."""
        room, lacking = self._high.tokens - self._tokens, self._low.work - self._work
        helps = (self._left > 0) & (self._density * room >= lacking)
        if (whole := helps & self._fits_whole()).any():
            self._take(document := int(np.where(whole, self._density, -1).argmax()), self._left[document])
            return True
        amounts = np.minimum(self._left, max(self._fair.tokens - self._tokens, 0))
        reached = amounts * self._density + self._filler(self._fair.tokens - self._tokens - amounts)
        enough = np.flatnonzero(helps & (reached >= self._fair.work - self._work))
        self._cut(int(enough[self._density[enough].argmin()] if len(enough) else (self._density * helps).argmax()))
        return False

    def _cut(self, document: int) -> None:
        """Take so much that, with the lightest tokens, the bin has its share of both tokens and work."""
        goal = self._fair
        if self._left[document] * self._density[document] > 2 * goal.work:
            # Each further rank would fetch most of this document, so these take more of it and less of the others.
            goal = _Load(0.3 * goal.tokens + 0.7 * self._low.tokens, 0.3 * goal.work + 0.7 * self._high.work)
        room = max(goal.tokens - self._tokens, 0)
        amounts = min(room, self._left[document]) * _STEPS
        work = np.maximum.accumulate(amounts * self._density[document] + self._filler(room - amounts))
        self._take(document, round(float(np.interp(goal.work - self._work, work, amounts))))

    def _add_tokens(self) -> None:
        """The lightest documents that fit, then one more that comes near, or else a part of the next."""
        affordable = float(np.interp(self._high.work - self._work, self._light_work, self._light_tokens))
        wanted = max(min(self._fair.tokens - self._tokens, affordable), self._low.tokens - self._tokens, 0)
        goal, count = self._tokens + wanted, int(self._light_tokens.searchsorted(wanted, "right")) - 1
        whole, rest = self._light[:count], self._light[count:]
        self._take(whole, self._left[whole])
        tokens, work = self._tokens + self._left[rest], self._work + (self._left * self._density)[rest]
        is_enough = _is_within(_Load(self._tokens, self._work), _Bounds(self._low, self._fair, self._high))
        fits = (self._low.tokens <= tokens) & (tokens <= self._high.tokens) & (work <= self._high.work)
        fits &= (self._left[rest] > 0) & (np.abs(tokens - goal) < goal - self._tokens if is_enough else True)
        if fits.any():
            self._take(document := int(rest[fits.argmax()]), self._left[document])
        elif len(rest) and not is_enough:
            self._take(int(rest[0]), min(round(goal - self._tokens), self._left[rest[0]]))
