"""One rank of a plan, run for real in one process. Only the wire is left out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor

import planner
from planner.plan import compiled_of
from runtime.attn import prepare
from runtime.attn.autograd import attend
from runtime.comm.loopback import Loopback

_DEFAULTS = prepare.Options("decoder", None, None, None, None, None, 0.0, "bshd")


@contextmanager
def as_rank(rank: int, noise: Tensor) -> Iterator[None]:
    """Inside, `runtime.attention` acts as this rank of any plan. noise: as large as any transfer."""
    group = Loopback(noise)
    group.index = rank
    ranks = SimpleNamespace(rank=rank, cp=group)
    with (
        patch.object(prepare, "parallel_dims_of", lambda compiled: ranks),
        patch.object(prepare, "check_local_tokens", lambda *arguments: None),
        patch.object(prepare, "_compared_once", lambda *arguments: nullcontext()),
    ):
        yield


def with_backward(function: Callable[..., Tensor], like: Tensor, tokens: int, heads: tuple[int, int]) -> Callable:
    """Forward and backward on noise with the dtype, device and last dim of `like`. heads: of queries and of keys."""
    q, dout, k, v = (like.new_empty(1, tokens, heads[i // 2], like.shape[-1]).normal_() for i in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    return lambda: torch.autograd.grad(out := function(*inputs), inputs, dout.view_as(out))


def lone_rank(plan: planner.Plan, rank: int, noise: Tensor, **options: object) -> Callable:
    """Forward and backward of `decoder`. noise: as large as any transfer. options: those of `runtime.attention`."""
    compiled, jobs = compiled_of(plan), []
    sizes, checked = compiled.heads("decoder"), _DEFAULTS._replace(**options)
    queries, keys = (len(compiled.layout(name).positions(rank)) for name in compiled.sequences_of("decoder"))
    shapes = [(queries, sizes.heads, sizes.head_dim), (keys, sizes.kv_heads, sizes.head_dim)]
    shapes += [(keys, sizes.kv_heads, sizes.value_dim), (queries, sizes.heads, sizes.value_dim)]
    *inputs, dout = (noise.new_empty(1, *shape).normal_().requires_grad_() for shape in shapes)

    def run() -> None:
        if not jobs:
            with as_rank(rank, noise):
                jobs.append(prepare.prepare(compiled, *inputs, checked)[0])
        torch.autograd.grad(attend(replace(jobs[0], kernel_state={}), *inputs, checked.sinks)[0], inputs, dout)

    return run
