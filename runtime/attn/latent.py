"""Latent attention (MLA): the keys and values are made from the latents on the rank that attends to them."""

from typing import Any

from torch import Tensor

from planner import Plan
from planner.backend import compiled_of
from runtime.attn.api import attention
from runtime.attn.autograd import attend
from runtime.attn.lowering.latents import expanded
from runtime.attn.prepare import Options, prepare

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
    job, tensors = prepare(compiled, q, latent, rope, given)
    return attend(job, *tensors, given.keep, up_projection=up_projection.to(tensors[0].dtype))[0].transpose(1, 2)
