"""Split attention as one autograd function."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from planner.backend import Value
from runtime.attn.executor import Executor
from runtime.attn.program import Program
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import in_backward
from runtime.comm.mesh import ParallelDims
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import ScoreMod

_LARGE_BIAS = 1 << 22


@dataclass(eq=False)
class Job:
    """All of an attention call that is not a tensor with a gradient. It travels with the autograd graph."""

    program: Program
    parallel_dims: ParallelDims
    traits: Traits
    scores: ScoreMod
    kernel_state: dict[Hashable, dict[Hashable, Any]] = field(default_factory=dict)

    def executor(self, batch: int, sinks: Tensor | None) -> Executor:
        return Executor(self.program, self.parallel_dims, self.traits, batch, self.scores, sinks, self.kernel_state)


def attend(job: Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, keep: dict[str, Any] | None) -> Tensor:
    """Tensors are [batch, tokens, heads, dim]. `keep` carries the result to a recomputation."""
    if keep and not in_backward():
        raise ValueError("keep holds the result of an earlier call. Make a new dict for each call of each forward.")
    bias = job.scores.bias.tensors if job.scores.bias is not None else ()
    out: Tensor = _Attend.apply(job, keep, *map(_unit_stride, (q, k, v)), sinks, *bias)
    return out


def _unit_stride(tensor: Tensor) -> Tensor:
    """Fused kernels read a strided last dim wrongly, without an error."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _zero_total(bias: Tensor) -> Tensor:
    """A rank writes only its own rows of a dense bias's gradient. numpy's zeros cost nothing until they are written."""
    if bias.is_cpu and bias.numel() >= _LARGE_BIAS and accum_dtype(bias.dtype) == torch.float32:
        return torch.from_numpy(np.zeros(bias.shape, np.float32))
    return torch.zeros_like(bias, dtype=accum_dtype(bias.dtype))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        keep: dict[str, Any] | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        *bias: Tensor,
    ) -> Tensor:
        schedule = job.program.schedule
        if keep:
            job.scores, job.kernel_state = replace(job.scores, seed=keep["seed"]), keep["kernel_state"]
            kept = [tensor.detach() for tensor in keep["result"]]
            results = job.executor(len(q), sinks).run(schedule.replay, [q, k, v, *kept])
        else:
            results = job.executor(len(q), sinks).run(schedule.forward, [q, k, v])
            if keep is not None:
                kept = [results[value].detach() for value in schedule.kept]
                keep.update(result=kept, seed=job.scores.seed, kernel_state=job.kernel_state)
        ctx.job = job
        # The mask and bias are saved so that autograd notices if they are changed in place before backward.
        ctx.save_for_backward(*(results[value] for value in schedule.saved), sinks, job.scores.mask, *bias)
        return results[schedule.result]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        job: Job = ctx.job
        schedule, dtype = job.program.schedule, job.traits.dtype
        q, k, v, out, lse, sinks, _, *bias = ctx.saved_tensors
        executor = job.executor(len(q), sinks)
        wanted = zip(bias, ctx.needs_input_grad[6:], strict=True)
        executor.dbias = [_zero_total(tensor) if needed else None for tensor, needed in wanted]
        results = executor.run(schedule.backward, [q, k, v, out, lse, _unit_stride(dout)])
        dq, dk, dv = (results[value].to(dtype) for value in schedule.backward.outputs[:3])
        dsinks = None
        if ctx.needs_input_grad[5]:
            merged = schedule.inner.queries
            heads = slice(*merged.heads[job.program.rank].tolist())
            delta = (out.to(lse.dtype) * results[Value("dout", merged)]).sum(-1)
            dsinks = torch.zeros_like(sinks)
            dsinks[heads] = -(torch.exp(sinks[heads] - lse[..., 0]) * delta).sum((0, 1))
        return None, None, dq, dk, dv, dsinks, *executor.dbias
