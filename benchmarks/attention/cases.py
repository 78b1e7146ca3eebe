"""The attention problems. All tensors are [batch, tokens, heads, dim], as a model's projections leave them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import planner
from benchmarks.sizes import near

HEAD_DIM = 64
BLOCK = 128


@dataclass(frozen=True)
class Case:
    heads: int = 8
    kv_heads: int = 2
    mask: Literal["causal", "full", "general"] = "causal"
    pack: Literal["heavy-tailed", "short"] | None = None
    window: int | None = None
    sinks: bool = False

    @property
    def needs_a_mask(self) -> bool:
        """Whether it is more than the kernel's own causal or full mode."""
        return bool(self.pack or self.window or self.mask == "general")

    def documents(self, tokens: int) -> list[int]:
        """Lengths are log-normal: 8 with sigma 1.5, or 500 with sigma 0.5."""
        if self.pack is None:
            return [tokens]
        return log_normal_pack(tokens, *((8, 1.5) if self.pack == "heavy-tailed" else (500, 0.5)))

    def blocks(self, tokens: int) -> Tensor:
        """The general mask: each block of queries sees itself, its neighbours, the first block and two at random."""
        count = -(-tokens // BLOCK)
        index = torch.arange(count)
        seen = ((index[:, None] - index).abs() <= 1) | (index == 0)
        return seen.scatter_(1, torch.randint(count, (count, 2), generator=torch.Generator().manual_seed(0)), True)

    def visible(self, tokens: int) -> Tensor:
        """The mask as [tokens, tokens]."""
        if self.mask == "general":
            return self.blocks(tokens).repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:tokens, :tokens]
        document = torch.repeat_interleave(torch.tensor(self.documents(tokens)))
        same = document[:, None] == document
        return same if self.mask == "full" else same.tril_().triu_(1 - (self.window or tokens))

    def plan(self, tokens: int, dtype: str, layout: str = "auto", **topology: Any) -> planner.Plan:
        layer = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": HEAD_DIM, "window": self.window}
        spec = {"dtype": dtype, "topology": topology, "attention": {"decoder": layer | {"mask": self.mask}}}
        masks = {"decoder": self.visible(tokens)} if self.mask == "general" else None
        plan = planner.compile(spec | {"sequences": {"text": {"layout": layout}}})
        return plan.bind({"text": self.documents(tokens)}, masks=masks)

    def tensors(self, tokens: int, dtype: str) -> list[Tensor]:
        """q, k, v and the gradient of the output, the same on every rank."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(1, tokens, heads, HEAD_DIM) for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)]
        return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape in shapes]

    def sink_logits(self) -> Tensor | None:
        return torch.linspace(-2, 3, self.heads).requires_grad_() if self.sinks else None


def log_normal_pack(tokens: int, count: int, sigma: float) -> list[int]:
    weights = np.random.default_rng(0).lognormal(0, sigma, count)
    ends = np.round(weights.cumsum() / weights.sum() * (tokens - count)).astype(int)
    return (np.diff(ends, prepend=0) + 1).tolist()


CASES = {
    "causal": Case(),
    "causal 9/3": Case(9, 3),
    "full": Case(mask="full"),
    "packed": Case(pack="heavy-tailed"),
    "500 documents": Case(pack="short"),
    "window": Case(window=near(512)),
    "wide window": Case(window=near(1024)),
    "window, sinks": Case(window=near(512), sinks=True),
    "block-sparse": Case(mask="general"),
}
