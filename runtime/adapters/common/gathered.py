"""Run a module that mixes tokens outside attention: on the gathered sequence, a document at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from planner.backend import Row
from runtime.adapters.common.forward_context import Batch
from runtime.base.rng import peek_seed, stream
from runtime.comm.mesh import parallel_dims_of

TOKEN_MIXERS = (nn.Conv1d, nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
"""torch's own modules that would be wrong on a shard."""

Mixer = Callable[[list[Tensor], Tensor | None], object]
"""From one document of each input, and its [rows, tokens] mask (False at padding) or None, to its result."""


def run_gathered(
    batch: Batch,
    sequence: str,
    label: str,
    mixer: Mixer,
    inputs: Sequence[Tensor],
    *,
    dim: int = 1,
    batch_dim: int | None = 0,
    training: bool = True,
) -> Tensor:
    """This rank's shard of the result, from its shards of the inputs. Every rank of the group must call it.

    label: the module's name, for errors. dim, batch_dim: where the inputs and the result count tokens and rows.
    """
    whole = [batch.gather(x, dim, sequence) for x in inputs]
    rows, group = batch.compiled.shape(sequence).rows, parallel_dims_of(batch.compiled).cp
    # This is replicated code, so all ranks need the same dropout. A recomputation peeks the same seed again.
    with stream(group.all_gather([peek_seed()])[0][0], whole[0].device) if training else nullcontext():
        if len({row.documents for row in rows}) == 1:
            result = _each_document(label, mixer, whole, rows, dim, batch_dim)
        elif batch_dim is None:
            raise ValueError(f"{label} takes no batch dim, but the rows of {sequence} hold different documents.")
        else:
            each_row = zip(rows, *(x.split(1, batch_dim) for x in whole), strict=True)
            parts = [_each_document(label, mixer, own, [row], dim, batch_dim) for row, *own in each_row]
            result = torch.cat(parts, batch_dim)
    return batch.shard(result, dim, sequence)


def _each_document(
    label: str, mixer: Mixer, whole: list[Tensor], rows: Sequence[Row], dim: int, batch_dim: int | None
) -> Tensor:
    """The rows have the same documents."""
    documents = list(rows[0].documents)
    masks: Sequence[Tensor | None] = [None] * len(documents)
    if any(row.padding for row in rows):
        real = torch.ones(len(rows), sum(documents), dtype=torch.bool)
        for index, row in enumerate(rows):
            for start, stop in row.padding:
                real[index, start:stop] = False
        count = 1 if batch_dim is None else whole[0].shape[batch_dim]
        masks = real.to(whole[0].device).expand(count, -1).split(documents, 1)
    results = []
    for size, mask, *pieces in zip(documents, masks, *(x.split(documents, dim) for x in whole), strict=True):
        result = mixer(pieces, mask)
        if not isinstance(result, Tensor) or result.ndim != pieces[0].ndim or result.shape[dim] != size:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"{label} returned {found} for an input of shape {list(pieces[0].shape)}. A gathered module must "
                "return one tensor with as many tokens as it took. Gather around a module that contains it."
            )
        results.append(result)
    return torch.cat(results, dim) if results[1:] else results[0]
