"""The ways to do a case in one process. The fastest sets the ideal, and serves DeepSpeed as its inner attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import runtime
from benchmarks.attention.cases import BLOCK, Case

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
IN_FLOAT32 = ", in float32"

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From q, k, v and the sinks to the output. It takes any number of heads."""


class KernelCall(NamedTuple):
    queries: slice
    keys: slice | Tensor
    causal: bool = False
    mask: Tensor | None = None


def one_process_ways(case: Case, tokens: int, dtype: str) -> dict[str, Attention]:
    cuts: dict[str, list[KernelCall]] = {}
    if case.mask == "general":
        rows = enumerate(case.blocks(tokens).repeat_interleave(BLOCK, 1)[:, :tokens])
        cuts["a call for each row of blocks"] = [
            KernelCall(slice(row * BLOCK, (row + 1) * BLOCK), seen.nonzero()[:, 0]) for row, seen in rows
        ]
    elif case.window:
        cuts = {f"strips of {strip}": _strips(tokens, case.window, strip) for strip in (64, 256)}
    else:
        ends = torch.tensor(case.documents(tokens)).cumsum(0).tolist()
        spans = map(slice, [0, *ends], ends)
        cuts["a call for each document"] = [KernelCall(span, span, case.mask == "causal") for span in spans]
    ways: dict[str, Attention] = {name: partial(_BareKernel.apply, calls) for name, calls in cuts.items()}
    if dtype != "float32":
        ways |= {name + IN_FLOAT32: partial(in_float32, way) for name, way in ways.items()}
    return ways | {"seqplan at cp 1": _at_cp_1(case, tokens, dtype)}


def in_float32(attention: Attention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """It is faster where the CPU has no instructions for the narrow dtype."""
    return attention(q.float(), k.float(), v.float(), sinks).to(q.dtype)


def plain_sdpa(case: Case, tokens: int) -> Attention | None:
    """What a model does unaided: one call, with a dense mask unless it is causal or full. It has no sinks."""
    if case.sinks:
        return None
    dense = case.needs_a_mask
    mask = torch.where(case.visible(tokens), 0.0, -torch.inf) if dense else None
    options = {"attn_mask": mask, "is_causal": case.mask == "causal" and not dense, "enable_gqa": True}
    return lambda q, k, v, sinks: F.scaled_dot_product_attention(*_swapped(q, k, v), **options).transpose(1, 2)


def _at_cp_1(case: Case, tokens: int, dtype: str) -> Attention:
    plan = cache(lambda heads, kv_heads: replace(case, heads=heads, kv_heads=kv_heads).plan(tokens, dtype, cp=1))
    return lambda q, k, v, sinks: runtime.attention(plan(q.shape[2], k.shape[2]), q, k, v, sinks=sinks, order="bshd")


def _strips(tokens: int, window: int, strip: int) -> list[KernelCall]:
    @cache
    def mask(queries: int, keys: int) -> Tensor:
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        return torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf)

    spans = [(first, min(first + strip, tokens), max(0, first - window)) for first in range(0, tokens, strip)]
    return [KernelCall(slice(a, b), slice(oldest, b), False, mask(b - a, b - oldest)) for a, b, oldest in spans]


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


class _BareKernel(torch.autograd.Function):
    """Calls of torch's fused kernel with nothing around them. No two share a query."""

    @staticmethod
    def forward(ctx: Any, calls: list[KernelCall], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        parts = [
            FORWARD(*_swapped(q[:, queries], k[:, keys], v[:, keys]), 0.0, causal, attn_mask=mask)
            for queries, keys, causal, mask in calls
        ]
        out, lse = (_joined(_swapped(*each)) for each in zip(*parts, strict=True))
        if sinks is not None:
            out *= torch.sigmoid(lse - sinks)[..., None]
            lse = torch.logaddexp(lse, sinks)
        ctx.calls = calls
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        dq, dk, dv = [], torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        for queries, keys, causal, mask in ctx.calls:
            operands = (dout[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], lse[:, queries])
            first, *others = _swapped(*BACKWARD(*_swapped(*operands), 0.0, causal, attn_mask=mask))
            dq.append(first)
            for total, part in zip((dk, dv), others, strict=True):
                total[:, keys].add_(part) if isinstance(keys, slice) else total.index_add_(1, keys, part.float())
        dsinks = None if sinks is None else -(torch.exp(sinks - lse) * (out * dout).sum(-1)).sum((0, 1))
        return None, _joined(dq), dk.to(k.dtype), dv.to(v.dtype), dsinks


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
