"""One rank of a CP group on one GPU, beside the fastest way to do the whole job on that GPU.

    python -m benchmarks.one_gpu

The rank runs all of its steps, forward and backward. Only the wire is left out: each message that would arrive is
copied from a buffer of noise. Each rank is timed in turn, and the slowest counts. The ideal is the fastest one-GPU
contender, divided by the ranks. `--device cpu` tries the script at a small size, and its figures mean nothing.
"""

import argparse
from statistics import median

import torch

from benchmarks.one_gpu import layer, step
from benchmarks.one_gpu.clock import in_turns, print_profile
from benchmarks.sizes import near
from benchmarks.timing import Ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=near(65536))
    parser.add_argument("--cp", type=int, default=8)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--cases", nargs="+", choices=[*layer.CASES, step.NAME], default=[*layer.CASES, step.NAME])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the kernels of each case's slowest rank")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, {options.tokens:,} tokens, cp {options.cp}\n")
    print("| Case | One GPU (ms) | Slowest rank (ms) | Share of ideal | Target |\n|---|---|---|---|---|")
    for name in options.cases:
        module, target = (step, step.TARGET) if name == step.NAME else (layer, layer.CASES[name].target)
        with module.contenders(name, options) as (whole, ranks):
            times = in_turns(whole | ranks, options.repeats, options.device)
            best = min(whole, key=lambda contender: median(times[contender]))
            slowest = max(ranks, key=lambda rank: median(times[rank]))
            wholes = ", ".join(f"{contender} {median(times[contender]):.1f}" for contender in whole)
            share = Ratio.of(times[best], times[slowest], 1 / options.cp)
            print(f"| {name} | {wholes} | {median(times[slowest]):.2f} | {share} | {target} |", flush=True)
            if options.profile:
                print_profile(ranks[slowest], options.device)


if __name__ == "__main__":
    main()
