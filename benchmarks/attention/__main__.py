"""Attention, forward and backward, beside torch's ring and DeepSpeed's Ulysses, as a share of the ideal speed.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.attention

The ideal is the time of the fastest way that we know to do the job in one process, while the other ranks idle,
divided by the ranks. A first round checks that all results agree, and finds that way. Then the contenders take turns.
Each figure is the median of the rounds, and half the distance between their quartiles.
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

import torch.distributed as dist

from benchmarks.attention.cases import CASES, Case
from benchmarks.attention.contenders import has_deepspeed
from benchmarks.attention.field import PEERS, TOLERANCES, Field, label
from benchmarks.sizes import tokens_near
from benchmarks.timing import Ratio, in_turns, on_one_rank, say, say_row, start_ranks


def measure(case: Case, tokens: int, dtype: str, options: argparse.Namespace) -> dict[str, Any]:
    field, ranks = Field.of(case, tokens, dtype, options.seconds / 3), dist.get_world_size()
    plan = case.plan(tokens, dtype, options.layout, cp=ranks, strategy=options.strategy, hardware=options.hardware)
    split, alone = {"seqplan": field.seqplan(plan)} | (field.peers() if options.peers else {}), field.alone()
    runs = {"copies": alone} if options.ceiling else {}
    first = {"alone": on_one_rank(alone)}
    # A dense mask is ten times slower than the rest, and would leave them few rounds.
    dense = {name: split.pop(name) for name in list(split) if "SDPA" in name and case.needs_a_mask}
    times = in_turns(runs | first | split, options.repeats, options.seconds)
    shares = {name: Ratio.of(times["alone"], times[name], 1 / ranks) for name in split}
    for name, run in dense.items():
        shares[name] = Ratio.of(*in_turns(first | {name: run}, min(options.repeats, 3)).values(), 1 / ranks)
    return {
        "plan": label(plan),
        "seconds": median(times["seqplan"]),
        "rounds": len(times["alone"]),
        "alone": field.way,
        "shares": shares,
        "ceiling": Ratio.of(times["alone"], times["copies"]) if options.ceiling else None,
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--tokens", nargs="+", type=int, default=[tokens_near(8192)], help="multiples of twice the ranks"
    )
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=["float32"])
    parser.add_argument("--repeats", type=int, default=5, help="the fewest rounds")
    parser.add_argument("--seconds", type=float, default=60, help="a short case gets more rounds, for this long")
    parser.add_argument("--layout", default="auto")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--hardware", default="cpu", help="the preset or calibration file that auto plans for")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--ceiling", action="store_true", help="show how one process slows when every rank is busy")
    parser.add_argument("--save", type=Path, help="add each row to this file, as a line of JSON")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    start_ranks()
    if options.peers and not has_deepspeed():
        say('DeepSpeed is left out. Install it with: pip install ".[bench]"')
    columns = ("seqplan", *(PEERS if options.peers else ()))
    say(f"Share of the ideal speed on {dist.get_world_size()} ranks of one thread\n")
    extra = ("plan", "seconds", "rounds", "fastest in one process", *(["ceiling"] if options.ceiling else []))
    say_row("case", "tokens", "dtype", *columns, *extra, header=True)
    for dtype in options.dtypes:
        for tokens in options.tokens:
            for name in options.cases:
                row = measure(CASES[name], tokens, dtype, options)
                shares = (row["shares"].get(column, "") for column in columns)
                notes = (row["plan"], f"{row['seconds']:.3f}", row["rounds"], row["alone"], row["ceiling"])
                say_row(name, tokens, dtype, *shares, *notes[: len(extra)])
                if options.save and dist.get_rank() == 0:
                    with options.save.open("a") as file:
                        print(json.dumps({"case": name, "tokens": tokens, "dtype": dtype} | row), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
