"""`memory.head_rounds`: attention on one group of heads after another, so that its buffers hold only a group."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runtime.attn.autograd import attend
from runtime.attn.job import AttentionJob
from runtime.attn.prepare import program_of
from runtime.base.rng import derive_seed
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import AddGradient, Bias, DenseBias, Index, ScoreMod, cut


def attend_in_rounds(
    job: AttentionJob,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    keep: dict[str, Any] | None,
    *,
    rounds: int,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """As `attend`. job: for all heads. Tensors are [batch, tokens, heads, dim]."""
    whole = job.program.rank_schedule
    groups = whole.sizes.in_rounds(rounds)
    # One split for each tensor, since every slice would get a gradient as large as the whole.
    queries = q.split([group.heads for group in groups], 2)
    kv_sizes = [group.kv_heads for group in groups][: whole.sizes.kv_heads]
    keys, values = k.split(kv_sizes, 2), v.split(kv_sizes, 2)
    first, outs, lses = 0, [], []
    for index, (group, own) in enumerate(zip(groups, queries, strict=True)):
        heads, first = slice(first, first + group.heads), first + group.heads
        kv = index * len(keys) // len(groups)
        scores, own_sinks = _of_heads(job.scores, heads), None if sinks is None else sinks[heads]
        traits = Traits.of(own, values[kv], scores, own_sinks)
        program = program_of(whole.compiled, whole.name, group, len(q), traits)
        kept = None if keep is None else keep.setdefault(f"round {index}", {})
        own_job = AttentionJob(program, job.wire, job.rank, scores)
        out, lse = attend(own_job, own, keys[kv], values[kv], own_sinks, kept, return_lse=return_lse)
        outs.append(out)
        lses += [] if lse is None else [lse]
    return torch.cat(outs, 2), torch.cat(lses, 2) if return_lse else None


def _of_heads(scores: ScoreMod, heads: slice) -> ScoreMod:
    index, bias = (slice(None), heads, slice(None), slice(None)), scores.bias
    if bias is not None:
        bias = DenseBias((cut(bias.tensors[0], index),)) if isinstance(bias, DenseBias) else _BiasOfHeads(bias, heads)
    mask, planned = (None if each is None else cut(each, index) for each in (scores.mask, scores.planned_mask))
    seed = derive_seed(scores.seed, heads.start) if scores.dropout else 0
    return replace(scores, bias=bias, mask=mask, planned_mask=planned, seed=seed)


@dataclass(frozen=True)
class _BiasOfHeads:
    """A bias that is made for all heads, as a round sees it."""

    whole: Bias
    heads: slice

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.whole.tensors

    def tile(self, index: Index) -> Tensor:
        return self.whole.tile(self._shifted(index))

    def with_gradient(self, index: Index, totals: list[Tensor | None]) -> tuple[Tensor, AddGradient | None]:
        return self.whole.with_gradient(self._shifted(index), totals)

    def _shifted(self, index: Index) -> Index:
        own = range(self.heads.start, self.heads.stop)[index[1]]
        return index[0], slice(own.start, own.stop), index[2], index[3]
