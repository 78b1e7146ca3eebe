"""torch's CPU flash attention ops, with grouped KV heads on every supported torch.

Tensors are [batch, heads, tokens, dim].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.base.versions import is_at_least

# The op of torch 2.7.1 does not check the head counts: with fewer KV heads it reads past the end of K and V.
# 2.11 is the oldest release on which its own grouping was tested.
_GROUPS_HEADS = is_at_least("torch", "2.11")


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool, mask: Tensor | None, scale: float
) -> Sequence[Tensor]:
    """The output and its log-sum-exp."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    results: Sequence[Tensor] = op(q, *_repeat_kv(q, k, v), 0.0, causal, attn_mask=mask, scale=scale)
    return results


def flash_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    causal: bool,
    mask: Tensor | None,
    scale: float,
) -> Sequence[Tensor]:
    """dq, dk and dv."""
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    dq, dk, dv = op(dout, q, *_repeat_kv(q, k, v), out, lse, 0.0, causal, attn_mask=mask, scale=scale)
    if dk.shape != k.shape:
        dk, dv = (grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in (dk, dv))
    return dq, dk, dv


def _repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    if _GROUPS_HEADS or group == 1:
        return k, v
    return k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
