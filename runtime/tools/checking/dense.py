"""Dense attention in float64 on the host: what a check holds the kernels to."""

import torch
from torch import Tensor

from planner.backend import Attention


def visible_pairs(layer: Attention, documents: list[int], prefixes: tuple[int, ...] = ()) -> Tensor:
    """The structured mask of a layer type over a pack, [queries, keys], True where visible."""
    blocks = []
    for index, size in enumerate(documents):
        q, k = torch.arange(size)[:, None], torch.arange(size)
        seen = torch.ones(size, size, dtype=torch.bool)
        if layer.mask in ("causal", "prefix_lm"):
            seen = k <= q.clamp(min=prefixes[index] - 1 if layer.mask == "prefix_lm" else 0)
        for side, distance in zip(layer.reach, (q - k, k - q), strict=True):
            if side is not None:
                seen &= distance <= side
        if layer.chunk:
            seen &= q // layer.chunk == k // layer.chunk
        blocks.append(seen)
    visible: Tensor = torch.block_diag(*blocks)
    return visible


def dense_attention(
    operands: list[Tensor],
    dout: Tensor,
    visible: Tensor,
    *,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout_scale: Tensor | None = None,
) -> list[Tensor]:
    """The output and the gradients of q, k and v, all [batch, heads, tokens, dim], computed a head at a time.

    bias: [queries, keys], in float64. It and `sinks` get a `.grad` if they ask for one.
    dropout_scale: what dropout multiplied each weight by, [batch, heads, queries, keys].
    """
    q, k, v = (tensor.detach().double().requires_grad_() for tensor in operands)
    group, fully_masked = q.shape[1] // k.shape[1], ~visible.any(-1, keepdim=True)
    outputs = []
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].mT * q.shape[3] ** -0.5
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        if bias is not None:
            scores = scores + bias
        scores = scores.masked_fill(~(visible | fully_masked), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[head].expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)[..., : k.shape[2]] * ~fully_masked
        if dropout_scale is not None:
            weights = weights * dropout_scale[:, head]
        out = weights @ v[:, head // group]
        out.backward(dout[:, head].double())
        outputs.append(out.detach())
    return [torch.stack(outputs, 1), *(tensor.grad for tensor in (q, k, v) if tensor.grad is not None)]
