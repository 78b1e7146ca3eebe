"""What forward and backward share: loading blocks, following spans, and turning q.k into weights."""

import triton
import triton.language as tl

from runtime.kernels.triton import spans

LOG2E = tl.constexpr(1.4426950408889634)
BLOCK_HEADER = tl.constexpr(spans.BLOCK_HEADER)
SPAN_HEADER = tl.constexpr(spans.SPAN_HEADER)


@triton.jit
def block_pointers(
    X: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """[ROWS, PADDED] of a contiguous [tokens, heads, WIDTH] tensor. Only the block's start needs 64 bits."""
    within = tl.arange(0, ROWS)[:, None] * heads * WIDTH + tl.arange(0, PADDED)[None, :]
    return X + (tl.cast(start, tl.int64) * heads + head) * WIDTH + within


@triton.jit
def load_block(
    X: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CHECKED: tl.constexpr,
) -> tl.tensor:
    """CHECKED: rows from `stop` on are zeros."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    where = block_pointers(X, start, head, heads, ROWS, WIDTH, PADDED)
    if CHECKED and WIDTH < PADDED:
        block = tl.load(where, (start + rows < stop) & (columns < WIDTH), 0.0)
    elif CHECKED:
        block = tl.load(where, start + rows < stop, 0.0)
    elif WIDTH < PADDED:
        block = tl.load(where, columns < WIDTH, 0.0)
    else:
        block = tl.load(where)
    return block


@triton.jit
def load_step(
    X: tl.tensor,
    descriptor: tl.tensor_descriptor,
    start: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """descriptor: None, or X for Hopper's tensor memory accelerator, which cannot stop at `stop`."""
    if MASKED or descriptor is None:
        block = load_block(X, start, stop, head, heads, ROWS, WIDTH, PADDED, MASKED)
    else:
        block = descriptor.load([start, head, 0]).reshape(ROWS, PADDED)
    return block


@triton.jit
def read_block(TABLE: tl.tensor, block: tl.tensor) -> tl.tuple:
    """A block's first token, and where its spans start and end in the table."""
    header = TABLE + block * BLOCK_HEADER
    return tl.load(header), tl.load(header + 1), tl.load(header + 2)


@triton.jit
def read_span(SPAN: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """(first, a, b, last), and each token's lo and hi."""
    bounds = SPAN + SPAN_HEADER + tl.arange(0, BLOCK)
    edges = tl.load(SPAN), tl.load(SPAN + 1), tl.load(SPAN + 2), tl.load(SPAN + 3)
    return edges, tl.load(bounds), tl.load(bounds + BLOCK)


@triton.jit
def count_steps(edges: tl.tuple, STEP: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    first, a, b, last = edges
    return (a - first + last - b + STEP - 1) // STEP if MASKED else (b - a) // STEP


@triton.jit
def step_start(edges: tl.tuple, index: tl.tensor, STEP: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """The masked steps are those before `a` and those from `b` on."""
    first, a, b, _ = edges
    if MASKED:
        start = first + index * STEP
        start = tl.where(start < a, start, start + b - a)
    else:
        start = a + index * STEP
    return start


@triton.jit
def to_scores(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The scores in units of log 2, and their slope under the softcap."""
    if softcap is None:
        scores, slope = products * (scale * LOG2E), 1.0
    else:
        tanh = 2 / (1 + tl.exp2(products * (-2 * LOG2E * scale / softcap))) - 1
        scores, slope = tanh * (softcap * LOG2E), 1 - tanh * tanh
    return scores, slope


@triton.jit
def under_masks(
    visible: tl.tensor, masks: tl.tuple, query: tl.tensor, key: tl.tensor, head: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """What the general masks leave. They are [rows, heads, queries, keys], by global position."""
    MASKS, QUERY_POSITIONS, KEY_POSITIONS = masks
    queries, keys, row_length = sizes
    if len(MASKS) > 0:
        row = (query // row_length).to(tl.int64)
        query, key = tl.load(QUERY_POSITIONS + query, query < queries, 0), tl.load(KEY_POSITIONS + key, key < keys, 0)
        for i in tl.static_range(len(MASKS)):
            MASK, by_row, by_head, by_query, by_key = MASKS[i]
            where = (row * by_row + tl.cast(head, tl.int64) * by_head + query * by_query) + key * by_key
            visible = visible & (tl.load(MASK + where, visible, 0) != 0)
    return visible


@triton.jit
def dropped(x: tl.tensor, dropout: tl.tuple, query: tl.tensor, key: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Dropout on a block of pairs. A pair's number depends on its indices alone, so backward draws the same."""
    probability, seed, subsequence = dropout
    if probability is not None:
        zero = tl.zeros(x.shape, tl.uint32)
        counters = (zero + key.to(tl.uint32), zero + query.to(tl.uint32), zero + tl.cast(head, tl.uint32))
        bits, _, _, _ = tl.philox(
            seed, counters[0], counters[1], counters[2], zero + tl.cast(subsequence, tl.uint32), 7
        )
        x = tl.where((bits >> 8).to(tl.float32) >= probability * 16777216.0, x * (1 / (1 - probability)), 0.0)
    return x
