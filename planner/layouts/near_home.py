"""Even out the batches that the ranks have brought, with few moves and few keys to fetch.

A rank that holds a late piece of a document fetches all that comes before it, however small the piece is. So a rank
spends its share of the attention work on one such piece, and makes up its tokens with light ones: short documents, or
the start of a long one. Ranks are filled one at a time, and documents are cut from their ends:

    documents   a a a a a a a a a a a a   b b   c c
    rank        2 2 2 3 3 3 3 2 1 1 0 0   0 0   1 1

Every rank must reach the same layout. Sums are therefore taken in integers, and no order depends on a hash.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import NamedTuple

from planner.layouts.unplaced import Document, Piece, Unplaced

# How far a rank may lie above the mean, to spare a move or a cut.
_TOKEN_SLACK = 0.09
_WORK_SLACK = 0.045
# Attention's work may also differ by this share of the linear layers' work.
_NEGLIGIBLE = 0.01
# A rank may leave the others this many times the slack that one of them has.
_SHORTFALL = 1.5


class _Load(NamedTuple):
    tokens: float
    work: float

    def plus(self, *pieces: Piece) -> "_Load":
        tokens, work = self
        for piece in pieces:
            tokens += piece.tokens
            work += piece.work
        return _Load(tokens, work)


def place(documents: Sequence[Document], nodes: dict[int, int], token_work: int) -> dict[int, list[Piece]]:
    """The pieces of each rank.

    nodes: the node of each rank. token_work: what a token costs outside attention, in the units of `work_before`.
    """
    left = Unplaced(documents, list(nodes))
    mean = _Load(left.tokens / len(nodes), left.work / len(nodes))
    spare_work = max(_WORK_SLACK * mean.work, _NEGLIGIBLE * token_work * mean.tokens)
    most = _Load(mean.tokens * (1 + _TOKEN_SLACK), mean.work + spare_work)
    brought = {rank: _Load(0, 0).plus(*own) for rank, own in left.at_home.items()}
    placed = {}
    for rank in nodes:
        share = _Share(left, rank, most)
        if len(left.at_home) > 1 and share.would_do(brought[rank]):
            placed[rank] = share.keep_own()
    free = sorted(left.at_home, key=lambda rank: -brought[rank].work - token_work * brought[rank].tokens)
    last_rank: dict[int, int] = {}
    while len(free) > 1 and left.pieces:
        rank, first, heaviest = free[0], None, left.pieces[-1]
        if heaviest.density * mean.tokens > most.work or heaviest.tokens > most.tokens:
            document, first = heaviest.document, heaviest
            rank = _nearest(last_rank.get(document.start, document.home), free, nodes)
            last_rank[document.start] = rank
        free.remove(rank)
        placed[rank] = _Share(left, rank, most).fill(first)
    return placed | {free[0]: left.pieces}


def _nearest(rank: int, fullest_first: list[int], nodes: dict[int, int]) -> int:
    """The rank itself if it is free. Otherwise the emptiest in its node, or else in the node with the most room."""
    if rank in fullest_first:
        return rank
    by_node: dict[int, list[int]] = {}
    for each in fullest_first:
        by_node.setdefault(nodes[each], []).append(each)
    return (by_node.get(nodes[rank]) or max(by_node.values(), key=len))[-1]


class _Share:
    """What one rank takes. It aims at the mean of what is left, and must end between a low and a high load."""

    def __init__(self, left: Unplaced, rank: int, most: _Load) -> None:
        self._left = left
        self._rank = rank
        self._nearest_first = (left.at_home[rank], left.homeless, left.pieces)
        self._pieces: list[Piece] = []
        self._load = _Load(0, 0)
        ranks = len(left.at_home)
        shortfall = min(ranks - 1, _SHORTFALL)
        self._fair = fair = _Load(left.tokens / ranks, left.work / ranks)
        self._high = high = _Load(max(fair.tokens, most.tokens), max(fair.work, most.work))
        self._low = _Load(*(mean - shortfall * (top - mean) for mean, top in zip(fair, high, strict=True)))

    def would_do(self, load: _Load) -> bool:
        return self._low.tokens <= load.tokens <= self._high.tokens and self._low.work <= load.work <= self._high.work

    def keep_own(self) -> list[Piece]:
        for piece in self._left.at_home[self._rank][::-1]:
            self._take(piece, piece)
        self._left.close(self._rank)
        return self._pieces

    def fill(self, first: Piece | None) -> list[Piece]:
        heavy = first or self._next_heavy()
        while heavy is not None and self._add(heavy):
            heavy = self._next_heavy()
        self._left.close(self._rank)
        return self._pieces

    def _take(self, piece: Piece, *parts: Piece) -> None:
        self._left.take(piece, *parts)
        self._pieces += parts
        self._load = self._load.plus(*parts)

    def _next_heavy(self) -> Piece | None:
        """The nearest piece that is dense enough for the work that is lacking, and fits whole if any such does."""
        lacking = self._fair.tokens - self._load.tokens
        room = self._high.tokens - self._load.tokens
        if lacking <= 0 or not self._left.pieces:
            return None
        if self.would_do(self._load):
            # It may still come nearer to the mean, but takes nothing for that which another rank could keep.
            fitting = (_heaviest_within(pieces, min(room, 2 * lacking)) for pieces in self._nearest_first[:2])
            return next((piece for piece in fitting if piece and self.would_do(self._load.plus(piece))), None)
        for tokens in (room, inf):
            for pieces in self._nearest_first:
                piece = _heaviest_within(pieces, tokens)
                if piece and self._load.work + piece.density * lacking >= self._low.work:
                    return piece
        return max(self._left.pieces, key=lambda piece: piece.tail(min(ceil(lacking), piece.tokens)).density)

    def _add(self, heavy: Piece) -> bool:
        """Take light pieces until the heavy one fits whole, or its tail completes the share. True if it fitted."""
        while True:
            whole = self._load.plus(heavy)
            is_light = whole.work * self._fair.tokens <= self._high.work * whole.tokens
            if self.would_do(whole) or (is_light and whole.tokens <= self._fair.tokens):
                self._take(heavy, heavy)
                return True
            goal = self._goal(heavy)
            lacking = max(ceil(goal.tokens - self._load.tokens), 0)
            budget = goal.work - self._load.work
            if lacking <= heavy.tokens and heavy.tail_work(lacking) <= budget:
                self._take_tail(heavy, lacking, budget)
                return False
            # A document that two ranks can share needs no filler that another rank could keep.
            fills_itself = goal == self._fair and lacking <= heavy.tokens and heavy.head_work(lacking) <= budget
            light = self._next_light(heavy, goal, self._nearest_first[:2] if fills_itself else self._nearest_first)
            if light is not None and self._leaves_too_little_work(whole, light, heavy.density):
                self._take(heavy, heavy)
                return True
            if light is None or not self._fits_beside(light, heavy, goal):
                self._cut(heavy, light, lacking, budget)
                return False
            self._take(light, light)

    def _take_tail(self, heavy: Piece, lacking: int, budget: float) -> None:
        """More tokens than are lacking, where that adds work which is needed or would be hard to place."""
        if heavy.tail_work(lacking) * self._fair.tokens <= self._high.work * lacking:
            budget = self._low.work - self._load.work
        room = min(heavy.tokens, int(self._high.tokens - self._load.tokens))
        self._take(heavy, heavy.tail(_most_tokens(lacking, room, heavy.tail_work, budget)))

    def _leaves_too_little_work(self, load: _Load, light: Piece, density: float) -> bool:
        """Whether work would be lacking after the light piece, even if all further tokens had this density."""
        rest = int(self._fair.tokens - load.tokens)
        filler = min(rest, light.tokens)
        return rest > 0 and load.work + light.head_work(filler) + density * (rest - filler) < self._low.work

    def _goal(self, heavy: Piece) -> _Load:
        """The fewest tokens and the most work to end with."""
        if self._load.work + heavy.work <= self._high.work or heavy.density * self._fair.tokens <= self._high.work:
            return _Load(self._fair.tokens, self._high.work)
        if heavy.work > 2 * self._fair.work:
            # Each further rank would fetch most of this document, so these take more of it and less of the others.
            return _Load(self._low.tokens, self._high.work)
        return self._fair

    def _next_light(self, heavy: Piece, goal: _Load, nearest_first: Sequence[list[Piece]]) -> Piece | None:
        """The nearest piece that is light enough to leave the heavy one whole, or else the lightest."""
        whole, light = self._load.plus(heavy), None
        for pieces in nearest_first:
            light = next((piece for piece in pieces if piece != heavy), light)
            if light and whole.work + light.density * max(goal.tokens - whole.tokens, 0) <= goal.work:
                break
        return light

    def _fits_beside(self, light: Piece, heavy: Piece, goal: _Load) -> bool:
        """Whether it leaves room for as much of the heavy piece as the work allows."""
        tokens, work = self._load.plus(light)
        room = int(self._high.tokens - tokens)
        if room <= 0 or work >= goal.work:
            return False
        return room >= heavy.tokens or work + heavy.tail_work(room) >= goal.work

    def _cut(self, heavy: Piece, light: Piece | None, lacking: int, budget: float) -> None:
        """Complete the share with the tail of the heavy piece, and the head of that or of another piece."""

        def work_with(filler: Piece, tail: int) -> int:
            return filler.head_work(min(lacking - tail, filler.tokens)) + heavy.tail_work(tail)

        def least_work(filler: Piece) -> float:
            shortest = max(lacking - filler.tokens, 0)
            beside = 0 if filler == heavy else heavy.tokens
            return work_with(filler, shortest) if shortest <= beside else inf

        # The heavy piece's own head is also so many keys less to fetch, which pays for twice the density.
        if light is None or (least_work(heavy) <= budget and heavy.head(lacking).density <= 2 * light.density):
            filler = heavy
        else:
            filler = light if least_work(light) <= budget else min(self._left.pieces, key=least_work)
        longest = min(lacking, heavy.tokens)
        shortest = min(max(lacking - filler.tokens, 0), longest)
        tail = _most_tokens(shortest, longest, lambda tokens: work_with(filler, tokens), budget)
        if filler == heavy:
            self._take(heavy, heavy.head(longest - tail), heavy.tail(tail))
        else:
            self._take(filler, filler.head(min(lacking - tail, filler.tokens)))
            self._take(heavy, heavy.tail(tail))


def _heaviest_within(pieces: list[Piece], tokens: float) -> Piece | None:
    """Density mostly grows with length, so a binary search finds the heaviest that is so short, or one near it."""
    count = bisect_right(pieces, tokens, key=lambda piece: piece.tokens)
    return pieces[count - 1] if count else None


def _most_tokens(fewest: int, most: int, work: Callable[[int], int], budget: float) -> int:
    """The largest count whose work is within the budget, or else the fewest."""
    return fewest + bisect_right(range(fewest + 1, most + 1), budget, key=work)
