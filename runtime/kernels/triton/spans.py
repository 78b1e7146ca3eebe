"""From the tiles of a step to the table that the attention kernel follows.

A kernel program owns one block of tokens (queries, or keys for dK and dV) and visits the tokens of the other side in
steps. A span gives each token of a block one interval [lo, hi) of the other side. Under a causal, packed, windowed or
chunked mask a block has one span. Trees, slices and block-sparse masks give it several.

                  first     a           b       last
    block token 0   | . # # # # # # # # # # . . . |      The steps in [a, b) are wholly visible.
                1   | . . # # # # # # # # # # . . |      Only the others compute a mask.
                2   | . . . # # # # # # # # # # # |

The table is int32. It starts with (first token, start of its spans, end of its spans) for each block, the block with
the most work first. A span is (first, a, b, last), then each token's lo, then each token's hi.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.backend import Ints
from runtime.kernels.base import Tile

BLOCK_HEADER, SPAN_HEADER = 3, 4
_SHIFT = 32
_FAR = 1 << 31


class Intervals(NamedTuple):
    """Token `token[i]` meets the other side's tokens [lo[i], hi[i]). partial: a general mask hides some of those."""

    token: Ints
    lo: Ints
    hi: Ints
    partial: Ints


class SpanTable(NamedTuple):
    table: NDArray[np.int32]
    blocks: int


def intervals_of(tiles: list[Tile], *, by_keys: bool, all_partial: bool) -> Intervals:
    """Each token's intervals in ascending order, with neighbours joined. Tiles count tokens through all rows."""
    q0, q1, k0, k1, min_offset, max_offset, _, partial = np.array(tiles, dtype=np.int64).T[:8]
    if by_keys:
        q0, q1, k0, k1, min_offset, max_offset = k0, k1, q0, q1, -max_offset, -min_offset
    heights = q1 - q0
    tile = np.repeat(np.arange(len(tiles)), heights)
    token = np.arange(len(tile)) + (q1 - heights.cumsum())[tile]
    lo, hi = np.maximum(k0[tile], token - max_offset[tile]), np.minimum(k1[tile], token - min_offset[tile] + 1)
    key = 2 * token + (partial[tile] | all_partial)
    order = np.argsort((key << _SHIFT) + lo, kind="stable")
    key, lo, hi = key[order], lo[order], hi[order]
    opens = np.append(True, (key[1:] != key[:-1]) | (lo[1:] != hi[:-1]))
    return Intervals(key[opens] >> 1, lo[opens], hi[np.append(opens[1:], True)], key[opens] & 1)


def span_table(intervals: Intervals, *, tokens: int, block: int, step: int) -> SpanTable:
    token, lo, hi, partial = intervals
    span = _spans(intervals, block, step)
    count = int(span.max()) + 1
    block_of, is_partial = np.zeros((2, count), dtype=np.int64)
    block_of[span], is_partial[span] = token // block, partial
    los, his = np.zeros((2, count, block), dtype=np.int64)
    los[span, token % block], his[span, token % block] = lo, hi

    first, last = np.where(his > 0, los, _FAR).min(axis=1), his.max(axis=1)
    past_the_end = block_of[:, None] * block + np.arange(block) >= tokens
    a = first + -(-(los.max(axis=1) - first) // step) * step
    b = a + (np.where(past_the_end, _FAR, his).min(axis=1) - a) // step * step
    a, b = (np.where((a < b) & (is_partial == 0), edge, first) for edge in (a, b))

    starts = np.flatnonzero(np.append(True, block_of[1:] != block_of[:-1]))
    places = BLOCK_HEADER * len(starts) + np.append(starts, count) * (SPAN_HEADER + 2 * block)
    headers = np.stack([block_of[starts] * block, places[:-1], places[1:]], axis=1)
    headers = headers[np.argsort(-np.add.reduceat(last - first, starts), kind="stable")]
    spans = np.column_stack([first, a, b, last, los, his])
    return SpanTable(np.concatenate([headers.ravel(), spans.ravel()]).astype(np.int32), len(starts))


def _spans(intervals: Intervals, block: int, step: int) -> Ints:
    """The span of each interval. Spans ascend with their blocks.

    A block's intervals form clusters, which are more than a step apart, so that no program walks through a gap.
    Within a cluster, a token's first interval goes to one span, its second to another, and so on.
    """
    token, lo, hi, partial = intervals
    base = (token // block * 2 + partial) << _SHIFT
    order = np.argsort(base + lo, kind="stable")
    reach = np.maximum.accumulate((base + hi)[order])
    cluster = np.empty_like(token)
    cluster[order] = np.append(0, np.cumsum((base + lo)[order][1:] > reach[:-1] + step))
    index = np.arange(len(token))
    opens = np.append(True, (token[1:] != token[:-1]) | (cluster[1:] != cluster[:-1]))
    ordinal = index - np.maximum.accumulate(np.where(opens, index, 0))
    spans = np.zeros(int(cluster.max()) + 1, dtype=np.int64)
    np.maximum.at(spans, cluster, ordinal + 1)
    result: Ints = (spans.cumsum() - spans)[cluster] + ordinal
    return result
