"""Orders of the chunks. Neighbours tend to share a rank, so they should need the same keys."""

from collections.abc import Iterator, Sequence

import numpy as np

from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, RangeTable, expand, total_by
from planner.layouts.balanced.chunks import Chunks
from planner.layouts.balanced.workload import AttentionWorkload
from planner.masks.dense import block_size

_MOST_BLOCKS = 512


def candidate_orderings(chunks: Chunks, workloads: Sequence[AttentionWorkload]) -> Iterator[Ints]:
    """With documents a, b, c from the heaviest to the lightest, and digits that count their chunks:

    as it is   b0 b1 b2 c0 c1 a0 a1 a2 a3    keeps windows, and the documents of unlike rows, together
    sorted     a3 a2 a1 a0 b2 b1 b0 c1 c0    the heaviest queries meet the lightest at the wrap point
    """
    index, bounds = np.arange(len(chunks.sizes)), chunks.bounds
    # For one layer type of self-attention over rows that are alike, the sorted order alone does nearly as well as both.
    if len(workloads) > 1 or workloads[0].cross or workloads[0].general or (workloads[0].mask.row != ALL_ROWS).any():
        yield index
    document = bounds.searchsorted(chunks.points[:-1], "right") - 1
    weight = total_by(document, chunks.work, len(bounds) - 1) / np.diff(bounds)
    place = np.argsort(np.argsort(-weight, kind="stable"))[document] << 32
    yield np.argsort(place - index, kind="stable")
    if general := [workload for workload in workloads if workload.general]:
        yield _by_likeness(chunks, max(general, key=lambda workload: workload.key_cost).mask)


def _by_likeness(chunks: Chunks, mask: Bands) -> Ints:
    """A chain of blocks, from the one that sees most, in which each is followed by the one that sees most alike."""
    height, width = _block(int(chunks.points[-1])), _block(int(mask.k1.max()))
    sees = np.zeros((-(-int(chunks.points[-1]) // height), -(-int(mask.k1.max()) // width)), dtype=np.float32)
    blocks = np.arange(len(sees))
    strips = mask.restrict_to_queries(RangeTable.of(len(sees), blocks, blocks * height, (blocks + 1) * height))
    strip, column = expand(strips.k0 // width, -(-strips.k1 // width))
    sees[strips.rank[strip], column] = 1
    # These are small whole numbers, so their sums are exact in any order.
    seen = sees.sum(axis=1)
    unlike = seen[:, None] + seen - 2 * (sees @ sees.T)
    place, block = np.zeros_like(blocks), int(seen.argmax())
    for turn in blocks:
        place[block], unlike[:, block] = turn, np.inf
        block = int(unlike[block].argmin())
    return np.argsort(place[(chunks.points[:-1] + chunks.points[1:]) // (2 * height)], kind="stable")


def _block(length: int) -> int:
    """The blocks that the mask was lowered to, or a multiple where those are too many to compare."""
    size = block_size(length)
    return size * -(-length // (size * _MOST_BLOCKS))
