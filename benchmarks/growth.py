"""How time and memory grow with ten times the tokens, or ten times the documents.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.growth

Each run binds a new plan, as a new batch does, and goes forward and backward. The work is the visible pairs.
"""

import argparse
from functools import partial

import torch.distributed as dist

import planner
from benchmarks.attention.cases import HEAD_DIM, Case
from benchmarks.memory import fullest_rank, one_layer
from benchmarks.sizes import near
from benchmarks.timing import Ratio, in_turns, say_row, start_ranks

CASE = Case()
UNEVEN = [40, 7, 150, 61, 23, 103]
TINY, WINDOW, SHORT, LONG = map(near, (32, 512, 1536, 4096))
# The window, and the documents before and after.
GROWTH: dict[str, tuple[int | None, list[int], list[int]]] = {
    f"one document, {SHORT:,} tokens to {10 * SHORT:,}": (None, [SHORT], [10 * SHORT]),
    f"window of {WINDOW}, {LONG:,} tokens to {10 * LONG:,}": (WINDOW, [LONG], [10 * LONG]),
    "300 short documents to 3,000": (None, UNEVEN * 50, UNEVEN * 500),
    f"{500 * TINY:,} tokens, from 50 documents to 500": (None, [10 * TINY] * 50, [TINY] * 500),
}


def pairs(documents: list[int], window: int | None) -> int:
    return sum(min(position + 1, window or length) for length in documents for position in range(length))


def bound(documents: list[int], window: int | None) -> planner.Plan:
    layer = {"heads": CASE.heads, "kv_heads": CASE.kv_heads, "head_dim": HEAD_DIM, "window": window}
    topology = {"cp": dist.get_world_size(), "strategy": "direct"}
    spec = {"topology": topology, "sequences": {"text": {"layout": "balanced"}}, "attention": {"decoder": layer}}
    return planner.compile(spec).bind({"text": documents})


def step(documents: list[int], window: int | None) -> None:
    one_layer(bound(documents, window), CASE, "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="a short case gets more rounds, for this long")
    options = parser.parse_args()
    start_ranks()
    say_row("growth of", "tokens", "work", "time", "memory", header=True)
    for name, (window, small, large) in GROWTH.items():
        before, after = (fullest_rank(bound(each, window), CASE, "float32") for each in (small, large))
        steps = {"small": partial(step, small, window), "large": partial(step, large, window)}
        times = in_turns(steps, options.repeats, options.seconds)
        counts = (sum(large) / sum(small), pairs(large, window) / pairs(small, window))
        say_row(name, *(f"{n:.1f}" for n in counts), Ratio.of(times["large"], times["small"]), f"{after / before:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
