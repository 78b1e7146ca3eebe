"""Generation on split ranks, beside one process: a multimodal prompt's work, a new token's time, and rollouts' cache.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.generation
"""

import copy
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import planner
import runtime
from benchmarks.timing import say_row

_TEXT = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
_TEXT |= {"num_hidden_layers": 4, "vocab_size": 1024, "max_position_embeddings": 1 << 15}
_OPTIONS = {"pad_token_id": 0, "eos_token_id": None, "return_dict_in_generate": True}
_IMAGE, _ROUNDS, _STEPS = 1023, 7, 8


def twins(reference: Any) -> tuple[Any, Any]:
    plan = planner.compile({"topology": {"cp": dist.get_world_size()}})
    return runtime.apply(plan, copy.deepcopy(reference.eval())), reference


def prompt_work() -> float:
    """The operations of the linear layers and convolutions. The verifier proves that attention repeats no pair."""
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
    tower = {"depth": 4, "embed_dim": 256, "num_heads": 4, "hidden_size": 512}
    config = transformers.Qwen2VLConfig(text_config=_TEXT | rotary, vision_config=tower, image_token_id=_IMAGE)
    ids = torch.randint(1, _IMAGE, (1, 1024))
    ids[0, 10:266] = _IMAGE
    batch = {"input_ids": ids, "mm_token_type_ids": (ids == _IMAGE).long()}
    batch |= {"pixel_values": torch.randn(1024, 1176), "image_grid_thw": torch.tensor([[1, 32, 32]])}
    counts = []
    for model in twins(transformers.Qwen2VLForConditionalGeneration(config)):
        model.generate(**batch, max_new_tokens=1, **_OPTIONS)
        with FlopCounterMode(display=False) as counter:
            model.generate(**batch, max_new_tokens=1, **_OPTIONS)
        counts.append(torch.tensor(counter.get_total_flops()))
    dist.all_reduce(counts[0])
    return float(counts[0] / counts[1])


def token_time(models: tuple[Any, Any]) -> float:
    """The median over rounds, in which the two take turns. The one process runs while the other ranks wait."""
    ids = torch.randint(1, _IMAGE, (1, 1 << 14))
    runs = [model for model in models if model is models[0] or dist.get_rank() == 0]
    caches, ratios = [model(ids, use_cache=True, logits_to_keep=1).cache for model in runs], []
    for _ in range(_ROUNDS):
        seconds = []
        for model, cache in zip(runs, caches, strict=True):
            start = time.perf_counter()
            for _ in range(_STEPS):
                model(ids[:, :1], cache=cache, logits_to_keep=1)
            seconds.append(time.perf_counter() - start)
        dist.barrier()
        ratios.append(seconds[0] / seconds[-1])
    return statistics.median(ratios)


def rollout_cache(model: Any) -> float:
    """All that a rank has allocated for keys and values. One process holds each row's tokens."""
    ids, config = torch.randint(1, _IMAGE, (1, 1 << 12)).repeat(8, 1), model.config
    cache = model.generate(ids, max_new_tokens=32, do_sample=True, **_OPTIONS).cache
    parts = [(x.keys, x.values) for layer in cache.layers for x in (*layer.shard._shared, layer.shard._held)]
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return float(
        sum(x.untyped_storage().nbytes() for x in tree_leaves(parts)) / (8 * cache.get_seq_length() * token_bytes)
    )


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    models = twins(transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT)))
    say_row("Figure", "Over one process's", header=True)
    say_row("A multimodal prompt: all ranks' work", f"{prompt_work():.2f}")
    say_row("Time of a new token after 16k tokens", f"{token_time(models):.2f}")
    say_row("Eight rollouts of a prompt of 4k tokens: a rank's cache", f"{rollout_cache(models[0]):.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
