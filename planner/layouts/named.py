"""The named layouts: which rank holds which token. None of them pads.

Two documents of 8 and 4 tokens on two ranks:

    contiguous     0 0 0 0 0 0 1 1 | 1 1 1 1
    per_document   0 0 0 0 1 1 1 1 | 0 0 1 1
    zigzag         0 0 1 1 1 1 0 0 | 0 1 1 0

`zigzag` lies over the ring, whose shards are then cut for the all-to-all. `megatron` is a zigzag over all ranks.
"""

import numpy as np

from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, ints, split_points


def named_layout(name: str, shape: Shape, cp: int, ulysses: int) -> RangeTable:
    """Lay the tokens out over the ring, then cut each ring shard among `ulysses` consecutive ranks."""
    if name == "megatron":
        name, ulysses = "zigzag", 1
    ring = cp // ulysses
    segments = [shape.length] if name == "contiguous" else shape.layout_segments()
    owners = np.arange(ring)
    if name == "zigzag":
        owners = np.concatenate([owners, owners[::-1]])
    return _cut_each(ints(segments), owners, ring).split_evenly(ulysses)


def _cut_each(lengths: Ints, owners: Ints, ranks: int) -> RangeTable:
    """Cut each segment into one piece for each entry of `owners`."""
    points = (np.cumsum(lengths) - lengths)[:, None] + split_points(lengths, len(owners))
    return RangeTable.of(ranks, np.tile(owners, len(lengths)), points[:, :-1].ravel(), points[:, 1:].ravel())


def with_equal_shards(layout: RangeTable) -> RangeTable:
    """Move the last tokens of each rank that has more than its share to the ranks that have less."""
    ranks, sizes = np.arange(layout.rows), layout.sizes()
    shares = np.diff(split_points(int(sizes.sum()), layout.rows))
    kept = layout.slices(ranks, ranks * 0, np.minimum(sizes, shares))
    spare, lacking = (layout - kept).joined(ranks * 0, 1), np.maximum(shares - sizes, 0)
    ends = np.cumsum(lacking)
    return kept | spare.slices(ranks * 0, ends - lacking, ends)
