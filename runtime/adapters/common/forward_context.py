"""One forward of a wrapped model. It travels with the autograd graph, so recomputation finds it again."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled
from runtime.attn.api import attention
from runtime.base.torch_internals import in_backward, traced
from runtime.comm.sharding import gather, local_positions


@dataclass(eq=False)
class Batch:
    """kinds: the layer type of each attention module. attended: the modules that have run.

    Models fail on an empty input, so a rank without tokens gets one filler token, which nothing else sees.
    """

    compiled: Compiled
    kinds: dict[nn.Module, str]
    # FSDP2's mixed precision copies each plain set among a layer's arguments.
    attended: WeakSet[nn.Module] = field(default_factory=WeakSet)
    _kept: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)

    def shard(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        held = local_positions(self.compiled, sequence, x.device)
        with traced(f"split {sequence}"):
            return x.index_select(dim, held) if len(held) else x.narrow(dim, 0, 1)

    def without_filler(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        return x if len(local_positions(self.compiled, sequence, x.device)) else x.narrow(dim, 0, 0)

    def gather(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        return gather(Plan(self.compiled), self.without_filler(x, dim, sequence), dim, sequence=sequence)

    def attention(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`runtime.attention` for a module, on [batch, heads, tokens, dim] tensors that may hold the filler."""
        name = self.kinds[module]
        queries, keys = self.compiled.sequences_of(name)
        operands = (self.without_filler(q, 2, queries), *(self.without_filler(t, 2, keys) for t in (k, v)))
        out: Tensor = attention(Plan(self.compiled), *operands, name=name, keep=self.keep(module), **options)
        self.attended.add(module)
        if out.shape[2] == q.shape[2]:
            return out
        return torch.cat([out, out.new_zeros(*q.shape[:3], out.shape[3])], dim=2)

    def keep(self, module: nn.Module) -> dict[str, Any] | None:
        """The `keep` of a module's attention call. Ask before the module is counted as attended."""
        if not (self.compiled.spec.topology.keep_attention and module.training):
            return None
        if not in_backward():
            # A module that runs twice in one forward is recomputed, since its calls cannot be told apart.
            if module in self.attended:
                self._kept.pop(module, None)
            else:
                self._kept[module] = {}
            return self._kept.get(module)
        # Dropped at its first use, so that each layer's result is freed as backward passes it.
        return self._kept.pop(module, None)
