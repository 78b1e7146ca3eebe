"""Packing all messages of a transfer in one launch, and unpacking them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["lines", "most_heads"])
def copy_kernel(
    TENSORS: tl.tuple,
    BUFFERS: tl.tuple,
    TABLE: tl.tensor,
    lines: tl.int64,
    most_heads: tl.int32,
    WIDTHS: tl.constexpr,
    UNITS: tl.constexpr,
    PACKS: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A line is some heads of one token. BUFFERS: the one buffer, viewed as each tensor's dtype.

    A row of the table has the line's first cell in the tensors, its number of heads, and for each tensor where it lies
    in the buffer, in `UNITS` of elements. That tells the compiler how many elements it may move at once.
    """
    COUNT: tl.constexpr = len(TENSORS)
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    row, valid = TABLE + line * (2 + COUNT), line < lines
    cell, heads = tl.load(row, valid, 0), tl.load(row + 1, valid, 0).to(tl.int32)
    for i in tl.static_range(COUNT):
        local = TENSORS[i] + cell * WIDTHS[i]
        packed = BUFFERS[i] + tl.load(row + 2 + i, valid, 0) * UNITS[i]
        for start in range(0, most_heads * WIDTHS[i], CHUNK):
            column = (start + tl.arange(0, CHUNK))[None, :]
            inside = column < (heads * WIDTHS[i])[:, None]
            if PACKS:
                tl.store(packed[:, None] + column, tl.load(local[:, None] + column, inside), inside)
            else:
                tl.store(local[:, None] + column, tl.load(packed[:, None] + column, inside), inside)
