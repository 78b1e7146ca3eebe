"""Split attention as one autograd function. Under `torch.compile`, `custom_op` takes its place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runtime.attn.job import AttentionJob, Saved, Wanted
from runtime.base.torch_internals import first_order_only, in_backward


def attend(
    job: AttentionJob,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    keep: dict[str, Any] | None = None,
    *,
    return_lse: bool = False,
    up_projection: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and its log-sum-exp if that is asked for. Tensors are [batch, tokens, heads, dim]."""
    if keep and not in_backward():
        raise ValueError("keep holds the result of an earlier call. Make a new dict for each call of each forward.")
    bias = job.scores.bias.tensors if job.scores.bias is not None else ()
    results: tuple[Tensor, Tensor | None] = _Attend.apply(job, keep, return_lse, up_projection, q, k, v, sinks, *bias)
    return results


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        job: AttentionJob,
        keep: dict[str, Any] | None,
        return_lse: bool,
        up_projection: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        *bias: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        job.up_projection = up_projection
        out, saved = job.forward(q, k, v, sinks, keep)
        ctx.job, job.up_projection = job, None
        # The mask and bias are saved so that autograd notices if they are changed in place before backward.
        ctx.save_for_backward(*saved, sinks, up_projection, job.scores.mask, *bias)
        return out, job.lse(saved) if return_lse else None

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks, up_projection, *_ = ctx.saved_tensors
        job, wanted = ctx.job, Wanted(ctx.needs_input_grad[7], ctx.needs_input_grad[8:])
        if up_projection is not None:
            total = torch.zeros_like(up_projection, dtype=lse.dtype) if ctx.needs_input_grad[3] else None
            job = replace(job, up_projection=up_projection, dup_projection=total)
        gradients = job.backward(Saved(q, k, v, out, lse), sinks, dout, dlse, wanted)
        return None, None, None, job.dup_projection, *gradients
