"""A row whose documents form trees: each goes on where its parent ends."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.ir.ranges import Ints, RangeTable, check_table_size, ints

ROOT = -1


class Tree(NamedTuple):
    """Document i has the real tokens [start[i], stop[i]), and depth[i] tokens come before it on its path."""

    start: Ints
    stop: Ints
    parent: Ints
    depth: Ints

    @classmethod
    def of(cls, start: Ints, stop: Ints, parents: Sequence[int]) -> "Tree":
        """Without `parents`, each document is a root."""
        if not len(parents):
            return cls(start, stop, np.full(len(start), ROOT), np.zeros_like(start))
        return cls(start, stop, ints(parents), ints(depths((stop - start).tolist(), parents)))

    def ancestors(self, reach: int) -> tuple[Ints, Ints]:
        """Each (document, ancestor) in which the ancestor's last token is at most `reach` before the document."""
        end = self.depth + self.stop - self.start
        document, ancestor = np.arange(len(self.parent)), self.parent
        pairs, count = [], 0
        while len(document):
            near = (ancestor != ROOT) & (self.depth[document] - end[ancestor] < reach)
            document, ancestor = document[near], ancestor[near]
            pairs.append((document, ancestor))
            check_table_size(count := count + len(document))
            ancestor = self.parent[ancestor]
        documents, ancestors = map(np.concatenate, zip(*pairs, strict=True))
        return documents, ancestors

    def descendants(self) -> RangeTable:
        """A table whose row i has the tokens of all documents below document i."""
        count, parents = len(self.parent), self.parent.tolist()
        below, last = [0] * count, list(range(count))
        for child in reversed(range(count)):
            if (parent := parents[child]) != ROOT:
                below[parent] += 1 + below[child]
                last[parent] = max(last[parent], last[child])
        # In depth-first order, and with no padding between, a document's descendants are one range.
        if (ints(last) - np.arange(count) == below).all() and (self.start[1:] == self.stop[:-1]).all():
            return RangeTable.of(count, np.arange(count), self.stop, self.stop[last])
        document, ancestor = self.ancestors(int(self.stop[-1]))
        return RangeTable.of(count, ancestor, self.start[document], self.stop[document])


def depths(lengths: Sequence[int], parents: Sequence[int]) -> list[int]:
    """The tokens before each document on its path. A parent comes before its children."""
    found: list[int] = []
    for parent in parents:
        found.append(0 if parent == ROOT else found[parent] + lengths[parent])
    return found
