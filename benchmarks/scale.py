"""A simulation of 64 ranks: each runs its own steps in turn, in this one process, with its transfers stubbed.

    python -m benchmarks.scale

It times the attend steps of each rank, forward and backward. A core's speed drifts by more than the ranks differ, so
each step is set against a fixed call of the kernel just before and after it, and counts as the median of the rounds.
The packs are those of `benchmarks.placement`, with few and small heads so that one core gets through them.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

import planner
from benchmarks.attention.alone import FORWARD
from benchmarks.lone_rank import lone_rank
from benchmarks.placement import SHARE, pack
from benchmarks.timing import say, say_row
from runtime.attn import program

LAYER = {"heads": 1, "head_dim": 16}
FIXED_TOKENS = 512


def seconds(work: Callable, *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def step_times(run: Callable, fixed: Callable) -> list[float]:
    """The time of each attend step, in units of the time of `fixed`."""
    times = []

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        if not name.startswith("run attend"):
            yield
            return
        before, started = seconds(fixed), time.process_time()
        yield
        spent = time.process_time() - started
        times.append(2 * spent / (before + seconds(fixed)))

    with patch.object(program, "traced", timed):
        run()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--shrink", type=int, default=2, help=f"divide the documents by this; 1 is {SHARE} a rank")
    parser.add_argument("--layouts", nargs="+", default=["balanced", "contiguous"])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    documents = [-(-length // options.shrink) for length in pack(options.ranks, options.seed)]
    noise = torch.randn(sum(documents), LAYER["head_dim"])
    say(f"Simulated: {options.ranks} ranks, {sum(documents):,} tokens in {len(documents)} documents, {LAYER}\n")
    fixed = partial(FORWARD, *torch.randn(3, 1, 1, FIXED_TOKENS, LAYER["head_dim"]))
    say_row("layout", "busiest / mean", "idlest / mean", header=True)
    for layout in options.layouts:
        topology, text = {"cp": options.ranks, "strategy": "direct"}, {"documents": documents, "layout": layout}
        plan = planner.compile({"topology": topology, "sequences": {"text": text}, "attention": {"decoder": LAYER}})
        runs = [lone_rank(plan, rank, noise) for rank in range(options.ranks)]
        rounds = [[step_times(run, fixed) for run in runs] for _ in range(options.repeats)]
        times = np.array([np.median(of_rank, axis=0).sum() for of_rank in zip(*rounds, strict=True)])
        say_row(layout, *(f"{each / times.mean():.3f}" for each in (times.max(), times.min())))


if __name__ == "__main__":
    main()
