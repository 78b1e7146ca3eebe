"""Compare a kernel with plain torch on the device where it is about to run, for a few small problems.

One rank of two runs its whole program, on noise in place of its peer's messages. So the check covers packing,
resuming a result and returning gradients too, and it needs no other rank.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import planner
from planner.backend import Heads, compiled_of
from runtime.attn.job import AttentionJob, Wanted
from runtime.attn.program import Program
from runtime.attn.rank_schedule import RankSchedule
from runtime.base.torch_internals import without_dispatch_modes
from runtime.comm.loopback import Loopback
from runtime.kernels import KernelChoice
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import DenseBias, ScoreMod

_HEADS, _KV_HEADS, _RANK = 4, 2, 1
# The sequences and the mask of each problem. In the last one the queries travel, and not the keys.
PROBLEMS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "a causal mask": ({"text": {"length": 1100}}, {}),
    "packed rows with a window": (
        {"text": {"documents": [[700, 3, 1, 171], [333, 90]], "padding": "right"}},
        {"window": 300},
    ),
    "cross-attention": ({"text": {"length": 22}, "memory": {"length": 600}}, {"mask": "full", "kv_sequence": "memory"}),
}
# The reference cannot draw a kernel's dropout. This much of it runs the same code, and drops nothing.
_NO_DROPS = 1e-30


def find_fault(kernels: KernelChoice, traits: Traits) -> str | None:
    """How the kernels fail on a layer with these traits, or None if they agree with plain torch."""
    tolerance = 0.03 if traits.dtype.itemsize == 2 else 0.003
    with torch.no_grad(), without_dispatch_modes():
        for problem in PROBLEMS:
            expected = _results(problem, KernelChoice(), replace(traits, dropout=False))
            try:
                results = _results(problem, kernels, traits)
            except Exception as error:  # A compiler or a vendor's library may raise anything.
                reason = str(error).strip().splitlines() or [""]
                return f"it failed on {problem}: {type(error).__name__}: {reason[-1]}"
            for name, want in expected.items():
                difference = float((results[name].float() - want.float()).abs().max() / want.abs().max().clamp(min=1))
                if not difference <= tolerance:
                    return f"its {name} differs from plain torch's by {difference:.2g} on {problem}"
    return None


def _results(problem: str, kernels: KernelChoice, traits: Traits) -> dict[str, Tensor]:
    sequences, mask = PROBLEMS[problem]
    generator, sizes = torch.Generator().manual_seed(0), Heads(_HEADS, _KV_HEADS, traits.head_dim, traits.value_dim)
    spec = {
        "topology": {"cp": 2, "strategy": "direct", "kernel": "auto" if kernels != KernelChoice() else "blockwise"},
        "sequences": {name: sequence | {"layout": "zigzag"} for name, sequence in sequences.items()},
        "attention": {"check": {"sequence": "text", **mask}},
    }
    compiled = compiled_of(planner.compile(spec))
    batch, lengths = compiled.batch_size or 1, [compiled.shape(name).length for name in compiled.sequences_of("check")]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(traits.device, traits.dtype)

    def general_mask() -> Tensor:
        return normal(1, 1, *lengths) > -1

    scores = ScoreMod(
        scale=traits.head_dim**-0.5,
        softcap=traits.softcap or None,
        bias=DenseBias((normal(1, _HEADS, *lengths),)) if traits.bias else None,
        bias_is_learned=traits.bias_is_learned,
        mask=general_mask() if traits.mask or traits.planned_mask else None,
        planned_mask=torch.ones_like(general_mask()) if traits.mask and traits.planned_mask else None,
        dropout=_NO_DROPS * traits.dropout,
    )
    traits = replace(traits, heads=_HEADS, mask=scores.mask is not None, planned_mask=scores.planned_mask is not None)
    schedule = RankSchedule(compiled, "check", sizes, _RANK)
    queries, keys = (schedule.size(side)[0] for side in (schedule.schedule.outer.queries, schedule.schedule.outer.keys))
    q, dout = (normal(batch, queries, _HEADS, width) for width in (sizes.head_dim, sizes.value_dim))
    k, v = (normal(batch, keys, _KV_HEADS, width) for width in (sizes.head_dim, sizes.value_dim))
    sinks = normal(_HEADS).float() if traits.sinks else None
    # Numbers from 0 to 1 are harmless also where two of them are read as one float32 log-sum-exp.
    wire = Loopback(normal(4 * batch * max(lengths) * _HEADS * max(q.shape[3], v.shape[3])).sigmoid(), records=True)
    job = AttentionJob(Program(schedule, kernels, traits, batch), wire, 0, scores)
    out, saved = job.forward(q, k, v, sinks)
    wire.sent.clear()
    gradients = job.backward(saved, sinks, dout, None, Wanted(traits.sinks, [traits.bias_is_learned] * traits.bias))
    results = dict(zip(("output", "dq", "dk", "dv", "dsinks", "dbias"), (out, *gradients), strict=False))
    results["returned gradient"] = wire.sent[-1].view(traits.dtype) if wire.sent else None
    return {name: result for name, result in results.items() if result is not None}
