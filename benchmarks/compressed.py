"""The work and the memory of a training step of DeepSeek-V4, with its window, rates and top-k as released.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.compressed

Work is the FLOPs of all matrix products, forward and backward. Memory is the peak of what a step allocates.
"""

import argparse
import copy
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch.utils.flop_counter import FlopCounterMode

import planner
import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.hybrid import step
from benchmarks.sizes import near
from benchmarks.timing import say_row, start_ranks

SIZES = {"vocab_size": 512, "hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "q_lora_rank": 64}
SIZES |= {"o_groups": 2, "o_lora_rank": 64, "index_n_heads": 16, "index_head_dim": 32, "num_hash_layers": 0}
SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SIZES |= {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "experts_implementation": "eager"}


def flops_of(model, ids):
    with FlopCounterMode(display=False) as counter:
        loss = step(model, ids)
    return counter.get_total_flops(), loss


def over_ranks(number, op):
    dist.all_reduce(total := torch.tensor(number), op)
    return int(total)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=near(4096), help="and then twice as many")
    options = parser.parse_args()
    start_ranks()
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("deepseek_v4", **SIZES))
    split, unsplit = (
        runtime.apply(planner.compile({"topology": {"cp": cp}}), copy.deepcopy(stock.train()))
        for cp in (dist.get_world_size(), 1)
    )
    columns = "All ranks' work over the stock model's", "Over that at cp 1", "A rank's memory", "The stock model's"
    say_row("Tokens", *columns, header=True)
    peaks = []
    for tokens in (options.tokens, 2 * options.tokens):
        ids = torch.randint(SIZES["vocab_size"], (1, tokens))
        (work, loss), (of_stock, expected), (of_one, _) = (flops_of(model, ids) for model in (split, stock, unsplit))
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
        work = over_ranks(work, dist.ReduceOp.SUM)
        peaks.append([over_ranks(peak_bytes(partial(step, model, ids)), dist.ReduceOp.MAX) for model in (split, stock)])
        say_row(tokens, f"{work / of_stock:.2f}", f"{work / of_one:.2f}", *map(mebibytes, peaks[-1]))
    say_row("Growth", "", "", *(f"{after / before:.2f}" for before, after in zip(*peaks, strict=True)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
