"""The host's time for a wrapped layer of a known family, against the stock layer. Attention is left out of both.

    python -m benchmarks.wrapped_layer [--family llama] [--rounds 200]

The tensors are tiny, so the time is Python's and the dispatcher's. It runs at cp 1, where a layer takes the same path
as on more ranks. A layer's time is the slope of a training step's over the number of layers, in CPU time of the thread.
"""

import argparse
import gc
import logging
import statistics
import time
from unittest.mock import patch

import torch
import transformers

import planner
import runtime
from runtime.adapters.hf.attention_interface import IMPLEMENTATION

DEPTHS, TOKENS = (2, 14), 16
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 4, "pad_token_id": None}


def no_attention(module, q, k, v, mask=None, **options):
    return (q + k + v).transpose(1, 2).contiguous(), None


def built(family, depth, *, wrapped, checkpointing):
    config = transformers.AutoConfig.for_model(family, **SIZES, num_hidden_layers=depth, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa" if wrapped else "left_out"
    ).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    return runtime.apply(planner.compile({"topology": {"cp": 1}}), model) if wrapped else model


def step_seconds(model, ids):
    start = time.thread_time()
    model(input_ids=ids, labels=ids).loss.backward()
    seconds = time.thread_time() - start
    model.zero_grad()
    return seconds


def layer_seconds(family, rounds, *, checkpointing):
    """The stock layer's and the wrapped layer's, from steps that take turns."""
    ids = torch.arange(TOKENS)[None]
    models = [
        built(family, n, wrapped=wrapped, checkpointing=checkpointing) for wrapped in (False, True) for n in DEPTHS
    ]
    with patch.dict(transformers.AttentionInterface._global_mapping, {IMPLEMENTATION: no_attention}):
        gc.collect()
        gc.freeze()
        times = [[step_seconds(model, ids) for model in models] for _ in range(rounds + 3)][3:]
    return [statistics.median(row[at + 1] - row[at] for row in times) / (DEPTHS[1] - DEPTHS[0]) for at in (0, 2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", default="llama")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    transformers.AttentionInterface.register("left_out", no_attention)
    print("| Checkpointing | Stock layer, ms | Wrapped layer, ms | Ratio |\n|---|---|---|---|")
    for checkpointing in (False, True):
        stock, wrapped = layer_seconds(options.family, options.rounds, checkpointing=checkpointing)
        print(
            f"| {'yes' if checkpointing else 'no'} | {1e3 * stock:.2f} | {1e3 * wrapped:.2f} | {wrapped / stock:.2f} |"
        )


if __name__ == "__main__":
    main()
