"""A forward and backward of a small Llama under `inputs: local`, against torch's DDP on the same two ranks.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.local_inputs.step

As in Llama 3 8B, the head has a fourteenth of the layers' weights. It stays at home, so a larger one gains less.
"""

import argparse
import copy
import gc
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.sizes import near
from benchmarks.timing import Ratio, in_turns, say_row, start_ranks
from benchmarks.training_step import Trained, batch_of, check

SIZES = {"hidden_size": 384, "intermediate_size": 1344, "num_hidden_layers": 6, "vocab_size": 2176}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2}


def compare(tokens: int, repeats: int) -> None:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    ddp = Trained(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)))
    ours = Trained(runtime.apply(planner.compile({"inputs": "local", "topology": {"cp": 2}}), model))
    say_row("tokens", "DDP", "local", "times as fast", header=True)
    for eighths in ((7, 1), (4, 4)):
        lengths = [tokens * each // 8 for each in eighths]
        batch = batch_of([lengths[dist.get_rank()]], SIZES["vocab_size"])
        steps = {"ddp": partial(ddp.gradients, batch), "local": partial(ours.gradients, batch)}
        for step in steps.values():
            step()
        check(ours, ddp)
        times = in_turns(steps, repeats)
        seconds = (f"{median(each):.2f} s" for each in times.values())
        say_row(" and ".join(f"{n:,}" for n in lengths), *seconds, Ratio.of(times["ddp"], times["local"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=near(2048, 8), help="of both ranks")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    start_ranks()
    compare(options.tokens, options.repeats)
    # DDP must go first. If it holds the last reference to a gloo group, it waits for threads that wait for the GIL.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
