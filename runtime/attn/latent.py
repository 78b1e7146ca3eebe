"""Latent attention (MLA): the keys and values are made from the latents on the rank that attends to them."""

from typing import Any

from torch import Tensor

from planner import Plan
from planner.backend import Compiled
from runtime.attn.api import attention
from runtime.attn.autograd import attend
from runtime.attn.lowering.latents import expanded
from runtime.attn.prepare import Options, prepare


def latent_attention(
    compiled: Compiled,
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    up_projection: Tensor,
    *,
    name: str,
    scale: float | None = None,
    dropout: float = 0.0,
    keep: dict[str, Any] | None = None,
) -> Tensor:
    """As `runtime.attention` on [batch, heads, local tokens, dim], where `latent` and `rope` have one head.

    up_projection: [heads x (head_dim - rope_dim + value_dim), latent_dim]. It gets this rank's part of its gradient.
    """
    if compiled.degree(name) > 1:
        k, v = expanded(latent.transpose(1, 2), rope.transpose(1, 2), up_projection, *q.shape[1::2])
        options = {"name": name, "scale": scale, "dropout": dropout, "keep": keep}
        return attention(Plan(compiled), q, k.transpose(1, 2), v.transpose(1, 2), **options)  # type: ignore[call-overload,no-any-return]
    given = Options(name, scale, None, None, None, None, dropout, "bhsd", keep=keep, up_projection=up_projection)
    job, tensors = prepare(compiled, q, latent, rope, given)
    return attend(job, *tensors, keep, up_projection=up_projection.to(tensors[0].dtype))[0].transpose(1, 2)
