"""A training step on eight answers to one prompt, with and without `share_prefixes`.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.shared_prefixes

Forward and backward in float32 under checkpointing, with a loss on the answers. Both models are split alike.
"""

import argparse
import copy
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.timing import Ratio, in_turns, say_row, start_ranks


def step(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="run only the first layers")
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--answer", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    start_ranks()
    transformers.logging.disable_progress_bar()
    fewer = {"num_hidden_layers": options.layers} if options.layers else {}
    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **fewer).train()
    stock.gradient_checkpointing_enable()
    generator, vocabulary = torch.Generator().manual_seed(0), stock.config.vocab_size
    ids = torch.randint(vocabulary, (8, options.prompt + options.answer), generator=generator)
    ids[:, : options.prompt] = ids[0, : options.prompt]
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < options.prompt, -100)}
    losses, steps = {}, {}
    for shares in (False, True):
        topology = {"cp": dist.get_world_size(), "kernel": "cpu"}
        plan = planner.compile({"topology": topology, "sequences": {"text": {"share_prefixes": shares}}})
        run = partial(step, runtime.apply(plan, copy.deepcopy(stock)), batch)
        steps[shares] = lambda shares=shares, run=run: losses.update({shares: run()})
    times = in_turns(steps, options.repeats)
    torch.testing.assert_close(losses[True], losses[False], rtol=1e-4, atol=0)
    say_row("Layers", "Unshared", "Shared", "Times faster", header=True)
    seconds = (f"{median(each):.1f} s" for each in times.values())
    say_row(stock.config.num_hidden_layers, *seconds, Ratio.of(times[False], times[True]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
