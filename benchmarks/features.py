"""Causal attention with a bias, a softcap or dropout, against the best plain torch code in one process.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.features

The plain code is the fastest of several: the fused kernel where it can do the job, and otherwise products on strips of
queries, which skip the hidden keys. Its time is divided by the ranks. Memory is a rank's peak, and how it grows when
the tokens double. It is left out for a dense bias, which is itself of size S x S.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.attention.alone import FORWARD
from benchmarks.attention.cases import CASES
from benchmarks.sizes import tokens_near
from benchmarks.timing import Ratio, in_turns, on_first_rank, on_one_rank, say, say_row, start_ranks

CASE = CASES["causal"]


class RelativeBias(nn.Module):
    """A number for each head and each distance up to 127."""

    def __init__(self, *, learned: bool) -> None:
        super().__init__()
        table = torch.randn(CASE.heads, 128, generator=torch.Generator().manual_seed(0))
        self.table = nn.Parameter(table, requires_grad=learned)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        distance = (queries[:, None] - keys).clamp_(0, 127)
        return self.table.index_select(1, distance.flatten()).unflatten(1, distance.shape)


def dense_bias(tokens: int, *, learned: bool) -> Tensor:
    bias = torch.randn(1, CASE.heads, tokens, tokens, generator=torch.Generator().manual_seed(0))
    return bias.requires_grad_(learned)


FEATURES: dict[str, Callable[[int], dict[str, Any]]] = {
    "fixed bias, dense": lambda tokens: {"bias": dense_bias(tokens, learned=False)},
    "learned bias, dense": lambda tokens: {"bias": dense_bias(tokens, learned=True)},
    "fixed bias, module": lambda tokens: {"bias": RelativeBias(learned=False)},
    "learned bias, module": lambda tokens: {"bias": RelativeBias(learned=True)},
    "softcap": lambda tokens: {"softcap": 30.0},
    "dropout": lambda tokens: {"dropout": 0.1},
}


def in_strips(strip: int, fused: bool, q: Tensor, k: Tensor, v: Tensor, **features: Any) -> Tensor:
    """Tensors are [batch, heads, tokens, dim]. Autograd keeps every strip's weights, so nothing is computed twice."""
    bias, softcap, tokens = features.get("bias"), features.get("softcap"), q.shape[2]
    rows = bias.split(strip, 2) if isinstance(bias, Tensor) else ()
    hidden = torch.full((strip, strip), -torch.inf).triu_(1)
    parts = []
    for index, queries in enumerate(q.split(strip, 2)):
        first, last = index * strip, min((index + 1) * strip, tokens)
        hidden = hidden[: last - first, : last - first]
        keys, values, extra = k[:, :, :last], v[:, :, :last], None
        if bias is not None:
            extra = rows[index][..., :last] if rows else bias(torch.arange(first, last), torch.arange(last))[None]
        if fused:
            extra = extra if strip == tokens else extra + F.pad(hidden, (first, 0))
            parts.append(FORWARD(queries, keys, values, is_causal=strip == tokens, attn_mask=extra)[0])
            continue
        scale = q.shape[3] ** -0.5 / (softcap or 1)
        scores = ((queries * scale).reshape(1, k.shape[1], -1, q.shape[3]) @ keys.mT).view(1, -1, last - first, last)
        scores = scores.tanh() * softcap if softcap else scores if extra is None else scores + extra
        # A constant changes no gradient, so autograd need not see it.
        scores.data[..., first:] += hidden
        weights = F.dropout(scores.softmax(-1), features.get("dropout", 0.0))
        parts.append((weights.view(1, k.shape[1], -1, last) @ values).view_as(queries))
    return torch.cat(parts, 2)


def with_backward(attention: Callable[..., Tensor], tensors: list[Tensor], features: dict[str, Any]) -> Any:
    *operands, dout = (tensor.detach().requires_grad_() for tensor in tensors)
    bias = features.get("bias")
    learned = [t for t in (bias.parameters() if isinstance(bias, nn.Module) else [bias]) if is_learned(t)]

    def run() -> list[Tensor]:
        out = attention(*operands, **features)
        return [out.detach(), *torch.autograd.grad(out, operands + learned, dout)]

    return run


def is_learned(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def contenders(name: str, tokens: int) -> tuple[Any, Any, dict[str, Any]]:
    """The plan, seqplan's run, and the runs in one process."""
    plan = CASE.plan(tokens, "float32", cp=dist.get_world_size(), hardware="cpu")
    whole, features = [t.transpose(1, 2) for t in CASE.tensors(tokens, "float32")], FEATURES[name](tokens)
    ours = with_backward(partial(runtime.attention, plan), [runtime.shard(plan, t, 2) for t in whole], features)
    fused = name.startswith("fixed")
    ways = {f"{'fused ' * fused}strips of {strip}": partial(in_strips, strip, fused) for strip in (64, 128, 256)}
    ways |= {"one fused call": partial(in_strips, tokens, fused)} if fused else {}
    return plan, ours, {label: with_backward(way, whole, features) for label, way in ways.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=tokens_near(4096))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=30, help="a short case gets more rounds, for this long")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    start_ranks()
    ranks = dist.get_world_size()
    say(f"{options.tokens:,} tokens, {CASE.heads} / {CASE.kv_heads} heads, float32, {ranks} ranks\n")
    say_row("feature", "times the plain code's speed", "seconds", "plain code", "memory", "growth", header=True)
    for name in options.features:
        plan, ours, ways = contenders(name, options.tokens)
        survey = in_turns({label: on_first_rank(way) for label, way in ways.items()}, 1)
        best = min(survey, key=survey.__getitem__)
        for got, expected in zip(ours()[:4], ways[best](), strict=False):
            # Dropout draws other numbers in each.
            if name != "dropout":
                torch.testing.assert_close(got, runtime.shard(plan, expected, 2), rtol=1e-3, atol=1e-4)
        times = in_turns({"plain": on_one_rank(ways[best]), "seqplan": ours}, options.repeats, options.seconds)
        memory = ["", ""]
        if "dense" not in name:
            half, whole = peak_bytes(contenders(name, options.tokens // 2)[1]), peak_bytes(ours)
            memory = [mebibytes(whole), f"{whole / half:.2f}"]
        ratio = Ratio.of(times["plain"], times["seqplan"], 1 / ranks)
        say_row(name, ratio, f"{median(times['seqplan']):.2f}", best, *memory)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
