"""From latents to keys and values, and back for their gradients. Tensors are [batch, tokens, heads, dim]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def expanded(latent: Tensor, rope: Tensor, up_projection: Tensor, heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
    """All heads share the last part of their keys."""
    both = F.linear(latent[:, :, 0], up_projection).unflatten(2, (heads, -1))
    plain, v = both.tensor_split([head_dim - rope.shape[3]], 3)
    return torch.cat([plain, rope.expand(-1, -1, heads, -1).to(plain.dtype)], 3), v.contiguous()


def latent_gradients(
    latent: Tensor, rope: Tensor, dk: Tensor, dv: Tensor, up_projection: Tensor, dup_projection: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the latent and the rotary key. That of the projection is added to `dup_projection`."""
    plain, rotary = dk.tensor_split([dk.shape[3] - rope.shape[3]], 3)
    both = torch.cat([plain.to(latent.dtype), dv.to(latent.dtype)], 3).flatten(2)
    if dup_projection is not None:
        dup_projection += both.flatten(0, 1).T @ latent.flatten(0, 2)
    return (both @ up_projection)[:, :, None], rotary.sum(2, keepdim=True).to(latent.dtype)
