"""The predicted step and memory of published training runs, with their settings. Nothing was fitted to them.

    python -m benchmarks.job.published

The runs used other executors, so they test the model and are not seqplan's speed.

TRL: https://github.com/huggingface/trl/pull/6846, and the earlier /pull/6845 for all rows but the first.
SimuMax: docs/b200 in its repository. torchtitan: docs/performance.md of December 2024.
NeMo AutoModel: docs/performance-summary.md of October 2025, and the benchmark configs that it links.
"""

from typing import Any, NamedTuple

import planner
from benchmarks.timing import say_row
from planner.job.estimate import Job
from planner.plan import compiled_of

GB, GIB = 1e9, 1 << 30


def _config(family: str, layers: int, width: int, inner: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "head_dim": 128}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "vocab_size": 128256 if family == "llama" else 151936, **sizes, **more}


LLAMA_8B = _config("llama", 32, 4096, 14336, 32, 8)
_LLAMA_70B_CUT = _config("llama", 12, 8192, 28672, 64, 8)
_QWEN_06B = _config("qwen3", 28, 1024, 3072, 16, 8, tie_word_embeddings=True)
_QWEN_8B = _config("qwen3", 36, 4096, 12288, 32, 8)
_QWEN_32B = _config("qwen3", 64, 5120, 25600, 64, 8)
_QWEN_30B = _config(
    "qwen3_moe", 48, 2048, 6144, 32, 4, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
_GPT_OSS_120B = _config("gpt_oss", 36, 2880, 2880, 64, 8, head_dim=64, vocab_size=201088, num_local_experts=128)


class PublishedRun(NamedTuple):
    spec: dict[str, Any]
    seconds: float
    memory: float | None


def _trl(config: dict[str, Any], length: str, devices: int = 8) -> dict[str, Any]:
    """torch's ring on FSDP2. accelerate's mixed precision keeps float32 weights."""
    return {
        "config": config,
        "topology": {"cp": devices, "dp": 1, "strategy": "ring", "weights": "sharded", "hardware": "h100"},
        "sequences": {"text": {"length": length, "layout": "zigzag"}},
        "memory": {"checkpoint": "layers", "offload": True},
        "training": {"master_weights": True},
    }


def _simumax(length: str, tp: int) -> dict[str, Any]:
    """Megatron, whose fused kernels and distributed optimizer no key describes."""
    return {
        "config": _LLAMA_70B_CUT,
        "topology": {"cp": 8 // tp, "tp": tp, "dp": 1, "strategy": "ulysses", "weights": "sharded", "hardware": "b200"},
        "sequences": {"text": {"length": length}},
        "training": {"master_weights": True, "micro_batches": 4},
    }


def _automodel(config: dict[str, Any], devices: int, rows: int, steps: int, checkpoint: str) -> dict[str, Any]:
    """FSDP2 with the experts split over all ranks, on fused kernels and DeepEP, and with routing forced to be even."""
    return {
        "config": config,
        "batch": rows,
        "topology": {"cp": 1, "dp": devices, "ep": devices, "weights": "sharded", "hardware": "h100"},
        "sequences": {"text": {"length": 4096}},
        "memory": {"checkpoint": checkpoint},
        "training": {"micro_batches": steps},
    }


# Its selective checkpointing keeps attention's result, and also every other product, which no key describes.
_TORCHTITAN = {
    "config": LLAMA_8B,
    "batch": 2,
    "topology": {"cp": 1, "dp": 8, "weights": "sharded", "hardware": "h100", "keep_attention": True},
    "sequences": {"text": {"length": 8192}},
    "memory": {"checkpoint": "layers"},
    "training": {"master_weights": True},
}

RUNS = {
    "TRL, Qwen3-8B, 1M, 8 H100": PublishedRun(_trl(_QWEN_8B, "1M"), 380, 56.2 * GB),
    "TRL, Qwen3-0.6B, 1M": PublishedRun(_trl(_QWEN_06B, "1M"), 137, 27.9 * GB),
    "TRL, Qwen3-30B-A3B, 1M": PublishedRun(_trl(_QWEN_30B, "1M"), 483, 46.0 * GB),
    "TRL, Qwen3-32B, 1M": PublishedRun(_trl(_QWEN_32B, "1M"), 1295, 60.8 * GB),
    "TRL, Qwen3-0.6B, 4M": PublishedRun(_trl(_QWEN_06B, "4M"), 2135, 73.7 * GB),
    "TRL, Qwen3-8B, 2M, 16 H100": PublishedRun(_trl(_QWEN_8B, "2M", 16), 696, None),
    "TRL, Qwen3-8B, 4M, 32 H100": PublishedRun(_trl(_QWEN_8B, "4M", 32), 1346, None),
    "SimuMax, 32k, cp 8": PublishedRun(_simumax("32k", 1), 1.768, 104.5 * GIB),
    "SimuMax, 128k, cp 8": PublishedRun(_simumax("128k", 1), 11.302, 148.0 * GIB),
    "SimuMax, 32k, tp 2 x cp 4": PublishedRun(_simumax("32k", 2), 1.758, 68.4 * GIB),
    "SimuMax, 128k, tp 2 x cp 4": PublishedRun(_simumax("128k", 2), 11.316, 112.7 * GIB),
    "torchtitan, Llama 3.1 8B, 8k, dp 8": PublishedRun(_TORCHTITAN, 2 * 8192 / 5762, 82.4 * GIB),
    "AutoModel, Qwen3-30B-A3B, 4k, ep 8": PublishedRun(_automodel(_QWEN_30B, 8, 4, 16, "layers"), 21.773, None),
    "AutoModel, gpt-oss-120b, 4k, ep 64": PublishedRun(_automodel(_GPT_OSS_120B, 64, 2, 4, "none"), 4.30, None),
}


def predicted(run: PublishedRun) -> Job:
    return Job.of(compiled_of(planner.compile(run.spec)))


def main() -> None:
    say_row("Run", "Step, s", "Predicted", "Error", "Memory, GiB", "Predicted", "Error", header=True)
    for name, run in RUNS.items():
        job = predicted(run)
        time = (f"{run.seconds:,.4g}", f"{job.seconds:,.4g}", f"{job.seconds / run.seconds - 1:+.0%}")
        size, error = (f"{run.memory / GIB:.1f}", f"{job.peak.total / run.memory - 1:+.0%}") if run.memory else ("", "")
        say_row(name, *time, size, f"{job.peak.total / GIB:.1f}", error)


if __name__ == "__main__":
    main()
