"""A Qwen3.5 whose recurrences pass states, beside the same model with them gathered, and one process.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.hybrid

Forward and backward in float32, on transformers' own torch scan. Memory is the peak of what a step allocates.
"""

import argparse
import copy
from functools import partial

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.sizes import near
from benchmarks.timing import Ratio, in_turns, on_one_rank, say_row, start_ranks

SIZES = {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SIZES |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MODELS = {
    "one recurrent layer": ["linear_attention"],
    "3 recurrent, 1 attention": [*["linear_attention"] * 3, "full_attention"],
}


def step(model, ids):
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=near(2048))
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    start_ranks()
    ranks, ids = dist.get_world_size(), torch.arange(options.tokens)[None] * 7 % SIZES["vocab_size"]
    say_row("Layers", "Recurrences", "Share of ideal", "A rank's memory", "Of one process's", header=True)
    for label, types in MODELS.items():
        torch.manual_seed(0)
        sizes = SIZES | {"hidden_size": options.width, "intermediate_size": 3 * options.width}
        config = transformers.AutoConfig.for_model(
            "qwen3_5_text", layer_types=types, num_hidden_layers=len(types), **sizes
        )
        stock, steps = transformers.AutoModelForCausalLM.from_config(config).train(), {}
        for name, gather in (("split", None), ("gathered", "model.layers.*.linear_attn")):
            plan = planner.compile(
                {"topology": {"cp": ranks, "kernel": "cpu"}, "sequences": {"text": {"gather": gather}}}
            )
            steps[name] = partial(step, runtime.apply(plan, copy.deepcopy(stock)), ids)
        alone = partial(step, stock, ids)
        torch.testing.assert_close([each() for each in steps.values()], [alone()] * 2, rtol=1e-4, atol=0)
        whole, memory = peak_bytes(alone), {name: torch.tensor(peak_bytes(each)) for name, each in steps.items()}
        times = in_turns(steps | {"one process": on_one_rank(alone)}, options.repeats)
        for name, peak in memory.items():
            dist.all_reduce(peak, dist.ReduceOp.MAX)
            share = Ratio.of(times["one process"], times[name], 1 / ranks)
            say_row(label, name, share, mebibytes(int(peak)), f"{int(peak) / whole:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
