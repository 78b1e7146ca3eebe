"""One call of split attention, forward and backward, without autograd. Tensors are [batch, tokens, heads, dim]."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.backend import Pass, Value
from runtime.attn.lowering.base import Frame
from runtime.attn.program import Program
from runtime.base.online_softmax import EMPTY_LSE, accum_dtype
from runtime.base.rng import derive_seed
from runtime.comm.exchange import Wire
from runtime.kernels.score_mod import ScoreMod

_LARGE_BIAS = 1 << 22


class Saved(NamedTuple):
    """What backward needs of forward. Under an all-to-all these are head shards, and not the caller's tensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor


class Wanted(NamedTuple):
    """Which of the optional gradients are needed. bias: for each of the bias's tensors."""

    sinks: bool
    bias: Sequence[bool]


@dataclass(eq=False)
class AttentionJob:
    """All of a call that is not a tensor with a gradient. rank: the global one, which seeds the dropout.

    up_projection, dup_projection: for one pass of latent attention, that weight and the sum of its gradient.
    """

    program: Program
    wire: Wire
    rank: int
    scores: ScoreMod
    kernel_state: dict[Hashable, dict[Hashable, Any]] = field(default_factory=dict)
    up_projection: Tensor | None = None
    dup_projection: Tensor | None = None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, keep: dict[str, Any] | None = None
    ) -> tuple[Tensor, Saved]:
        """`keep` carries the result to a recomputation."""
        schedule = self.program.schedule
        if keep:
            self.scores, self.kernel_state = replace(self.scores, seed=keep["seed"]), keep["kernel_state"]
            results = self._run(schedule.replay, [q, k, v, *(tensor.detach() for tensor in keep["result"])], sinks)
        else:
            results = self._run(schedule.forward, [q, k, v], sinks)
            if keep is not None:
                kept = [results[value].detach() for value in schedule.kept]
                keep.update(result=kept, seed=self.scores.seed, kernel_state=self.kernel_state)
        return results[schedule.result], Saved(*(results[value] for value in schedule.saved))

    def lse(self, saved: Saved) -> Tensor:
        """The log-sum-exp of the caller's tokens, [batch, tokens, heads, 1]. It is -inf where a query sees nothing."""
        lse = saved.lse.masked_fill(saved.lse == EMPTY_LSE, -torch.inf)
        for route in self.program.rank_schedule.routes_out:
            lse = route.redistribute(self.wire, lse, adjoint=False)
        return lse

    def backward(
        self, saved: Saved, sinks: Tensor | None, dout: Tensor, dlse: Tensor | None, wanted: Wanted
    ) -> list[Tensor | None]:
        """The gradients of q, k, v, the sinks and the bias's tensors."""
        bias = self.scores.bias.tensors if self.scores.bias is not None else ()
        dbias = [_zero_total(tensor) if needed else None for tensor, needed in zip(bias, wanted.bias, strict=True)]
        dq, dk, dv, dsinks = self._gradients(saved, sinks, dout, dbias, wanted)
        if dlse is not None:
            # The scores' gradient is p * (dout . v - dout . out), and that through the lse is p * dlse. So a second
            # pass gives it, on any kernel, with v = 0, dout = (1, 0, ...) and out = (-dlse, 0, ...).
            for route in self.program.rank_schedule.routes_out:
                dlse = route.redistribute(self.wire, dlse, adjoint=True)
            out, unit = torch.zeros_like(saved.out), torch.zeros_like(dout)
            out[..., :1], unit[..., :1] = -dlse.masked_fill(saved.lse == EMPTY_LSE, 0), 1
            more = self._gradients(saved._replace(v=torch.zeros_like(saved.v), out=out), sinks, unit, dbias, wanted)
            dq, dk = dq + more[0], dk + more[1]
            if dsinks is not None and more[3] is not None:
                dsinks += more[3]
        dtype = self.program.traits.dtype
        return [dq.to(dtype), dk.to(dtype), dv.to(dtype), dsinks, *dbias]

    def _gradients(
        self, saved: Saved, sinks: Tensor | None, dout: Tensor, dbias: list[Tensor | None], wanted: Wanted
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        schedule, heads = self.program.schedule, self.program.rank_schedule.heads
        results = self._run(schedule.backward, [*saved, dout], None, dbias)
        dq, dk, dv, dout = (results[value] for value in schedule.backward.outputs)
        dsinks = None
        if sinks is not None and wanted.sinks:
            delta, dsinks = (saved.out.to(saved.lse.dtype) * dout).sum(-1), torch.zeros_like(sinks)
            dsinks[heads] = -(torch.exp(sinks[heads] - saved.lse[..., 0]) * delta).sum((0, 1))
        return dq, dk, dv, dsinks

    def _run(
        self, steps: Pass, inputs: list[Tensor], sinks: Tensor | None, dbias: list[Tensor | None] | None = None
    ) -> dict[Value, Tensor]:
        program, scores = self.program, self.scores
        if sinks is not None:
            sinks = sinks[program.rank_schedule.heads].to(accum_dtype(program.traits.dtype)).contiguous()
        seed = derive_seed(scores.seed, self.rank) if scores.dropout else 0
        workspace = program.workspace(steps, inputs)
        latents = (self.up_projection, self.dup_projection)
        return program.run(
            steps, Frame(self.wire, workspace, scores, seed, sinks, self.kernel_state, dbias or [], *latents)
        )


def _zero_total(bias: Tensor) -> Tensor:
    """A rank writes only its own rows of a dense bias's gradient. numpy's zeros cost nothing until they are written."""
    if bias.is_cpu and bias.numel() >= _LARGE_BIAS and accum_dtype(bias.dtype) == torch.float32:
        return torch.from_numpy(np.zeros(bias.shape, np.float32))
    return torch.zeros_like(bias, dtype=accum_dtype(bias.dtype))
