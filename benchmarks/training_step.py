"""A whole training step of a pretrained model, against the stock model in one process of one thread.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.training_step

A step is forward, backward and AdamW, in float32. A first step compares the two losses and all gradients, and records
the peak of what each allocates beyond weights, gradients and optimizer state. Then the two take turns.
"""

import argparse
import copy
import ctypes
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import planner
import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.attention.cases import log_normal_pack
from benchmarks.sizes import tokens_near
from benchmarks.timing import Ratio, in_turns, on_first_rank, say, say_row, start_ranks

TOLERANCE = 1e-4


class Trained:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.loss = model.train(), 0.0
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def gradients(self, batch: dict[str, Tensor]) -> None:
        self._optimizer.zero_grad(set_to_none=False)
        loss = self.model(**batch, use_cache=False).loss
        loss.backward()
        self.loss = loss.item()

    def step(self, batch: dict[str, Tensor]) -> None:
        self.gradients(batch)
        self._optimizer.step()


def return_freed_memory() -> None:
    """glibc keeps what a step has freed, and the two processes together would outgrow the machine."""
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)


def batch_of(documents: list[int], vocabulary: int) -> dict[str, Tensor]:
    ids = torch.randint(vocabulary, (1, sum(documents)), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in documents])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def check(ours: Trained, stock: Trained) -> None:
    pairs = list(zip(ours.model.parameters(), stock.model.parameters(), strict=True))
    norm = torch.nn.utils.get_total_norm
    difference = float(norm([(a.grad - b.grad).norm() for a, b in pairs]) / norm([b.grad for _, b in pairs]))
    if not max(difference, abs(ours.loss / stock.loss - 1)) <= TOLERANCE:
        raise SystemExit(f"The losses are {ours.loss} and {stock.loss}, and the gradients differ by {difference:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=tokens_near(4096))
    parser.add_argument("--documents", type=int, nargs="+", default=[1, 8], help="how many the row holds")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    start_ranks()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stock = Trained(copy.deepcopy(model) if dist.get_rank() == 0 else nn.Linear(1, 1))
    ours = Trained(runtime.apply(planner.compile({"topology": {"cp": dist.get_world_size(), "kernel": "cpu"}}), model))
    say(f"{options.model}, {options.tokens:,} tokens, {dist.get_world_size()} ranks, median of {options.repeats}\n")
    say_row("documents", "stock", "seqplan", "times faster", "stock's memory", "a rank's", "share", header=True)
    for count in options.documents:
        batch = batch_of(log_normal_pack(options.tokens, count, 1.0), model.config.vocab_size)
        return_freed_memory()
        whole = peak_bytes(on_first_rank(partial(stock.gradients, batch)))
        return_freed_memory()
        own = torch.tensor(peak_bytes(partial(ours.gradients, batch)))
        dist.all_reduce(own, dist.ReduceOp.MAX)
        on_first_rank(partial(check, ours, stock))()
        steps = {"stock": on_first_rank(partial(stock.step, batch)), "seqplan": partial(ours.step, batch)}
        times = in_turns(steps, options.repeats, before=return_freed_memory)
        seconds = (f"{median(each):.1f} s" for each in times.values())
        memory = (mebibytes(whole), mebibytes(int(own)), f"{int(own) / max(whole, 1):.2f}")
        say_row(count, *seconds, Ratio.of(times["stock"], times["seqplan"]), *memory)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
