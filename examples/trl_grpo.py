"""Teach SmolLM2 to answer in short words with TRL's GRPOTrainer, made context-parallel by one line.

    torchrun --nproc-per-node 2 examples/trl_grpo.py --cp 2

The prompt's KV cache is split while it generates, and so are the policy and the reference model while it learns.
Started with `python` and `--cp 1`, it samples the same completions. It needs `pip install ".[trl]"`.
"""

import argparse
import importlib
import inspect

import datasets
import torch
import trl

import planner
import runtime


def prompts() -> datasets.Dataset:
    modules = map(importlib.import_module, ("copy", "fnmatch", "heapq", "sched", "shelve", "statistics", "timeit"))
    texts = (f"{(inspect.getdoc(module) or '')[:600]}\n\nWhat is this module for?" for module in modules)
    return datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in texts])


def short_words(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """Minus the mean length of a word."""
    texts = [completion[0]["content"] for completion in completions]
    return [-len(text) / max(len(text.split()), 1) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16, help="the most that a completion may have")
    parser.add_argument("--output", default="trainer-output")
    options = parser.parse_args()

    config = trl.GRPOConfig(
        options.output,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=options.tokens,
        beta=0.04,
        max_steps=options.steps,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
    )
    trainer = trl.GRPOTrainer(options.model, short_words, config, train_dataset=prompts())

    runtime.apply(planner.compile({"topology": {"cp": options.cp}}), trainer)

    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
