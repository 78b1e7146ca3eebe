"""How evenly three ways of packing load 64 ranks. The times are the cost model's predictions for H100s.

    python -m benchmarks.packing

The documents are log-normal (mu 8, sigma 1.5), cut off at a replica's 65,536 tokens. The layers are Llama 3 8B's.
"""

import argparse
import time

import numpy as np

import planner
from planner.cost.counts import LayerStats
from planner.cost.packing import Packer, document_costs
from planner.cost.prediction import predict
from planner.plan import compiled_of

TOKENS, DP, CP = 65536, 8, 8
# A token's share of a layer's projections and MLP, forward and backward, at 600 TFLOP/s.
LINEAR_SECONDS = 6 * 218e6 / 600e12


def plan_of(cp):
    layer = {"heads": 32, "kv_heads": 8, "head_dim": 128}
    spec = {"sequences": {"text": {"layout": "balanced"}}, "attention": {"decoder": layer}}
    return planner.compile(spec | {"topology": {"cp": cp, "strategy": "direct", "hardware": "h100"}})


def priced(plan, documents):
    """The predicted seconds of a layer, and the attention work of each rank."""
    bound = compiled_of(plan.bind({"text": documents}))
    linear = LINEAR_SECONDS * bound.layout("text").sizes().max()
    return predict(bound, "decoder").seconds + linear, LayerStats.of(bound, "decoder").pairs


def in_order(lengths):
    rows = [[]]
    for length in lengths:
        if sum(rows[-1]) + length > TOKENS:
            rows.append([])
        rows[-1].append(length)
    return [rows[first : first + DP] for first in range(0, len(rows) - DP + 1, DP)]


def tree_milliseconds():
    """To bind 64 prompts with 8 answers each, of about a million tokens in all, and schedule it at cp 8."""
    plan, random, times = plan_of(CP), np.random.default_rng(0), []
    parents = [-1 if index % 9 == 0 else index - index % 9 for index in range(64 * 9)]
    for _ in range(9):
        documents = [int(random.uniform(0.5, 1.5) * (8192 if parent < 0 else 1024)) for parent in parents]
        started = time.perf_counter()
        compiled_of(plan.bind({"text": {"documents": documents, "parents": parents}})).schedule("decoder")
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=4000)
    count = parser.parse_args().documents
    lengths = np.random.default_rng(0).lognormal(8, 1.5, count).clip(1, TOKENS).astype(np.int64)
    replica, flat = plan_of(CP), plan_of(DP * CP)
    packer = Packer(lengths, document_costs(compiled_of(replica).spec, lengths), tokens=TOKENS, replicas=DP)
    even = [[lengths[row].tolist() for row in step] for step in packer.epoch((0, 0))]
    plain = in_order(lengths.tolist())
    joined = [[[length for row in step for length in row]] for step in plain]
    print("| Packing | Filled | Slowest replica / mean | Worst step | Attention, max / mean | ms for 524,288 tokens |")
    print("|---|---|---|---|---|---|")
    ways = {"packed_batches": (replica, even), "In order": (replica, plain), "In order, flat at cp 64": (flat, joined)}
    for name, (plan, steps) in ways.items():
        prices = [[priced(plan, row) for row in step] for step in steps]
        seconds = np.array([[seconds for seconds, _ in step] for step in prices])
        work = np.array([[pairs for _, ranks in step for pairs in ranks] for step in prices], dtype=float)
        filled = np.mean([sum(map(sum, step)) for step in steps]) / (DP * TOKENS)
        waits = seconds.max(1) / seconds.mean(1)
        cells = f"{filled:.3f} | {waits.mean():.3f} | {waits.max():.2f} | {(work.max(1) / work.mean(1)).mean():.2f}"
        print(f"| {name} | {cells} | {1000 * seconds.max(1).mean() / filled:.1f} |")
    print(f"\nA tree of a million tokens is bound and scheduled in {tree_milliseconds():.0f} ms.")


if __name__ == "__main__":
    main()
