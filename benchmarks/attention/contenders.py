"""seqplan and its peers, each as a forward and backward on its own shards."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_cp

import planner
import runtime
from benchmarks.attention.alone import BACKWARD, FORWARD, Attention
from benchmarks.attention.cases import Case
from benchmarks.deepspeed_setup import start_deepspeed


class Contender(NamedTuple):
    """run: gives the output and the gradients of q, k and v, for the tokens at `positions`."""

    positions: Tensor
    run: Callable[[], list[Tensor]]

    @classmethod
    def of(cls, attention: Attention, positions: Tensor, whole: list[Tensor], sinks: Tensor | None) -> "Contender":
        *operands, dout = (tensor[:, positions] for tensor in whole)
        leaves = [tensor.requires_grad_() for tensor in operands] + ([] if sinks is None else [sinks])

        def run() -> list[Tensor]:
            out = attention(*operands, sinks)
            return [out.detach(), *torch.autograd.grad(out, leaves, dout)[:3]]

        return cls(positions, run)


def seqplan(plan: planner.Plan, case: Case, whole: list[Tensor]) -> Contender:
    def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return runtime.attention(plan, q, k, v, sinks=sinks, order="bshd")

    return Contender.of(attention, runtime.positions(plan), whole, case.sink_logits())


def torch_ring(case: Case, whole: list[Tensor], rotation: str) -> Contender | None:
    """The public `context_parallel` refuses CPU ranks, so this calls the two functions behind it."""
    if case.needs_a_mask:
        return None
    rank, ranks, causal = dist.get_rank(), dist.get_world_size(), case.mask == "causal"
    pieces = torch.arange(whole[0].shape[1]).chunk(2 * ranks)
    positions = torch.cat([pieces[rank], pieces[-1 - rank]])
    q, k, v, dout = (tensor[:, positions].transpose(1, 2).contiguous() for tensor in whole)

    def run() -> list[Tensor]:
        torch_cp.set_rotate_method(rotation)
        torch_cp._cp_options.enable_load_balance = causal
        out, lse = torch_cp._templated_ring_attention(dist.group.WORLD, 2, FORWARD, q, k, v, is_causal=causal)
        gradients = torch_cp._templated_ring_attention_backward(
            dist.group.WORLD, 2, BACKWARD, dout, "grad_out", q, k, v, out, lse.float(), causal, dropout_p=0.0
        )
        return [tensor.transpose(1, 2) for tensor in (out, *gradients)]

    return Contender(positions, run)


def deepspeed_ulysses(case: Case, whole: list[Tensor], inner: Attention, *, repeated: bool = False) -> Contender:
    """repeated: each query head gets its own copy of its KV head, which lets DeepSpeed split the heads more evenly."""
    rank, ranks, sinks = dist.get_rank(), dist.get_world_size(), case.sink_logits()
    own_sinks = None if sinks is None else sinks.detach().chunk(ranks)[rank].requires_grad_()
    layer = _distributed_attention()(lambda q, k, v: inner(q, k, v, own_sinks), dist.group.WORLD, 2, 1)

    def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if repeated:
            k, v = (tensor.repeat_interleave(case.heads // case.kv_heads, 2) for tensor in (k, v))
        return layer(q, k, v, 0)

    return Contender.of(attention, torch.arange(whole[0].shape[1]).chunk(ranks)[rank], whole, own_sinks)


def has_deepspeed() -> bool:
    return find_spec("deepspeed") is not None


@cache
def _distributed_attention() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    with redirect_stdout(sys.stderr):
        start_deepspeed()
        from deepspeed.sequence.layer import DistributedAttention
    return DistributedAttention
