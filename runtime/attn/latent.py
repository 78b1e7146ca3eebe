"""Latent attention (MLA): the keys and values are made from the latents on the rank that attends to them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from planner import Plan
from planner.backend import compiled_of
from runtime.attn.api import attention
from runtime.attn.autograd import attend
from runtime.attn.job import AttentionJob
from runtime.attn.lowering.latents import expanded
from runtime.attn.prepare import Options, prepare, program_of
from runtime.base.rng import derive_seed

_DEFAULTS = Options(None, None, None, None, None, None, 0.0, "bhsd")


def latent_attention(
    plan: Plan, q: Tensor, latent: Tensor, rope: Tensor, up_projection: Tensor, **options: Any
) -> Tensor:
    """As `runtime.attention` on [batch, heads, local tokens, dim], where `latent` and `rope` have one head.

    up_projection: [heads x (head_dim - rope_dim + value_dim), latent_dim]. It gets this rank's part of its gradient.
    """
    compiled = compiled_of(plan)
    if compiled.degree(compiled.attention_name(options.get("name"))) > 1:
        k, v = expanded(latent.transpose(1, 2), rope.transpose(1, 2), up_projection, q.shape[1], q.shape[3])
        out: Tensor = attention(plan, q, k.transpose(1, 2), v.transpose(1, 2), **options)
        return out
    given = _DEFAULTS._replace(up_projection=up_projection, **options)
    job, (q, latent, rope, _) = prepare(compiled, q, latent, rope, given)
    whole, outs = job.program.rank_schedule, []
    groups = whole.sizes.in_rounds(compiled.spec.memory.head_rounds)
    heads = [group.heads for group in groups]
    weights = up_projection.to(q.dtype).unflatten(0, (q.shape[2], -1)).split(heads)
    for index, (group, own, weight) in enumerate(zip(groups, q.split(heads, 2), weights, strict=True)):
        program = program_of(compiled, whole.name, group, len(q), replace(job.program.traits, heads=group.heads))
        scores = replace(job.scores, seed=derive_seed(job.scores.seed, index)) if job.scores.dropout else job.scores
        keep = None if given.keep is None else given.keep.setdefault(f"round {index}", {})
        own_job = AttentionJob(program, job.wire, job.rank, scores)
        outs.append(attend(own_job, own, latent, rope, None, keep, up_projection=weight.flatten(0, 1))[0])
    return (torch.cat(outs, 2) if outs[1:] else outs[0]).transpose(1, 2)
