"""One rank's whole attention program on made-up operands, with noise in place of its peer's messages."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import planner
from planner.backend import Heads, compiled_of
from runtime.attn.job import AttentionJob, Saved, Wanted
from runtime.attn.program import Program
from runtime.attn.rank_schedule import RankSchedule
from runtime.comm.loopback import Loopback
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice
from runtime.kernels.score_mod import DenseBias, ScoreMod

LAYER = "trial"
# The reference cannot draw a kernel's dropout. This much of it runs the same code, and drops nothing.
_NO_DROPS = 1e-30


class LoneRank:
    """The last rank of `cp`, for a layer with these traits. It leaves torch's random state alone."""

    def __init__(
        self, traits: Traits, sequences: dict[str, Any], mask: dict[str, Any], *, cp: int, heads: tuple[int, int]
    ) -> None:
        self._generator = torch.Generator(traits.device if traits.device.type == "cuda" else "cpu").manual_seed(0)
        self._traits, self.sizes = traits, Heads(*heads, traits.head_dim, traits.value_dim)
        self._spec = {
            "topology": {"cp": cp, "strategy": "direct"},
            "sequences": {name: sequence | {"layout": "zigzag"} for name, sequence in sequences.items()},
            "attention": {LAYER: {"sequence": "text", **mask}},
        }
        self._rank, schedule = cp - 1, self._schedule("auto", cp - 1)
        compiled, outer = schedule.compiled, schedule.schedule.outer
        self._batch = batch = compiled.batch_size or 1
        lengths = [compiled.shape(name).length for name in compiled.sequences_of(LAYER)]
        queries, keys = schedule.size(outer.queries)[0], schedule.size(outer.keys)[0]
        widths = (traits.head_dim, traits.value_dim)
        self._q, self._dout = (self._normal(batch, queries, heads[0], width) for width in widths)
        self._k, self._v = (self._normal(batch, keys, heads[1], width) for width in widths)
        self._sinks = self._normal(heads[0]).float() if traits.sinks else None
        # Numbers from 0 to 1 are harmless also where two of them are read as one float32 log-sum-exp.
        self._noise = self._normal(4 * batch * max(lengths) * heads[0] * max(widths) if cp > 1 else 8).sigmoid()
        general_mask = self._normal(1, 1, *lengths) > -1 if traits.mask or traits.planned_mask else None
        self._scores = ScoreMod(
            scale=traits.head_dim**-0.5,
            softcap=traits.softcap or None,
            bias=DenseBias((self._normal(1, heads[0], *lengths),)) if traits.bias else None,
            bias_is_learned=traits.bias_is_learned,
            mask=general_mask,
            planned_mask=general_mask if traits.mask and traits.planned_mask else None,
            dropout=_NO_DROPS * traits.dropout,
        )

    def job(self, kernels: KernelChoice | None) -> AttentionJob:
        """kernels: None for the reference, which is plain torch."""
        scores = self._scores if kernels else replace(self._scores, dropout=0.0)
        masks: dict[str, Any] = {"mask": scores.mask is not None, "planned_mask": scores.planned_mask is not None}
        traits = replace(self._traits, heads=self.sizes.heads, dropout=scores.dropout > 0, **masks)
        schedule = self._schedule("auto" if kernels else "blockwise", self._rank)
        program = Program(schedule, kernels or KernelChoice(), traits, self._batch)
        return AttentionJob(program, Loopback(self._noise, records=True), 0, scores)

    def forward(self, job: AttentionJob) -> tuple[Tensor, Saved]:
        return job.forward(self._q, self._k, self._v, self._sinks)

    def backward(self, job: AttentionJob, saved: Saved) -> list[Tensor | None]:
        wanted = Wanted(self._traits.sinks, [self._traits.bias_is_learned] * self._traits.bias)
        return list(job.backward(saved, self._sinks, self._dout, None, wanted))

    def _schedule(self, kernel: str, rank: int) -> RankSchedule:
        spec = self._spec | {"topology": self._spec["topology"] | {"kernel": kernel}}
        return RankSchedule(compiled_of(planner.compile(spec)), LAYER, self.sizes, rank)

    def _normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)
        return values.to(self._traits.device, self._traits.dtype)
