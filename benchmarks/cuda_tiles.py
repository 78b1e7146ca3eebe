"""One rank's attention on one GPU, beside plain flash attention on the whole sequence.

    python -m benchmarks.cuda_tiles

The rank runs all of its steps, forward and backward: it packs messages, calls kernels, merges and sums.
Only the wire is left out: each message that would arrive is copied from a buffer of noise.
The ideal is the time of one flash call on the whole sequence, divided by the ranks.
"""

import argparse
import statistics
import time

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

import planner
from benchmarks.attention.cases import log_normal_pack
from benchmarks.lone_rank import lone_rank, with_backward
from planner.spec.resolve import Heads

HEADS = Heads(32, 8, 128, 128)
DTYPE = torch.bfloat16
PLACEMENTS = {
    "causal": [("ulysses", "contiguous"), ("ring", "zigzag")],
    "packed": [("ulysses", "contiguous"), ("direct", "balanced"), ("ring", "zigzag")],
    "500 documents": [("ulysses", "contiguous"), ("direct", "balanced"), ("ring", "contiguous")],
    "window 4096": [("ulysses", "contiguous"), ("direct", "balanced"), ("ring", "contiguous")],
}


def workloads(length):
    """For each name, the documents and the window."""
    return {
        "causal": ([length], None),
        "packed": (log_normal_pack(length, 8, 1.0), None),
        "500 documents": (log_normal_pack(length, 500, 0.5), None),
        "window 4096": ([length], 4096),
    }


def plain_flash(documents, window, noise):
    edges = torch.tensor([0, *np.cumsum(documents)], dtype=torch.int32, device="cuda")
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}

    def flash(*tensors):
        packed = len(documents) > 1
        tensors = [t.squeeze(0) for t in tensors] if packed else tensors
        sizes = (*[edges if packed else None] * 2, *[max(documents)] * 2)
        return torch.ops.aten._flash_attention_forward(*tensors, *sizes, 0.0, True, False, **reach)[0]

    return with_backward(flash, noise, sum(documents), (HEADS.heads, HEADS.kv_heads))


def plan_of(documents, window, cp, strategy, layout):
    spec = {
        "topology": {"cp": cp, "strategy": strategy},
        "sequences": {"text": {"documents": documents, "layout": layout}},
        "attention": {"decoder": {"heads": 32, "kv_heads": 8, "head_dim": 128, "window": window}},
    }
    return planner.compile(spec)


def milliseconds(run, calls=3):
    """Several calls in a row, as in a model, so that the host can run ahead of the device."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--cp", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="list the device's kernels for each slowest rank")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    noise = torch.randn(options.tokens * HEADS.heads, HEADS.head_dim, device="cuda", dtype=DTYPE)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.tokens} tokens, {HEADS}, {DTYPE}")
    print("| mask | cp | strategy, layout | flash, whole (ms) | slowest rank (ms) | first call (ms) | share of ideal |")
    print("|---|---|---|---|---|---|---|")
    for name, (documents, window) in workloads(options.tokens).items():
        flash = plain_flash(documents, window, noise)
        for cp, strategy, layout in [(1, "ring", "contiguous"), *((options.cp, *each) for each in PLACEMENTS[name])]:
            plan = plan_of(documents, window, cp, strategy, layout)
            runs = [flash, *(lone_rank(plan, rank, noise) for rank in range(cp))]
            first = [milliseconds(run, calls=1) for run in runs]
            rounds = [[milliseconds(run) for run in runs] for _ in range(options.repeats)]
            whole, *ours = map(statistics.median, zip(*rounds, strict=True))
            slowest = 1 + ours.index(max(ours))
            figures = f"{whole:.1f} | {max(ours):.1f} | {first[slowest]:.1f} | {whole / cp / max(ours):.2f}"
            print(f"| {name} | {cp} | {f'{strategy}, {layout}' if cp > 1 else ''} | {figures} |", flush=True)
            if options.profile:
                print_profile(runs[slowest])


def print_profile(run):
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        milliseconds(run, calls=1)
    for event in sorted(recorded.key_averages(), key=lambda event: -event.device_time_total)[:12]:
        print(f"    {event.device_time_total / 1000:8.2f} ms {event.count:4} x {event.key[:200]}")


if __name__ == "__main__":
    main()
