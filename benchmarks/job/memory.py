"""A training step's peak memory on real ranks, beside what `planner explain` predicts.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 4 -m benchmarks.job.memory [NAME ... | --keys]

Measured: the weights and the optimizer's state, plus the most that torch's allocator holds of what a later step
allocates, on the fullest rank. Offloaded checkpoints lie outside that allocator.
"""

import argparse
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import planner
import runtime
from benchmarks.allocations import mebibytes, peak_bytes
from benchmarks.timing import say_row, start_ranks
from planner.job.estimate import Job
from planner.plan import compiled_of

RANKS = 4
SIZES = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
HEAVY = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1792, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MANY_EXPERTS = EXPERTS | {"num_experts": 32, "moe_intermediate_size": 256}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 8, "head_dim": 8, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}
LATENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 96, "first_k_dense_replace": 1}
VISION = {"model_type": "siglip_vision_model", "hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 4}
VISION |= {"num_attention_heads": 4, "image_size": 32, "patch_size": 2, "vision_use_head": False}
PATCHES = 256
CHECKPOINT = {"checkpoint": "layers"}
ALL_KEYS = CHECKPOINT | {"offload": True, "mlp_tiles": 8, "head_rounds": 2}


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    sizes: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    length: int = 4096
    topology: dict[str, Any] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    documents: int = 1
    images: int = 0

    def config(self) -> transformers.PretrainedConfig:
        text = transformers.AutoConfig.for_model(self.family, **SIZES | self.sizes, pad_token_id=None)
        if not self.images:
            return text
        features = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full", "image_token_index": 1}
        return transformers.LlavaConfig(text_config=text, vision_config=VISION, **features)

    def plan(self) -> planner.Plan:
        topology = {"cp": RANKS, "hardware": "cpu", "strategy": "ring"} | self.topology
        topology["dp"] = RANKS // topology["cp"] // topology.get("tp", 1)
        spec = {"config": self.config().to_dict(), "dtype": self.dtype, "topology": topology}
        text = {"documents": [self.length // self.documents] * self.documents, "layout": "zigzag"}
        sequences = {"text": text} | ({"vision": {"documents": [PATCHES] * self.images}} if self.images else {})
        return planner.compile(spec | {"sequences": sequences, "memory": self.memory, "training": self.training})


CASES = {
    "plain": Case(),
    "bfloat16, ulysses": Case(dtype="bfloat16", topology={"strategy": "ulysses"}),
    "checkpoint": Case(memory=CHECKPOINT),
    "keep_attention, packed": Case(memory=CHECKPOINT, topology={"keep_attention": True}, documents=4),
    "offload, qwen3": Case("qwen3", dtype="bfloat16", memory=CHECKPOINT | {"offload": True}),
    "tiles": Case(memory={"mlp_tiles": 4}, topology={"strategy": "allgather"}),
    "rounds": Case(sizes={"head_dim": 64, "vocab_size": 256}, memory=CHECKPOINT | {"head_rounds": 4}),
    "all keys, ulysses": Case(sizes={"vocab_size": 256}, memory=ALL_KEYS, topology={"strategy": "ulysses"}),
    "heavy weights": Case(sizes=HEAVY, length=512),
    "heavy weights, sharded": Case(sizes=HEAVY, length=1024, memory=CHECKPOINT, topology={"weights": "sharded"}),
    "dp 2, tied, sgd": Case(
        sizes={"tie_word_embeddings": True}, length=2048, topology={"cp": 2}, training={"optimizer": "sgd"}
    ),
    "tp 2": Case("mistral", {"sliding_window": 256}, length=2048, topology={"cp": 2, "tp": 2}),
    "lora": Case(dtype="bfloat16", training={"lora_rank": 8}),
    "lora, checkpoint": Case(memory=CHECKPOINT, training={"lora_rank": 8}),
    "experts": Case("qwen3_moe", EXPERTS),
    "latent, experts, tiles": Case("deepseek_v3", LATENT, memory=CHECKPOINT | {"mlp_tiles": 4}),
    "ep 2, heavy experts": Case("qwen3_moe", MANY_EXPERTS, length=1024, topology={"cp": 2, "ep": 2}),
    "ep 4, sharded": Case(
        "qwen3_moe", MANY_EXPERTS, memory=CHECKPOINT, topology={"cp": 2, "ep": 4, "weights": "sharded"}
    ),
    "gemma3, two micro-batches": Case("gemma3_text", {"sliding_window": 256}, training={"micro_batches": 2}),
    "vision tower": Case(images=12),
    "hybrid, all keys": Case("lfm2", {"full_attn_idxs": [1, 3]}, memory=ALL_KEYS),
    "sharded, all keys, bfloat16": Case(
        dtype="bfloat16", length=8192, memory=ALL_KEYS, topology={"weights": "sharded"}
    ),
}
DEEP = {"num_hidden_layers": 32, "vocab_size": 256}
STEPS = {"checkpoint": CHECKPOINT, "and offload": CHECKPOINT | {"offload": True}, "all keys": ALL_KEYS}


def _bytes(tensors: list[Tensor]) -> int:
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def _model(case: Case) -> nn.Module:
    auto = transformers.AutoModelForImageTextToText if case.images else transformers.AutoModelForCausalLM
    model = auto.from_config(case.config(), dtype=getattr(torch, case.dtype)).train()
    if rank := case.training.get("lora_rank"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return model


def _batch(case: Case) -> dict[str, Any]:
    ids = torch.arange(case.length)[None]
    tokens, positions = (
        2 + ids * 7 % (case.config().get_text_config().vocab_size - 2),
        ids % (case.length // case.documents),
    )
    tokens[:, : PATCHES * case.images] = 1
    images = {"pixel_values": torch.ones(case.images, 3, 32, 32)} if case.images else {}
    return {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False, **images}


def measured_bytes(case: Case) -> int:
    """On the fullest rank. Collective."""
    torch.manual_seed(0)
    model = runtime.apply(case.plan(), _model(case))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = (torch.optim.SGD if case.training.get("optimizer") == "sgd" else torch.optim.AdamW)(trained, lr=1e-5)
    batch = _batch(case)

    def step() -> None:
        for _ in range(case.training.get("micro_batches", 1)):
            model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = [value for each in optimizer.state.values() for value in each.values()]
    collectives = case.topology.get("tp") or {"sharded", "ulysses"} & set(case.topology.values())
    peak = torch.tensor(_bytes([*model.parameters(), *state]) + peak_bytes(step, repeats=4 if collectives else 1))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def activation_bytes(memory: dict[str, Any], dtype: str = "float32") -> float:
    """For each token of the fullest rank, in a Llama of 32 layers whose gradients exist already. Collective."""
    case = Case(sizes=DEEP, dtype=dtype, length=(length := 12288), memory=memory, documents=24)
    model, batch = runtime.apply(case.plan(), _model(case)), _batch(case)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with model.no_sync():
        peak = torch.tensor(peak_bytes(lambda: model(**batch).loss.backward()))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak) * RANKS / length


def predicted(case: Case) -> Job:
    return Job.of(compiled_of(case.plan()))


def _say_savings() -> None:
    say_row("memory", "float32", "bfloat16", header=True)
    for name, memory in STEPS.items():
        sizes = {dtype: activation_bytes(memory, dtype) for dtype in ("float32", "bfloat16")}
        units = (size / (SIZES["hidden_size"] * getattr(torch, dtype).itemsize) for dtype, size in sizes.items())
        say_row(name, *(f"{each:.1f}" for each in units))


def _say_errors(names: list[str]) -> None:
    say_row("job", "highest in", "measured", "predicted", "error", header=True)
    for name in names:
        measured, peak = measured_bytes(CASES[name]), predicted(CASES[name]).peak
        say_row(name, peak.name, mebibytes(measured), mebibytes(peak.total), f"{peak.total / measured - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="Default: all jobs.")
    parser.add_argument("--keys", action="store_true", help="Instead, what each key saves on 32 layers.")
    options = parser.parse_args()
    start_ranks()
    if options.keys:
        _say_savings()
    else:
        _say_errors(options.names or list(CASES))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
