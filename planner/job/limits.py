"""What `runtime.apply` can do with a model, so that the planner advises nothing else."""

from planner.job.architecture import Architecture
from planner.spec.hf_families import FAMILIES
from planner.spec.schema import Spec

# The model types whose TP plan in transformers `runtime.apply` carries out.
TENSOR_PARALLEL = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "smollm3", "olmo")
# transformers gives these no MLP module, and only that can run in tiles.
_UNTILED = ("bert", "whisper")
_LEARNED_POSITIONS = (
    *("bart", "bert", "biogpt", "camembert", "electra", "gpt2", "gpt_bigcode", "gpt_neo"),
    *("openai-gpt", "opt", "roberta", "xlm-roberta"),
)


def can_tile(architecture: Architecture) -> bool:
    return architecture.model_type in FAMILIES and architecture.model_type not in _UNTILED


def can_cut_weights(spec: Spec) -> bool:
    """These optimizers need each matrix whole."""
    return spec.training.optimizer not in ("adafactor", "muon")


def can_use_tp(spec: Spec, architecture: Architecture) -> bool:
    return architecture.model_type in TENSOR_PARALLEL and can_cut_weights(spec) and not spec.training.frozen_bits


def learned_positions(spec: Spec) -> int | None:
    """The size of the model's table of positions, which no document can exceed."""
    config = spec.config or {}
    size = config.get("n_positions", config.get("max_position_embeddings"))
    return size if config.get("model_type") in _LEARNED_POSITIONS and isinstance(size, int) else None
