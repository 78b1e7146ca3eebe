"""Fine-tune a pretrained model on packed documents, and compare each step with one process.

    torchrun --nproc-per-node 2 examples/finetune.py

The documents are the docstrings of modules in Python's standard library.
"""

import argparse
import ast
import copy
import os
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import planner
import runtime

TOLERANCE = 1e-4
HEADER = "step  tokens  documents   seconds      loss   one process   loss difference   gradient difference"


def packs(tokenizer: transformers.PreTrainedTokenizerBase, most: int) -> Iterator[list[torch.Tensor]]:
    """Documents of uneven length, as many at a time as fit in `most` tokens."""
    pack: list[torch.Tensor] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if text := ast.get_docstring(ast.parse(path.read_bytes())):
            document = torch.tensor(tokenizer(text).input_ids[: most // 3])
            if sum(map(len, pack)) + len(document) > most:
                yield pack
                pack = []
            pack.append(document)


def one_process_step(model: torch.nn.Module, documents: list[torch.Tensor]) -> float:
    """The stock model, with each document run alone."""
    targets, total = sum(len(document) - 1 for document in documents), 0.0
    for document in documents:
        loss = F.cross_entropy(model(document[None]).logits[0, :-1], document[1:], reduction="sum") / targets
        loss.backward()
        total += loss.item()
    return total


def gradient_difference(model: torch.nn.Module, reference: torch.nn.Module) -> float:
    """The norm of the difference over all gradients, relative to their norm."""
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), reference.parameters(), strict=True)]
    norm = torch.nn.utils.get_total_norm
    return float(norm([(a - b).norm() for a, b in pairs]) / norm([b for _, b in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=768, help="the most tokens in a step")
    options = parser.parse_args()
    ranks, first = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)) == 0

    def say(text: str) -> None:
        if first:
            print(text, flush=True)

    say(f"\nLoading {options.model} on {ranks} ranks. The first run downloads it.")
    if not first:
        transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    reference = copy.deepcopy(model) if first else None

    plan = planner.compile({"topology": {"cp": ranks}})
    model = runtime.apply(plan, model)

    optimizer = torch.optim.SGD([*model.parameters(), *(reference.parameters() if reference else ())], lr=1e-2)
    found = [0.0]
    for step, documents in zip(range(1, options.steps + 1), packs(tokenizer, options.tokens), strict=False):
        ids = torch.cat(documents)[None]
        positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
        started = time.perf_counter()
        loss = model(input_ids=ids, position_ids=positions, labels=ids).loss
        loss.backward()
        seconds = time.perf_counter() - started
        if step == 1:  # seqplan has just reported how it runs the model, so the table starts here.
            say(f"\n{HEADER}")
        if reference:
            expected = one_process_step(reference, documents)
            found += abs(loss.item() - expected), gradient_difference(model, reference)
            row = f"{step:4}  {ids.numel():6}  {len(documents):9}  {seconds:8.1f}  {loss.item():8.5f}"
            say(f"{row}  {expected:12.5f}  {found[-2]:16.1e}  {found[-1]:20.1e}")
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    if not all(difference <= TOLERANCE for difference in found):
        raise SystemExit(f"The ranks differ from one process by more than {TOLERANCE}.")
    for kernels in runtime.kernels_used(plan).values():
        say("".join(f"\nAttention ran on the {kernel} kernel: {why}." for kernel, why in kernels.items()))
    say(f"\n{ranks} ranks trained as one process does, to {max(found):.1e}.")


if __name__ == "__main__":
    main()
