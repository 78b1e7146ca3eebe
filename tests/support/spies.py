"""Watch what the runtime hands to torch: the bytes that it sends, and the tiles that kernels get."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from runtime import kernels
from runtime.kernels.libraries.cudnn import Cudnn, VarlenCudnn
from runtime.kernels.libraries.flash import Flash2, Flash3, Flash4


@contextmanager
def sent_bytes():
    """A list that gets the size of each message that this rank sends."""
    sizes, post, exchange = [], dist.batch_isend_irecv, dist.all_to_all_single

    def batch(operations):
        sizes.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return post(operations)

    def all_to_all(received, sent, receives, sends, *, group, async_op):
        sizes.extend(size * sent.itemsize for peer, size in enumerate(sends) if size and peer != group.rank())
        return exchange(received, sent, receives, sends, group=group, async_op=async_op)

    with patch.multiple(dist, batch_isend_irecv=batch, all_to_all_single=all_to_all):
        yield sizes


@contextmanager
def computed_pairs():
    """A list that gets the (query, key, head) triples inside the bands of each forward kernel call."""
    counts = []

    def spying(original):
        def forward(call, tiles, result):
            rows = [len(call.q[tile.rows]) * int(tile.band("cpu").sum()) for tile in tiles.tiles]
            counts.append(sum(rows) * call.q.shape[2])
            original(call, tiles, result)

        return forward

    def spying_on_a_library(original):
        def forward(library, tensors, call, scores):
            for queries, keys in zip(call.queries.lengths.tolist(), call.keys.lengths.tolist(), strict=True):
                corner, (left, right) = keys - queries, call.window
                right = keys if right is None else 0 if isinstance(library, Cudnn) else right + corner
                left = -queries if left is None else corner - left
                counts.append(int(torch.ones(queries, keys).tril(right).triu(left).sum()) * tensors[0].shape[1])
            return original(library, tensors, call, scores)

        return forward

    with ExitStack() as stack:
        for kernel in (kernels._FALLBACK, *(kernel for fused in kernels._FUSED.values() for kernel in fused)):
            stack.enter_context(patch.object(kernel, "forward", spying(kernel.forward)))
        if triton := sys.modules.get("runtime.kernels.triton.forward"):
            stack.enter_context(
                patch.object(triton, "forward_kernel", _CountingLaunches(triton.forward_kernel, counts))
            )
        for library in (Cudnn, VarlenCudnn, Flash2, Flash3, Flash4):
            stack.enter_context(patch.object(library, "forward", spying_on_a_library(library.forward)))
        yield counts


class _CountingLaunches:
    """It reads the pairs of a Triton launch off the table that the kernel follows."""

    def __init__(self, kernel, counts):
        self.kernel, self.counts = kernel, counts

    def __getitem__(self, grid):
        def launch(*arguments, TABLE, heads, BLOCK, **keywords):
            spans = TABLE[3 * grid[0] // heads :].view(-1, 4 + 2 * BLOCK)
            self.counts.append(int(spans[:, 4 + BLOCK :].sum() - spans[:, 4 : 4 + BLOCK].sum()) * heads)
            self.kernel[grid](*arguments, TABLE=TABLE, heads=heads, BLOCK=BLOCK, **keywords)

        return launch
