"""A rank's attention memory at 2, 4 and 8 ranks, beside what `planner explain` predicts.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 8 -m benchmarks.memory

It is the peak of one forward and backward on the fullest rank, with the operands and their gradients.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

import planner
import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.attention.cases import CASES, HEAD_DIM, Case
from benchmarks.sizes import tokens_near
from benchmarks.timing import say, say_row, start_ranks
from planner.cost.prediction import predict
from planner.plan import compiled_of


def one_layer(plan: planner.Plan, case: Case, dtype: str) -> None:
    tokens, one = len(runtime.positions(plan)), torch.ones((), dtype=getattr(torch, dtype), requires_grad=True)
    heads = (case.heads, case.kv_heads, case.kv_heads)
    operands = [one.expand(1, tokens, each, HEAD_DIM).contiguous() for each in heads]
    out = runtime.attention(plan, *operands, order="bshd")
    dout, (last, *firsts) = torch.ones_like(out), map(get_gradient_edge, (out, *operands))
    # As in a model, only autograd holds them by the time of backward.
    del out, operands
    torch.autograd.grad([last], firsts, [dout])


def fullest_rank(plan: planner.Plan, case: Case, dtype: str) -> int:
    peak = torch.tensor(peak_bytes(partial(one_layer, plan, case, dtype)))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=tokens_near(8192))
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options = parser.parse_args()
    start_ranks()
    say(f"{options.tokens:,} tokens, {options.dtype}\n")
    say_row("case", "plan", "ranks", "measured", "KiB a token of the rank", "measured / predicted", header=True)
    for name in ("causal", "packed"):
        for layout, strategy in (("zigzag", "ring"), ("balanced", "direct")):
            for cp in (cp for cp in (2, 4, 8) if dist.get_world_size() % cp == 0):
                plan = CASES[name].plan(options.tokens, options.dtype, layout, cp=cp, strategy=strategy, hardware="cpu")
                peak = fullest_rank(plan, CASES[name], options.dtype)
                predicted = predict(compiled_of(plan), "decoder").memory.max()
                figures = (mebibytes(peak), f"{peak * cp / options.tokens / 1024:.1f}", f"{peak / predicted:.2f}")
                say_row(name, f"{layout} {strategy}", cp, *figures)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
