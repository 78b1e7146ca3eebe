"""Fine-tune SmolLM2 on packed chats with TRL's SFTTrainer, made context-parallel by one line.

    torchrun --nproc-per-node 2 examples/trl_sft.py --cp 2

Started with `python` and `--cp 1`, it prints the same losses. The chats are made from the docstrings of Python's
standard library. It needs `pip install ".[trl]"`.
"""

import argparse
import importlib
import inspect

import datasets
import torch
import trl

import planner
import runtime


def chats() -> datasets.Dataset:
    rows = []
    for module in map(importlib.import_module, ("heapq", "inspect", "shutil", "statistics", "textwrap")):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__doc__ and not name.startswith("_"):
                question = {"role": "user", "content": f"What does {module.__name__}.{name} do?"}
                rows.append({"messages": [question, {"role": "assistant", "content": inspect.getdoc(function)}]})
    return datasets.Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=512, help="the length of a pack")
    parser.add_argument("--output", default="trainer-output")
    options = parser.parse_args()

    config = trl.SFTConfig(
        options.output,
        packing=True,
        max_length=options.tokens,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
    )
    trainer = trl.SFTTrainer(options.model, config, train_dataset=chats())

    runtime.apply(planner.compile({"topology": {"cp": options.cp}}), trainer)

    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
