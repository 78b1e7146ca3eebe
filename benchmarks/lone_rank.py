"""One rank of a plan, run for real in one process. Only the wire is left out."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

import planner
from planner.plan import compiled_of
from runtime.attn.autograd import Job, attend
from runtime.attn.program import Program
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import ScoreMod


class NoWire:
    """Each message that would arrive is copied from a buffer of noise."""

    def __init__(self, noise: Tensor) -> None:
        self._noise = noise.flatten()

    def post(self, step: str, sends: list, receives: list, device: torch.device) -> Callable[[], None]:
        if receives:
            targets = [tensor.view(-1) for _, tensor in receives]
            torch._foreach_copy_(targets, [self._noise[: len(target)] for target in targets])
        return lambda: None


def with_backward(function: Callable[..., Tensor], like: Tensor, tokens: int, heads: tuple[int, int]) -> Callable:
    """Forward and backward on noise with the dtype, device and last dim of `like`. heads: of queries and of keys."""
    q, dout, k, v = (like.new_empty(1, tokens, heads[i // 2], like.shape[-1]).normal_() for i in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    return lambda: torch.autograd.grad(out := function(*inputs), inputs, dout.view_as(out))


def lone_rank(plan: planner.Plan, rank: int, noise: Tensor) -> Callable:
    """noise: [tokens, head dim], as large as any message."""
    compiled = compiled_of(plan)
    sizes = compiled.heads("decoder")
    program, scores = Program(compiled, "decoder", sizes, rank), ScoreMod(sizes.head_dim**-0.5)
    ranks = SimpleNamespace(rank=rank, cp=NoWire(noise))

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(Job(program, ranks, Traits.of(q, v, scores), scores), q, k, v, None, None)

    tokens = len(compiled.layout("text").positions(rank))
    return with_backward(attention, noise, tokens, (sizes.heads, sizes.kv_heads))
