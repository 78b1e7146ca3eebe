"""Attention of new tokens, which every rank has, over keys that stay where they are."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.attn.decode.fused import FusedAttention
from runtime.attn.decode.local_cache import Held
from runtime.base.online_softmax import Partial, accum_dtype
from runtime.comm.transport import Group
from runtime.kernels.score_mod import DenseBias, ModuleBias, ScoreMod

_QUERY_BLOCK = 128
# The most pairs in a block that has a mask or a bias.
_PAIRS = 1 << 18
# Replicated kernels need not agree to the last bit, but another token changes a query by far more than this.
_SAME_QUERY = 0.05


class Reach(NamedTuple):
    """Which earlier keys a query sees. starts: [rows], the first real token, from which chunks are counted.

    among_new: [rows or 1, 1, new tokens, new tokens], where those see each other by another rule, as an image's do.
    """

    window: int | None
    chunk: int | None
    starts: Tensor
    among_new: Tensor | None = None

    def oldest(self, query: int) -> int:
        """No query from this one on sees a key before the position returned."""
        return max([0, *(query - size + 1 for size in (self.window, self.chunk) if size is not None)])

    def visible(self, new: range, block: slice, keys: Tensor) -> Tensor:
        """[rows or 1, 1, queries, keys], for a block of the new tokens."""
        queries = torch.arange(new.start, new.stop, device=keys.device)[block]
        back = (queries[:, None] - keys)[None, None]
        seen = back >= 0
        if self.window is not None:
            seen &= back < self.window
        if self.chunk is not None:
            seen = seen & (back <= (queries[:, None] - self.starts.view(-1, 1, 1, 1)) % self.chunk)
        if self.among_new is not None:
            given = _columns(self.among_new, block, (keys - new.start).clamp(min=0))
            seen = torch.where(keys >= new.start, given, seen)
        return seen


def attend_held(
    fused: FusedAttention, q: Tensor, new: range, parts: list[Held], reach: Reach, options: ScoreMod
) -> Partial:
    """The result over this rank's keys, for q [rows, heads, tokens, dim] at the positions `new`."""
    dtype, size = accum_dtype(q.dtype), q.shape[:3]
    out = q.new_zeros(*size, parts[0].values.shape[3], dtype=dtype)
    result = Partial(out, q.new_full((*size, 1), -torch.inf, dtype=dtype))
    # A lone token sees all that is held, since what has left its window is forgotten.
    sees_all = len(new) == 1 and reach.chunk is None and options.mask is None and options.bias is None
    step = _PAIRS // min(len(new), _QUERY_BLOCK)
    for held in (held for held in parts if held.keys.shape[2]):
        if sees_all and not held.has_padding:
            result.merge(*fused(q, held.keys, held.values, options, held.readers))
            continue
        for keys in (slice(first, first + step) for first in range(0, held.keys.shape[2], step)):
            k, v = held.keys[:, :, keys], held.values[:, :, keys]
            for block in (slice(first, first + _QUERY_BLOCK) for first in range(0, len(new), _QUERY_BLOCK)):
                scores = _block_of(options, new, block, held, keys, reach)
                result.part(slice(None), slice(None), block).merge(*fused(q[:, :, block], k, v, scores, held.readers))
    return result


def _block_of(options: ScoreMod, new: range, block: slice, held: Held, keys: slice, reach: Reach) -> ScoreMod:
    """With the mask and the bias of some new tokens and some held keys."""
    at = held.positions[keys]
    visible = reach.visible(new, block, at) & held.real[:, None, None, keys]
    if options.mask is not None:
        visible = visible & _columns(options.mask, block, at)
    if options.bias is None:
        return replace(options, mask=visible)
    if isinstance(options.bias, ModuleBias):
        bias = options.bias.module(torch.arange(new.start, new.stop, device=at.device)[block], at)
    else:
        bias = _columns(options.bias.tensors[0], block, at)
    return replace(options, mask=visible, bias=DenseBias((bias[(None,) * (4 - bias.ndim)],)))


def merged(group: Group, own: Partial, sinks: Tensor | None, *, witness: Tensor | None) -> Tensor:
    """The result over all ranks' keys. Each rank gets every part and joins them alike, so all end with equal bits.

    witness: the queries, where the ranks have not yet compared their tokens.
    """
    columns = [own.out, own.lse] if witness is None else [own.out, own.lse, witness.to(own.out.dtype)]
    results = []
    for block in torch.cat(columns, dim=-1).split(_QUERY_BLOCK, dim=2):
        table = block.new_zeros(group.size, *block.shape)
        table[group.index] = block
        outs, lses, queries = group.all_reduce(table).tensor_split([own.out.shape[3], own.out.shape[3] + 1], dim=-1)
        if witness is not None:
            _refuse_other_tokens(group, queries)
        lse = lses.logsumexp(0)
        if sinks is not None:
            lse = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None, None])
        results.append(((lses - lse.clamp(min=torch.finfo(lse.dtype).min)).exp() * outs).sum(0))
    return torch.cat(results, dim=2)


def _columns(dense: Tensor, queries: slice, keys: Tensor) -> Tensor:
    """A block of a mask or a bias, whose dims of size 1 broadcast."""
    rows = dense[:, :, queries] if dense.shape[2] > 1 else dense
    return rows.index_select(3, keys) if dense.shape[3] > 1 else rows


def _refuse_other_tokens(group: Group, queries: Tensor) -> None:
    apart = (queries - queries[0]).square().sum((2, 4)) > _SAME_QUERY**2 * queries[0].square().sum((1, 3))
    if others := [
        rank for rank, differs in zip(group.members, apart.flatten(1).any(1).tolist(), strict=True) if differs
    ]:
        raise ValueError(
            f"Rank {others[0]} has other new tokens than rank {group.members[0]}. The ranks of a CP group must all "
            "pass the same ones: sample with a generator that has one seed on all of them, and turn dropout off."
        )
