"""The gradients of all tiles of a step in one launch. The layout is that of the forward kernel.

Some programs own a block of keys and sum dK and dV. The others own a block of queries and sum dQ. Both compute the
weights, which takes seven products in place of five, but no atomic addition: the bits are the same in each run.
"""

import triton
import triton.language as tl

from runtime.kernels.triton.forward import VARYING
from runtime.kernels.triton.scores import (
    LOG2E,
    SPAN_HEADER,
    count_steps,
    dropped,
    load_block,
    read_block,
    read_span,
    step_start,
    to_scores,
    under_masks,
)
from runtime.kernels.triton.sums import store_sum, turn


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


@triton.jit
def _query_gradient(
    program: tl.tensor,
    operands: tl.tuple,
    side: tl.tuple,
    options: tl.tuple,
    sizes: tl.tuple,
    grouping: tl.tuple,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    Q, K, V, DOUT, STATISTICS = operands
    TABLE, WRITERS, writer, SUMS, OUTS = side
    masks, scale, softcap, dropout = options
    heads, kv_heads, group, skipped = grouping
    ACCUM: tl.constexpr = STATISTICS.dtype.element_ty
    queries, head = sizes[0], program % heads
    kv_head = (head + skipped) // group
    first_query, spans_start, spans_end = read_block(TABLE, program // heads)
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
                k = load_block(K, start, edges[3], kv_head, kv_heads, STEP, D, D_PADDED, MASKED)
                v = load_block(V, start, edges[3], kv_head, kv_heads, STEP, DV, DV_PADDED, MASKED)
                scores, slope = to_scores(tl.dot(q, k.T, out_dtype=ACCUM), scale, softcap)
                p = tl.exp2(scores - lse[:, None])
                if MASKED:
                    visible = (key >= lo[:, None]) & (key < hi[:, None])
                    p = tl.where(under_masks(visible, masks, query[:, None], key, head, sizes), p, 0.0)
                dp = dropped(tl.dot(dout, v.T, out_dtype=ACCUM), dropout, query[:, None], key, head)
                dq = tl.dot((p * (dp - delta[:, None]) * slope).to(k.dtype), k, dq, out_dtype=ACCUM)
    flags = turn(WRITERS, writer, query, query < queries)
    store_sum(SUMS[0], OUTS[0], dq * scale, query.to(tl.int64) * heads + head, flags, D)


@triton.jit
def _key_gradients(
    program: tl.tensor,
    operands: tl.tuple,
    side: tl.tuple,
    options: tl.tuple,
    sizes: tl.tuple,
    grouping: tl.tuple,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_PADDED: tl.constexpr,
    DV_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    Q, K, V, DOUT, STATISTICS = operands
    TABLE, WRITERS, writer, SUMS, OUTS = side
    masks, scale, softcap, dropout = options
    heads, kv_heads, group, skipped = grouping
    ACCUM: tl.constexpr = STATISTICS.dtype.element_ty
    queries, keys, kv_head = sizes[0], sizes[1], program % kv_heads
    first_head = tl.maximum(kv_head * group - skipped, 0)
    readers = tl.minimum((kv_head + 1) * group - skipped, heads) - first_head
    first_key, spans_start, spans_end = read_block(TABLE, program // kv_heads)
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
                q = load_block(Q, start, edges[3], head, heads, STEP, D, D_PADDED, MASKED)
                dout = load_block(DOUT, start, edges[3], head, heads, STEP, DV, DV_PADDED, MASKED)
                lse, delta = _statistics(STATISTICS, query, head, queries)
                scores, slope = to_scores(tl.dot(k, q.T, out_dtype=ACCUM), scale, softcap)
                p = tl.exp2(scores - lse)
                if MASKED:
                    visible = (query >= lo[:, None]) & (query < hi[:, None])
                    p = tl.where(under_masks(visible, masks, query, key[:, None], head, sizes), p, 0.0)
                kept = dropped(p, dropout, query, key[:, None], head)
                dv = tl.dot(kept.to(q.dtype), dout, dv, out_dtype=ACCUM)
                dp = tl.dot(v, dout.T, out_dtype=ACCUM)
                dscores = p * (dp - delta) if dropout[0] is None else kept * dp - p * delta
                dk = tl.dot((dscores * slope).to(q.dtype), q, dk, out_dtype=ACCUM)
    cell, flags = key.to(tl.int64) * kv_heads + kv_head, turn(WRITERS, writer, key, key < keys)
    store_sum(SUMS[0], OUTS[0], dk * scale, cell, flags, D)
    store_sum(SUMS[1], OUTS[1], dv, cell, flags, DV)


@triton.jit(do_not_specialize=[*VARYING, "query_writer", "key_writer", "key_programs"])
def backward_kernel(
    operands: tl.tuple,
    QUERY_TABLE: tl.tensor,
    QUERY_WRITERS: tl.tensor,
    query_writer: tl.int32,
    DQ_SUM: tl.tuple,
    DQ: tl.tuple,
    KEY_TABLE: tl.tensor,
    KEY_WRITERS: tl.tensor,
    key_writer: tl.int32,
    DKV_SUMS: tl.tuple,
    DKV: tl.tuple,
    key_programs: tl.int32,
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
    """operands: q, k, v, dout and the statistics. The programs for keys go first, since they are the longer ones."""
    program, options = tl.program_id(0), (masks, scale, softcap, (dropout, seed, subsequence))
    sizes, grouping = (queries, keys, row_length), (heads, kv_heads, group, skipped)
    if program < key_programs:
        by_keys = (KEY_TABLE, KEY_WRITERS, key_writer, DKV_SUMS, DKV)
        _key_gradients(program, operands, by_keys, options, sizes, grouping, D, DV, D_PADDED, DV_PADDED, BLOCK, STEP)
    else:
        by_queries, rest = (QUERY_TABLE, QUERY_WRITERS, query_writer, DQ_SUM, DQ), program - key_programs
        _query_gradient(rest, operands, by_queries, options, sizes, grouping, D, DV, D_PADDED, DV_PADDED, BLOCK, STEP)
