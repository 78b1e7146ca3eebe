"""The gradients of all tiles of a step. The layout is that of the forward kernel.

A program of `dkv_kernel` owns a block of keys, and one of `dq_kernel` a block of queries. Both compute the weights,
which takes seven products in all, but no atomic addition: the bits are the same in each run.

`dkv_kernel` can also add to dQ as it goes, as FlashAttention does. That takes five products, in no fixed order.
"""

import triton
import triton.language as tl

from runtime.kernels.triton.forward import VARYING
from runtime.kernels.triton.scores import (
    LOG2E,
    SPAN_HEADER,
    block_pointers,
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
from runtime.kernels.triton.sums import columns, store_sum, turn


@triton.jit(do_not_specialize=["queries", "heads"])
def statistics_kernel(
    OUT: tl.tensor,
    DOUT: tl.tensor,
    LSE: tl.tensor,
    STATISTICS: tl.tensor,
    queries: tl.int32,
    heads: tl.int32,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """STATISTICS: [heads, 2, queries], the log-sum-exp in units of log 2, and delta = rowsum(dout * out)."""
    ACCUM: tl.constexpr = STATISTICS.dtype.element_ty
    head, start = tl.program_id(0) % heads, tl.program_id(0) // heads * BLOCK
    query = start + tl.arange(0, BLOCK)
    out = load_block(OUT, start, queries, head, heads, BLOCK, DV, DV_PADDED, True).to(ACCUM)
    dout = load_block(DOUT, start, queries, head, heads, BLOCK, DV, DV_PADDED, True).to(ACCUM)
    lse = tl.load(LSE + query.to(tl.int64) * heads + head, query < queries, 0.0)
    where = STATISTICS + head.to(tl.int64) * 2 * queries + query
    tl.store(where, lse * LOG2E, query < queries)
    tl.store(where + queries, tl.sum(out * dout, 1), query < queries)


@triton.jit
def _statistics(STATISTICS: tl.tensor, query: tl.tensor, head: tl.tensor, queries: tl.tensor) -> tl.tuple:
    where = STATISTICS + tl.cast(head, tl.int64) * 2 * queries + query
    return tl.load(where, query < queries, 0.0), tl.load(where + queries, query < queries, 0.0)


@triton.jit(do_not_specialize=VARYING)
def dq_kernel(
    operands: tl.tuple,
    descriptors: tl.tuple,
    TABLE: tl.tensor,
    WRITERS: tl.tensor,
    writer: tl.int32,
    SUMS: tl.tuple,
    OUTS: tl.tuple,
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
    """operands: q, k, v, dout and the statistics. descriptors: of k and v."""
    Q, K, V, DOUT, STATISTICS = operands
    ACCUM: tl.constexpr = STATISTICS.dtype.element_ty
    sizes, head = (queries, keys, row_length), tl.program_id(0) % heads
    kv_head = (head + skipped) // group
    first_query, spans_start, spans_end = read_block(TABLE, tl.program_id(0) // heads)
    query = first_query + tl.arange(0, BLOCK)
    q = load_block(Q, first_query, queries, head, heads, BLOCK, D, D_PADDED, True)
    dout = load_block(DOUT, first_query, queries, head, heads, BLOCK, DV, DV_PADDED, True)
    lse, delta = _statistics(STATISTICS, query, head, queries)
    dq = tl.zeros([BLOCK, D_PADDED], ACCUM)
    for span in range(spans_start, spans_end, SPAN_HEADER + 2 * BLOCK):
        edges, lo, hi = read_span(TABLE + span, BLOCK)
        for MASKED in tl.static_range(2):
            for index in range(count_steps(edges, STEP, MASKED)):
                start = step_start(edges, index, STEP, MASKED)
                key = (start + tl.arange(0, STEP))[None, :]
                k = load_step(K, descriptors[0], start, edges[3], kv_head, kv_heads, STEP, D, D_PADDED, MASKED)
                v = load_step(V, descriptors[1], start, edges[3], kv_head, kv_heads, STEP, DV, DV_PADDED, MASKED)
                scores, slope = to_scores(tl.dot(q, k.T, out_dtype=ACCUM), scale, softcap)
                p = tl.exp2(scores - lse[:, None])
                if MASKED:
                    visible = (key >= lo[:, None]) & (key < hi[:, None])
                    p = tl.where(under_masks(visible, masks, query[:, None], key, head, sizes), p, 0.0)
                dp = tl.dot(dout, v.T, out_dtype=ACCUM)
                dp = dropped(dp, (dropout, seed, subsequence), query[:, None], key, head)
                dq = tl.dot((p * (dp - delta[:, None]) * slope).to(k.dtype), k, dq, out_dtype=ACCUM)
    flags = turn(WRITERS, writer, query, query < queries)
    store_sum(SUMS[0], OUTS[0], dq * scale, query.to(tl.int64) * heads + head, flags, D)


@triton.jit(do_not_specialize=VARYING)
def dkv_kernel(
    operands: tl.tuple,
    descriptors: tl.tuple,
    TABLE: tl.tensor,
    WRITERS: tl.tensor,
    writer: tl.int32,
    SUMS: tl.tuple,
    OUTS: tl.tuple,
    DQ: tl.tensor,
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
    """operands: as in `dq_kernel`. descriptors: of q and dout. DQ: None, or float32 zeros in the shape of q."""
    Q, K, V, DOUT, STATISTICS = operands
    ACCUM: tl.constexpr = STATISTICS.dtype.element_ty
    sizes, kv_head = (queries, keys, row_length), tl.program_id(0) % kv_heads
    first_head = tl.maximum(kv_head * group - skipped, 0)
    readers = tl.minimum((kv_head + 1) * group - skipped, heads) - first_head
    first_key, spans_start, spans_end = read_block(TABLE, tl.program_id(0) // kv_heads)
    key = first_key + tl.arange(0, BLOCK)
    k = load_block(K, first_key, keys, kv_head, kv_heads, BLOCK, D, D_PADDED, True)
    v = load_block(V, first_key, keys, kv_head, kv_heads, BLOCK, DV, DV_PADDED, True)
    dk, dv = tl.zeros([BLOCK, D_PADDED], ACCUM), tl.zeros([BLOCK, DV_PADDED], ACCUM)
    for span in range(spans_start, spans_end, SPAN_HEADER + 2 * BLOCK):
        edges, lo, hi = read_span(TABLE + span, BLOCK)
        for MASKED in tl.static_range(2):
            # One loop over steps and heads keeps the pipeline full when a document has few steps.
            for index in range(count_steps(edges, STEP, MASKED) * readers):
                head, start = first_head + index % readers, step_start(edges, index // readers, STEP, MASKED)
                query = (start + tl.arange(0, STEP))[None, :]
                q = load_step(Q, descriptors[0], start, edges[3], head, heads, STEP, D, D_PADDED, MASKED)
                dout = load_step(DOUT, descriptors[1], start, edges[3], head, heads, STEP, DV, DV_PADDED, MASKED)
                lse, delta = _statistics(STATISTICS, query, head, queries)
                scores, slope = to_scores(tl.dot(k, q.T, out_dtype=ACCUM), scale, softcap)
                p = tl.exp2(scores - lse)
                if MASKED:
                    visible = (query >= lo[:, None]) & (query < hi[:, None])
                    p = tl.where(under_masks(visible, masks, query, key[:, None], head, sizes), p, 0.0)
                kept = dropped(p, (dropout, seed, subsequence), query, key[:, None], head)
                dv = tl.dot(kept.to(q.dtype), dout, dv, out_dtype=ACCUM)
                dp = tl.dot(v, dout.T, out_dtype=ACCUM)
                dscores = ((p * (dp - delta) if dropout is None else kept * dp - p * delta) * slope).to(q.dtype)
                dk = tl.dot(dscores, q, dk, out_dtype=ACCUM)
                if DQ is not None:
                    # Transposed, so that the product has the 64 rows that Hopper's tensor cores need.
                    dq = tl.dot(k.T, dscores, out_dtype=ACCUM).T * scale
                    where = block_pointers(DQ, start, head, heads, STEP, D, D_PADDED)
                    tl.atomic_add(where, dq, columns(start + tl.arange(0, STEP) < edges[3], D, D_PADDED), "relaxed")
    cell, flags = key.to(tl.int64) * kv_heads + kv_head, turn(WRITERS, writer, key, key < keys)
    store_sum(SUMS[0], OUTS[0], dk * scale, cell, flags, D)
    store_sum(SUMS[1], OUTS[1], dv, cell, flags, DV)
