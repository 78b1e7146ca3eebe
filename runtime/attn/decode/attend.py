"""Attention of new tokens, which every rank has, over keys that stay where they are."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.attn.decode.local_cache import Held
from runtime.base.online_softmax import Partial, accum_dtype
from runtime.comm.transport import Group
from runtime.kernels.score_mod import ModuleBias, ScoreMod

_QUERY_BLOCK = 128
# The most pairs in a block of scores, and the most keys that are widened at a time.
_PAIRS, _KEY_BLOCK = 1 << 18, 1 << 14
# Replicated kernels need not agree to the last bit, but another token changes a query by far more than this.
_SAME_QUERY = 0.05


class Reach(NamedTuple):
    """Which earlier keys a query sees. starts: [rows], the first real token, from which chunks are counted."""

    window: int | None
    chunk: int | None
    starts: Tensor

    def oldest(self, query: int) -> int:
        """No query from this one on sees a key before the position returned."""
        return max([0, *(query - size + 1 for size in (self.window, self.chunk) if size is not None)])

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[rows or 1, 1, queries, keys]."""
        back = (queries[:, None] - keys)[None, None]
        seen = back >= 0
        if self.window is not None:
            seen &= back < self.window
        if self.chunk is not None:
            seen = seen & (back <= (queries[:, None] - self.starts.view(-1, 1, 1, 1)) % self.chunk)
        return seen


def attend_held(q: Tensor, new: range, held: Held, reach: Reach, options: ScoreMod) -> Partial:
    """The result over this rank's keys, for q [rows, heads, tokens, dim] at the positions `new`."""
    dtype, size = accum_dtype(q.dtype), q.shape[:3]
    result = Partial(
        q.new_zeros(*size, held.values.shape[3], dtype=dtype), q.new_full((*size, 1), -torch.inf, dtype=dtype)
    )
    positions = torch.arange(new.start, new.stop, device=q.device)
    step = min(_KEY_BLOCK, _PAIRS // min(len(new), _QUERY_BLOCK))
    for first in range(0, held.keys.shape[2], step):
        keys = slice(first, first + step)
        k, v, at = held.keys[:, :, keys].to(dtype), held.values[:, :, keys].to(dtype), held.positions[keys]
        for start in range(0, len(new), _QUERY_BLOCK):
            queries = slice(start, start + _QUERY_BLOCK)
            block = q[:, :, queries].to(dtype) * options.scale
            # The query heads of a KV head are folded into the rows, so no key is repeated.
            scores = (block.reshape(*k.shape[:2], -1, k.shape[3]) @ k.mT).view(*block.shape[:3], -1)
            if options.softcap is not None:
                scores.div_(options.softcap).tanh_().mul_(options.softcap)
            if isinstance(options.bias, ModuleBias):
                scores += options.bias.module(positions[queries], at)
            elif options.bias is not None:
                scores += _columns(options.bias.tensors[0], queries, at)
            visible = reach.visible(positions[queries], at) & held.real[:, None, None, keys]
            if options.mask is not None:
                visible = visible & _columns(options.mask, queries, at)
            scores.masked_fill_(~visible, -torch.inf)
            # The clamp keeps a row of -inf from becoming nan. Its weights are then 0, and its lse -inf.
            row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(dtype).min)
            total = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
            out = (scores.view(*k.shape[:2], -1, k.shape[2]) @ v).view(*block.shape[:3], -1) / total.clamp(min=1)
            result.part(slice(None), slice(None), queries).merge(out, total.log_().add_(row_max))
    return result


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
