"""What the pieces of a layer of compressed attention need of each other, as in DeepSeek-V4.

A query sees a window of tokens, and one pooled token for each whole group before it. Groups count a document's real
tokens from its start, and each belongs to the piece that holds its last token. At a rate of 4:

    rank      0 0 0 0 0 0 1 1 1 1 1 1 1
    group     0 0 0 0 1 1 1 1 2 2 2 2 -      rank 1 fetches a halo to pool group 1, and then the pooled token 0
"""

from typing import NamedTuple

import numpy as np

from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, ints
from planner.ir.steps import Transfer
from planner.ir.trees import depths
from planner.schedule.pieces import Pieces


class Groups(NamedTuple):
    """The pooled tokens are a second sequence, in which piece i has `sizes[i]` of them from `first[i]` on.

    halo: brings a rank the tokens of its groups. fetch: brings it the pooled tokens that it may see.
    """

    first: Ints
    sizes: Ints
    halo: Transfer
    fetch: Transfer


def window_step(pieces: Pieces, window: int) -> Transfer:
    """Each rank gets its own tokens, and those in their windows. A window counts padding too."""
    tree, count = pieces.tree, len(pieces.rank)
    tokens = RangeTable.of(count, np.arange(count), tree.start, tree.stop)
    wanted = _from_paths(pieces, tokens, tree.depth, tree.depth - window + 1)
    return pieces.fetch_tokens("fetch window", "window", wanted)


def groups(pieces: Pieces, shape: Shape, rate: int, width: int) -> Groups:
    """A group ends at every `rate` tokens, and pools the last `width`."""
    real = _real_tokens(pieces, shape)
    before = ints(depths(real.sizes().tolist(), pieces.tree.parent.tolist()))
    count = (before + real.sizes()) // rate - before // rate
    oldest = np.where(count > 0, (before // rate + 1) * rate - width, before)
    halo = pieces.fetch_tokens("fetch group halo", "group halo", _from_paths(pieces, real, before, oldest))
    first = np.cumsum(count) - count
    return Groups(first, count, halo, pieces.fetch_numbered("fetch pooled tokens", "pooled token", first, count))


def _real_tokens(pieces: Pieces, shape: Shape) -> RangeTable:
    """A row for each piece."""
    runs = [
        (index * shape.length + start, index * shape.length + stop)
        for index, row in enumerate(shape.rows[: pieces.rows])
        for start, stop in (*row.padding, *row.unseen)
    ]
    real = RangeTable.whole(1, pieces.rows * shape.length) - RangeTable.from_lists([runs])
    return RangeTable.of(len(pieces.rank), *real.cut(np.zeros_like(pieces.rank), pieces.tree.start, pieces.tree.stop))


def _from_paths(pieces: Pieces, counted: RangeTable, before: Ints, oldest: Ints) -> RangeTable:
    """Each rank's own tokens, and for each of its pieces those of the path from number `oldest` on.

    counted: the tokens of each piece that count. before: how many of those come before it on its path.
    """
    piece, ancestor = pieces.ancestors
    earlier = counted.slices(ancestor, oldest[piece] - before[ancestor], counted.sizes()[ancestor])
    return earlier.joined(pieces.rank[piece], pieces.ranks) | pieces.tokens
