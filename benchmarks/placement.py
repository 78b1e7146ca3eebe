"""How well layouts place packed causal documents, and what the planning costs.

    python -m benchmarks.placement [placement] [rebind] [explain]

A pack has about 8,192 tokens a rank. Its document lengths are log-normal (mu 8, sigma 1.5), at most a quarter of it.
"""

import argparse
import heapq
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

import planner
from benchmarks.sizes import near
from planner.compiled import Compiled
from planner.cost.counts import LayerStats, imbalance
from planner.ir.bands import Bands
from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import RangeTable, total_by
from planner.ir.steps import Attend, Transfer
from planner.layouts.named import named_layout
from planner.plan import compiled_of
from planner.schedule.actions import actions

CHUNK = near(512)
SHARE = 16 * CHUNK
SEEDS = range(10)
LAYER = {"heads": 32, "kv_heads": 8, "head_dim": 128}
KEY_BYTES = 2 * LAYER["kv_heads"] * LAYER["head_dim"] * 2


def pack(ranks: int, seed: int) -> list[int]:
    generator, left = np.random.default_rng(seed), ranks * SHARE
    documents = []
    while left:
        documents.append(min(max(int(generator.lognormal(8, 1.5)), 1), ranks * SHARE // 4, left))
        left -= documents[-1]
    return documents


def spec(ranks: int, documents: list[int] | None, layout: str = "balanced", strategy: str = "direct") -> dict[str, Any]:
    return {
        "topology": {"cp": ranks, "strategy": strategy},
        "sequences": {"text": {"documents": documents, "layout": layout}},
        "attention": {"decoder": LAYER},
    }


def greedy_chunks(mask: Bands, ranks: int) -> RangeTable:
    """Chunks from the heaviest down, each to the rank with the least work among those that have room."""
    starts = np.arange(0, ranks * SHARE, CHUNK)
    cut = mask.restrict_to_queries(RangeTable.of(len(starts), np.arange(len(starts)), starts, starts + CHUNK))
    work, owner = total_by(cut.rank, cut.pairs(), len(starts)), np.zeros_like(starts)
    lightest = [(0, rank, 0) for rank in range(ranks)]
    for chunk in np.argsort(-work, kind="stable"):
        load, rank, tokens = heapq.heappop(lightest)
        owner[chunk] = rank
        if tokens + CHUNK < SHARE:
            heapq.heappush(lightest, (load + int(work[chunk]), rank, tokens + CHUNK))
    return RangeTable.of(ranks, owner, starts, starts + CHUNK)


def placements(ranks: int, documents: list[int]) -> dict[str, tuple[float, float, float, float]]:
    """For each layout: work and tokens as max / mean, bytes as a share of a full ring's, and ranges a rank."""
    compiled = compiled_of(planner.compile(spec(ranks, documents)))
    stats, full_ring = LayerStats.of(compiled, "decoder"), (ranks - 1) * ranks * SHARE * KEY_BYTES
    mask = stats.schedule.mask

    def row(layout: RangeTable, pairs: list[int], sent: int) -> tuple[float, float, float, float]:
        return imbalance(pairs), imbalance(layout.sizes().tolist()), sent / full_ring, len(layout.row) / ranks

    def counted(layout: RangeTable) -> tuple[float, float, float, float]:
        """As under `direct`, each rank is sent only the keys that it sees."""
        work = mask.restrict_to_queries(layout)
        fetched = int((work.keys(ranks) - layout).sizes().sum())
        return row(layout, total_by(work.rank, work.pairs(), ranks).tolist(), fetched * KEY_BYTES)

    return {
        "balanced": row(compiled.layout("text"), stats.pairs, sum(stats.sent_bytes(stats.schedule.forward))),
        "zigzag, whole sequence": counted(named_layout("zigzag", Shape((Row((ranks * SHARE,)),)), ranks, 1)),
        "zigzag, each document": counted(named_layout("zigzag", compiled.shape("text"), ranks, 1)),
        "greedy chunks": counted(greedy_chunks(mask, ranks)),
    }


def placement() -> None:
    print("| ranks | layout | work, worst | tokens, worst | bytes, mean | ranges a rank |\n|---|---|---|---|---|---|")
    for ranks in (8, 64, 256):
        draws = [placements(ranks, pack(ranks, seed)) for seed in SEEDS]
        for name in draws[0]:
            work, tokens, sent, ranges = zip(*(draw[name] for draw in draws), strict=True)
            print(f"| {ranks} | {name} | {max(work):.3f} | {max(tokens):.3f} | {mean(sent):.3f} | {mean(ranges):.1f} |")


def rebind_seconds(ranks: int, documents: list[int], rank: int) -> float:
    """From a new pack to all of one rank's tiles and messages, forward and backward."""
    plan = planner.compile(spec(ranks, None))
    start = time.perf_counter()
    prepare_rank(compiled_of(plan.bind({"text": documents})), rank)
    return time.perf_counter() - start


def prepare_rank(compiled: Compiled, rank: int) -> None:
    from runtime.attn.rank_schedule import RankSchedule  # Only this part needs torch.

    (name,) = compiled.spec.attention
    rows = RankSchedule(compiled, name, compiled.heads(name), rank)
    compiled.layout("text").positions(rank)
    for each in (rows.schedule.forward, rows.schedule.backward):
        for _, step, _ in actions(each):
            if isinstance(step, Transfer):
                rows.transfer(step)
            elif isinstance(step, Attend) and not step.backward:
                rows.tiles(step)


def rebind() -> None:
    print("| ranks | re-binding, median | slowest pack and rank |\n|---|---|---|")
    for ranks in (8, 64):
        cases = [(pack(ranks, seed), rank) for seed in SEEDS for rank in (0, ranks // 2, ranks - 1)]
        times = [median(rebind_seconds(ranks, *case) for _ in range(5)) * 1e3 for case in cases]
        print(f"| {ranks} | {median(times):.1f} ms | {max(times):.1f} ms |")


def explain_cost(source: dict[str, Any], folder: str) -> tuple[float, float]:
    """The seconds and the peak GB of a whole `planner explain` process, which verifies the plan too."""
    path = Path(folder, "spec.json")
    path.write_text(json.dumps(source))
    # An installed package has its bytecode, whereas a checkout may be told not to keep any.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    command, start = [sys.executable, "-m", "planner", "explain", str(path)], time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def explain() -> None:
    print("| ranks | plan | explain, median | slowest | most memory |\n|---|---|---|---|---|")
    cases = [
        (8, "packs, balanced, direct", [spec(8, pack(8, seed)) for seed in SEEDS]),
        (8, "packs, auto", [spec(8, pack(8, seed), "auto", "auto") for seed in SEEDS]),
        (1024, "packs, auto", [spec(1024, pack(1024, seed), "auto", "auto") for seed in SEEDS]),
        (1024, "packs, balanced, direct", [spec(1024, pack(1024, seed)) for seed in SEEDS]),
        (1024, "one document, zigzag, ring", [spec(1024, [1024 * SHARE], "zigzag", "ring")]),
        (1024, "one document, balanced, direct", [spec(1024, [1024 * SHARE])]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        explain_cost(spec(8, pack(8, 0)), folder)
        for ranks, name, specs in cases:
            times, sizes = zip(*(explain_cost(each, folder) for each in specs), strict=True)
            print(f"| {ranks} | {name} | {median(times):.2f} s | {max(times):.2f} s | {max(sizes):.2f} GB |")


def main() -> None:
    # A child's peak memory starts at its parent's, so `explain` runs before torch is imported.
    parts = {"explain": explain, "placement": placement, "rebind": rebind}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    for name, part in parts.items():
        if name in chosen:
            part()
            print()


if __name__ == "__main__":
    main()
