"""Watch what the runtime hands to torch: the bytes that it sends, and the tiles that kernels get."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch.distributed as dist

from runtime import kernels


@contextmanager
def sent_bytes():
    """A list that gets the size of each message that this rank sends."""
    sizes, original = [], dist.batch_isend_irecv

    def spy(operations):
        sizes.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return original(operations)

    with patch.object(dist, "batch_isend_irecv", spy):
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

    with ExitStack() as stack:
        for kernel in (kernels._FALLBACK, *(kernel for fused in kernels._FUSED.values() for kernel in fused)):
            stack.enter_context(patch.object(kernel, "forward", spying(kernel.forward)))
        yield counts
