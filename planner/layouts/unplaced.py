"""Documents, their pieces, and the lists of those that `near_home` has yet to give a rank."""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Document(NamedTuple):
    """A document in the flat pack of all ranks' batches."""

    start: int
    stop: int
    home: int
    """The rank that brought it."""
    work_before: Callable[[int], int]
    """The attention work of so many of its first tokens."""


class Piece(NamedTuple):
    """Consecutive tokens of a document. Pieces sort from light to heavy."""

    density: float
    """The attention work of its mean token."""
    start: int
    tokens: int
    work: int
    earlier_work: int
    """That of the document's tokens before it."""
    document: Document

    @classmethod
    def of(cls, document: Document, start: int, stop: int) -> "Piece":
        earlier_work = document.work_before(start - document.start)
        work = document.work_before(stop - document.start) - earlier_work
        return cls(work / max(stop - start, 1), start, stop - start, work, earlier_work, document)

    @property
    def stop(self) -> int:
        return self.start + self.tokens

    def head(self, tokens: int) -> "Piece":
        return Piece.of(self.document, self.start, self.start + tokens)

    def tail(self, tokens: int) -> "Piece":
        return Piece.of(self.document, self.stop - tokens, self.stop)

    def head_work(self, tokens: int) -> int:
        return self.document.work_before(self.start - self.document.start + tokens) - self.earlier_work

    def tail_work(self, tokens: int) -> int:
        return self.work - self.head_work(self.tokens - tokens)


class Unplaced:
    """Sorted lists. Each of the `pieces` is also `at_home` on a rank that is still to be filled, or is `homeless`."""

    def __init__(self, documents: Sequence[Document], ranks: list[int]) -> None:
        self.pieces = sorted(Piece.of(document, document.start, document.stop) for document in documents)
        self.tokens = sum(piece.tokens for piece in self.pieces)
        self.work = sum(piece.work for piece in self.pieces)
        self.homeless: list[Piece] = []
        self.at_home: dict[int, list[Piece]] = {rank: [] for rank in ranks}
        for piece in self.pieces:
            self.at_home[piece.document.home].append(piece)

    def take(self, piece: Piece, *parts: Piece) -> None:
        """Remove parts of a piece: all of it, its head, its tail, or its head and then its tail."""
        start, stop = piece.start, piece.stop
        for part in parts:
            if part.start == start:
                start = part.stop
            else:
                stop = part.start
            self.tokens -= part.tokens
            self.work -= part.work
        for pieces in (self.pieces, self.at_home.get(piece.document.home, self.homeless)):
            del pieces[bisect_left(pieces, piece[:2])]
            if start < stop:
                insort(pieces, Piece.of(piece.document, start, stop))

    def close(self, rank: int) -> None:
        """The rank is full, so what is left of its batch must move."""
        for piece in self.at_home.pop(rank):
            insort(self.homeless, piece)
