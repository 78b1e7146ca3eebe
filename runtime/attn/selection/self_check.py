"""Compare a kernel with plain torch on the device where it is about to run, for a few small problems.

One rank of two runs its whole program, on noise in place of its peer's messages. So the check covers packing,
resuming a result and returning gradients too, and it needs no other rank.
"""

from functools import cached_property
from typing import Any, cast

from torch import Tensor

from runtime.attn.selection.lone_rank import LoneRank
from runtime.comm.loopback import Loopback
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice

# The sequences and the mask of each problem. In the last one the queries travel, and not the keys.
PROBLEMS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "a causal mask": ({"text": {"length": 1100}}, {}),
    "packed rows with a window": (
        {"text": {"documents": [[700, 3, 1, 171], [333, 90]], "padding": "right"}},
        {"window": 300},
    ),
    "cross-attention": ({"text": {"length": 22}, "memory": {"length": 600}}, {"mask": "full", "kv_sequence": "memory"}),
}


class SelfCheck:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits

    def find_fault(self, kernels: KernelChoice) -> str | None:
        """How the kernels' results are wrong, or None if they agree with plain torch's."""
        tolerance = 0.03 if self._traits.dtype.itemsize == 2 else 0.003
        for problem, rank, expected in self.references:
            results = self._results(rank, kernels)
            for name, want in expected.items():
                difference = float((results[name].float() - want.float()).abs().max() / want.abs().max().clamp(min=1))
                if not difference <= tolerance:
                    return f"its {name} differs from plain torch's by {difference:.2g} on {problem}"
        return None

    @cached_property
    def references(self) -> list[tuple[str, LoneRank, dict[str, Tensor]]]:
        ranks = {name: LoneRank(self._traits, *problem, cp=2, heads=(4, 2)) for name, problem in PROBLEMS.items()}
        return [(name, rank, self._results(rank, None)) for name, rank in ranks.items()]

    def _results(self, rank: LoneRank, kernels: KernelChoice | None) -> dict[str, Tensor]:
        job = rank.job(kernels)
        out, saved = rank.forward(job)
        sent = cast(Loopback, job.wire).sent
        sent.clear()
        names = ("output", "dq", "dk", "dv", "dsinks", "dbias")
        results = dict(zip(names, (out, *rank.backward(job, saved)), strict=False))
        results["returned gradient"] = sent[-1].view(self._traits.dtype) if sent else None
        return {name: result for name, result in results.items() if result is not None}
