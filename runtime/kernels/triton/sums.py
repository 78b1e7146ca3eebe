"""Adding to a running result in place, without atomics.

Several launches may write one token of a result. They are numbered in the order in which they run, and `WRITERS`
has each token's first and last. The first overwrites, so nothing is zeroed beforehand. The last writes the final
dtype to `OUT`, so nothing is rounded afterwards. Only a token with several writers passes through the float32 `SUM`.

A cell is one head of one token, counted through a contiguous [tokens, heads, width] tensor.
"""

import triton
import triton.language as tl

from runtime.base import online_softmax

EMPTY_LSE = tl.constexpr(online_softmax.EMPTY_LSE)
LOWEST = tl.constexpr(-1e30)


@triton.jit
def turn(WRITERS: tl.tensor, writer: tl.tensor, token: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """For each token: whether to continue from the sum, to store the sum, and to store the final result."""
    first, last = tl.load(WRITERS + 2 * token, valid, 0), tl.load(WRITERS + 2 * token + 1, valid, -1)
    return (first < writer) & (writer <= last), (first <= writer) & (writer < last), writer == last


@triton.jit
def columns(rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The mask of a [rows, PADDED] block of which some rows, and `WIDTH` columns, exist."""
    mask = rows[:, None]
    if WIDTH < PADDED:
        mask = mask & (tl.arange(0, PADDED) < WIDTH)[None, :]
    return mask


@triton.jit
def store_sum(
    SUM: tl.tensor, OUT: tl.tensor, term: tl.tensor, cell: tl.tensor, flags: tl.tuple, WIDTH: tl.constexpr
) -> None:
    resumes, goes_on, ends = flags
    PADDED: tl.constexpr = term.shape[1]
    where = cell[:, None] * WIDTH + tl.arange(0, PADDED)[None, :]
    term += tl.load(SUM + where, columns(resumes, WIDTH, PADDED), 0.0)
    tl.debug_barrier()  # Another warp may still be reading what this one is about to overwrite.
    tl.store(SUM + where, term, columns(goes_on, WIDTH, PADDED))
    tl.store(OUT + where, term, columns(ends, WIDTH, PADDED))


@triton.jit
def shares(lse: tl.tensor, other: tl.tensor) -> tl.tuple:
    """The weights of two partial results in their merge, and its log-sum-exp. Either may be -inf."""
    top = tl.maximum(tl.maximum(lse, other), LOWEST)
    ours, theirs = tl.exp(lse - top), tl.exp(other - top)
    empty = ours + theirs == 0
    total = tl.where(empty, 1.0, ours + theirs)
    return ours / total, theirs / total, tl.where(empty, -float("inf"), top + tl.log(total))


@triton.jit
def store_partial(
    target: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    cell: tl.tensor,
    head: tl.tensor,
    flags: tl.tuple,
    closes: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Merge (out, lse) into the result. closes: the last writer also counts the sinks, and marks empty rows."""
    SUM, OUT, LSE, SINKS = target
    resumes, goes_on, ends = flags
    PADDED: tl.constexpr = out.shape[1]
    where = cell[:, None] * WIDTH + tl.arange(0, PADDED)[None, :]
    ours, theirs, lse = shares(lse, tl.load(LSE + cell, resumes, -float("inf")))
    closing = ends & (closes != 0)
    if SINKS is not None:
        kept, _, lse = shares(lse, tl.load(SINKS + head, closing, -float("inf")))
        ours, theirs = ours * kept, theirs * kept
    out = out * ours[:, None] + tl.load(SUM + where, columns(resumes, WIDTH, PADDED), 0.0) * theirs[:, None]
    tl.debug_barrier()  # Another warp may still be reading what this one is about to overwrite.
    tl.store(SUM + where, out, columns(goes_on, WIDTH, PADDED))
    tl.store(OUT + where, out, columns(ends, WIDTH, PADDED))
    tl.store(LSE + cell, tl.where(closing & (lse == -float("inf")), EMPTY_LSE, lse), goes_on | ends)


@triton.jit
def _cells(
    TABLE: tl.tensor, cells: tl.tensor, start: tl.tensor, line: tl.tensor, stride: tl.tensor, CELLS: tl.constexpr
) -> tl.tuple:
    """A program's cells in the result, whether they exist, their line's row in the table, and their place in it."""
    index = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    valid = index < cells
    if TABLE is None:
        cell, row, within = start + index, index, index
    else:
        row, within = index // line * stride, index % line
        cell = tl.load(TABLE + row, valid, 0) + within
    return cell, valid, row, within


@triton.jit
def _term(
    SOURCE: tl.tensor, start: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    return tl.load(SOURCE + start[:, None] + tl.arange(0, PADDED)[None, :], columns(present, WIDTH, PADDED), 0.0)


@triton.jit
def _total(
    SOURCE: tl.tensor,
    SUM: tl.tensor,
    TABLE: tl.tensor,
    entry: tl.tensor,
    within: tl.tensor,
    valid: tl.tensor,
    terms: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([valid.shape[0], PADDED], SUM.dtype.element_ty)
    if TABLE is None:
        total += _term(SOURCE, within * WIDTH, valid, WIDTH, PADDED)
    else:
        for term in range(terms):
            place = tl.load(TABLE + entry + term * STRIDE, valid, -1)
            total += _term(SOURCE, place * UNIT + within * WIDTH, place >= 0, WIDTH, PADDED)
    return total


@triton.jit(do_not_specialize=["writer", "cells", "start", "heads", "line", "terms"])
def add_kernel(
    SOURCES: tl.tuple,
    SUMS: tl.tuple,
    OUTS: tl.tuple,
    WRITERS: tl.tensor,
    TABLE: tl.tensor,
    writer: tl.int32,
    cells: tl.int64,
    start: tl.int64,
    heads: tl.int32,
    line: tl.int32,
    terms: tl.int32,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    DV: tl.constexpr,
    DV_PADDED: tl.constexpr,
    UNIT: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Add dq, or dk and dv, to their sums. DV: the width of dv.

    Without a table, `SOURCES` are contiguous and belong to the cells from `start` on. With one, they are a buffer of
    messages. A row of the table is a line of `line` cells: its first cell, and then for each of `terms` terms and each
    tensor where it lies in the buffer, in `UNIT`s of elements, or -1.
    """
    COUNT: tl.constexpr = len(SOURCES)
    cell, valid, row, within = _cells(TABLE, cells, start, line, 1 + terms * COUNT, CELLS)
    flags = turn(WRITERS, writer, cell // heads, valid)
    first = _total(SOURCES[0], SUMS[0], TABLE, row + 1, within, valid, terms, COUNT, WIDTH, PADDED, UNIT)
    store_sum(SUMS[0], OUTS[0], first, cell, flags, WIDTH)
    if COUNT == 2:
        second = _total(SOURCES[1], SUMS[1], TABLE, row + 2, within, valid, terms, COUNT, DV, DV_PADDED, UNIT)
        store_sum(SUMS[1], OUTS[1], second, cell, flags, DV)


@triton.jit(do_not_specialize=["writer", "closes", "cells", "start", "heads", "terms"])
def merge_kernel(
    SOURCES: tl.tuple,
    target: tl.tuple,
    WRITERS: tl.tensor,
    TABLE: tl.tensor,
    writer: tl.int32,
    closes: tl.int32,
    cells: tl.int64,
    start: tl.int64,
    heads: tl.int32,
    terms: tl.int32,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    UNIT: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Merge partial results (out, lse), which are addressed as in `add_kernel`. A line is a token.

    Without a table the lse is [heads, tokens], as libraries return it. In a table, its places count single elements.
    """
    PART, PART_LSE = SOURCES
    cell, valid, row, within = _cells(TABLE, cells, start, heads, 1 + terms * 2, CELLS)
    if TABLE is None:
        out = _term(PART, within * WIDTH, valid, WIDTH, PADDED).to(PART_LSE.dtype.element_ty)
        lse = tl.load(PART_LSE + within % heads * (cells // heads) + within // heads, valid, 0.0)
    else:
        out = tl.zeros([CELLS, PADDED], PART_LSE.dtype.element_ty)
        lse = tl.full([CELLS], -float("inf"), PART_LSE.dtype.element_ty)
        for term in range(terms):
            place = tl.load(TABLE + row + 1 + 2 * term, valid, -1)
            lse_place = tl.load(TABLE + row + 2 + 2 * term, valid, -1)
            ours, theirs, lse = shares(lse, tl.load(PART_LSE + lse_place + within, place >= 0, -float("inf")))
            part = _term(PART, place * UNIT + within * WIDTH, place >= 0, WIDTH, PADDED)
            out = out * ours[:, None] + part * theirs[:, None]
    store_partial(target, out, lse, cell, cell % heads, turn(WRITERS, writer, cell // heads, valid), closes, WIDTH)
