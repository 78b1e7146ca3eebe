"""Attention on all tiles of a step in one launch, merged into the running result.

Tensors are contiguous [tokens, heads, dim], and tokens count through all rows of the batch. A rank's query heads may
begin in the middle of a KV head's group: query head h reads KV head (h + skipped) // group.
"""

import triton
import triton.language as tl

from runtime.kernels.triton.scores import (
    LOG2E,
    SPAN_HEADER,
    count_steps,
    dropped,
    load_block,
    load_step,
    read_block,
    read_span,
    step_start,
    to_scores,
    under_masks,
)
from runtime.kernels.triton.sums import LOWEST, store_partial, turn

# A new value of one of these must not compile the kernel again.
VARYING = ["queries", "keys", "row_length", "heads", "kv_heads", "group", "skipped", "seed", "subsequence", "writer"]


@triton.jit(do_not_specialize=[*VARYING, "closes"])
def forward_kernel(
    operands: tl.tuple,
    descriptors: tl.tuple,
    TABLE: tl.tensor,
    WRITERS: tl.tensor,
    writer: tl.int32,
    target: tl.tuple,
    closes: tl.int32,
    masks: tl.tuple,
    scale: tl.tensor,
    softcap: tl.tensor,
    dropout: tl.tensor,
    seed: tl.int64,
    subsequence: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    row_length: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    skipped: tl.int32,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """operands: q, k and v. descriptors: of k and v."""
    Q, K, V = operands
    ACCUM: tl.constexpr = target[0].dtype.element_ty
    head = tl.program_id(0) % heads
    kv_head = (head + skipped) // group
    first_query, spans_start, spans_end = read_block(TABLE, tl.program_id(0) // heads)
    query = first_query + tl.arange(0, BLOCK)
    q = load_block(Q, first_query, queries, head, heads, BLOCK, D, D_PADDED, True)
    row_max, row_sum = tl.full([BLOCK], LOWEST, ACCUM), tl.zeros([BLOCK], ACCUM)
    out = tl.zeros([BLOCK, DV_PADDED], ACCUM)
    for span in range(spans_start, spans_end, SPAN_HEADER + 2 * BLOCK):
        edges, lo, hi = read_span(TABLE + span, BLOCK)
        for MASKED in tl.static_range(2):
            for index in range(count_steps(edges, STEP, MASKED)):
                start = step_start(edges, index, STEP, MASKED)
                key = (start + tl.arange(0, STEP))[None, :]
                k = load_step(K, descriptors[0], start, edges[3], kv_head, kv_heads, STEP, D, D_PADDED, MASKED)
                scores, _ = to_scores(tl.dot(q, k.T, out_dtype=ACCUM), scale, softcap)
                if MASKED:
                    visible = (key >= lo[:, None]) & (key < hi[:, None])
                    visible = under_masks(visible, masks, query[:, None], key, head, (queries, keys, row_length))
                    scores = tl.where(visible, scores, -float("inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                p, shrink = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
                row_max, row_sum = new_max, row_sum * shrink + tl.sum(p, 1)
                p = dropped(p, (dropout, seed, subsequence), query[:, None], key, head)
                v = load_step(V, descriptors[1], start, edges[3], kv_head, kv_heads, STEP, DV, DV_PADDED, MASKED)
                out = tl.dot(p.to(v.dtype), v, out * shrink[:, None], out_dtype=ACCUM)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    lse = tl.where(empty, -float("inf"), (row_max + tl.log2(row_sum)) / LOG2E)
    cell, flags = query.to(tl.int64) * heads + head, turn(WRITERS, writer, query, query < queries)
    store_partial(target, out * (1 / row_sum)[:, None], lse, cell, head + 0 * query, flags, closes, DV)
