"""Attention between two network namespaces, on a link that `tc tbf` slows. It takes root and iproute2.

    python -m benchmarks.slow_link

For each case the rate is set so that what Ulysses must send takes half as long as the ideal compute. Each contender
runs on the slow link and on the free one, in turns.
What it loses of its time on the wire is what it fails to hide.
"""

import argparse
import os
import subprocess
import sys
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.attention.cases import CASES
from benchmarks.attention.field import Field, label
from benchmarks.namespaces import LINK, SENT_BYTES, launched, two_namespaces
from benchmarks.sizes import tokens_near
from benchmarks.timing import Ratio, Work, in_turns, on_one_rank, say_row, start_ranks, timed
from planner.spec.hardware import presets, read_hardware


def limit(bytes_a_second: float | None) -> None:
    """Each rank slows its own end of the link."""
    rule = f"replace dev {LINK} root tbf rate {bytes_a_second or 0:.0f}bps burst 256kb latency 500ms"
    subprocess.run(["tc", "qdisc", *(rule if bytes_a_second else f"delete dev {LINK} root").split()], check=True)


def sent(work: Work) -> int:
    """The bytes that the busier end puts on the link."""
    before = int(SENT_BYTES.read_text())
    timed(work)
    size = torch.tensor(int(SENT_BYTES.read_text()) - before)
    dist.all_reduce(size, dist.ReduceOp.MAX)
    return int(size)


def measure(name: str, tokens: int, repeats: int) -> None:
    field = Field.of(CASES[name], tokens, "float32")
    alone = {"alone": on_one_rank(field.alone())}
    # A rank sends half of its half of q, k, v, the output and their gradients.
    rate = sum(tensor.nbytes for tensor in field.whole) / 2 / (median(in_turns(alone, 3)["alone"]) / 4)
    hardware = read_hardware(presets()["cpu"]).model_dump(exclude_none=True)
    hardware["between_nodes"] |= {"gb_per_s": rate / 1e9, "overlap": 0.95}
    topology = {"cp": 2, "ranks_per_node": 1, "hardware": hardware}
    plan = field.case.plan(tokens, "float32", **topology)
    runs = {f"seqplan, {label(plan)}": field.seqplan(plan)}
    if label(plan) != "zigzag ring":
        everything = field.case.plan(tokens, "float32", "zigzag", strategy="ring", **topology)
        runs["seqplan, forced to zigzag ring"] = field.seqplan(everything)
    # Where SDPA needs a dense mask, its time says nothing about the link.
    runs |= {peer: run for peer, run in field.peers().items() if "SDPA" not in peer}
    slow, free = ({name: [] for name in alone | runs} for _ in range(2))
    for _ in range(repeats):
        limit(rate)
        for contender, times in in_turns(alone | runs, 1).items():
            slow[contender] += times
        limit(None)
        for contender, times in in_turns(runs, 1).items():
            free[contender] += times
    for contender, run in runs.items():
        size = sent(run)
        lost = median(a - b for a, b in zip(slow[contender], free[contender], strict=True))
        shares = (Ratio.of(slow["alone"], each[contender], 1 / 2) for each in (slow, free))
        wire = (f"{size / 1e6:.1f} MB", f"{size / rate:.2f} s", f"{lost:.2f} s")
        say_row(name, f"{rate * 8e-6:.0f} Mbit/s", contender, *shares, *wire)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["causal", "packed", "window"])
    parser.add_argument("--tokens", type=int, default=tokens_near(8192))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        with two_namespaces() as names, launched(names, ["-m", "benchmarks.slow_link", *sys.argv[1:]]) as launchers:
            sys.exit(max(abs(launcher.wait()) for launcher in launchers))
    start_ranks()
    say_row(
        "case", "link", "contender", "share of ideal", "on a free link", "sends", "on the wire", "loses", header=True
    )
    for name in options.cases:
        measure(name, options.tokens, options.repeats)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
