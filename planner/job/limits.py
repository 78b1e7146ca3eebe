"""What `runtime.apply` can do with a model, so that the planner advises nothing else."""

from math import gcd

from planner.cost.machine import Machine
from planner.errors import SpecError
from planner.job.architecture import Architecture, UnknownSizeError, read_architecture
from planner.spec.hf_families import FAMILIES
from planner.spec.model_types import ModelType
from planner.spec.resolve import divisors, resolve
from planner.spec.schema import Spec

# The model types whose TP plan in transformers `runtime.apply` carries out.
TENSOR_PARALLEL = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "smollm3", "olmo")
# transformers gives these no MLP module, and only that can run in tiles.
_UNTILED = ("bert", "whisper")


def can_tile(architecture: Architecture) -> bool:
    return architecture.model_type in FAMILIES and architecture.model_type not in _UNTILED


def can_cut_weights(spec: Spec) -> bool:
    """These optimizers need each matrix whole."""
    return spec.training.optimizer not in ("adafactor", "muon")


def can_use_tp(spec: Spec, architecture: Architecture) -> bool:
    return architecture.model_type in TENSOR_PARALLEL and can_cut_weights(spec) and not spec.training.frozen_bits


def learned_positions(spec: Spec) -> int | None:
    """The size of the model's table of positions, which no document can exceed."""
    return read_architecture(resolve(spec)).positions or None


def ep_sizes(spec: Spec, architecture: Architecture, ranks: int) -> list[int]:
    """Those that the model can take on so many ranks of dp x cp."""
    known = ModelType.of(spec.config or {})
    if architecture.experts is None or known is None or "ep plan" not in known.traits or not can_cut_weights(spec):
        return [1]
    sizes = divisors(gcd(ranks, architecture.experts.count))
    # Within a node the all-to-all is cheap, so its most ranks hold the least at about the same speed.
    node = spec.topology.ranks_per_node or Machine.of(spec).hardware.ranks_per_node
    in_node = max(size for size in sizes if size <= node)
    return [1, *(size for size in sizes[1:] if 2 * size >= in_node)]


def check_ep(spec: Spec, architecture: Architecture) -> None:
    topology, count = spec.topology, architecture.experts.count if architecture.experts else 0
    if topology.splits_experts and (not count or count % (topology.ep or 1)):
        raise SpecError(f"topology.ep is {topology.ep}, which does not divide the model's {count} experts.")
    if (topology.dp or 1) * topology.cp % (topology.ep or 1):
        raise UnknownSizeError(f"topology.ep is {topology.ep}, so add a topology.dp with which it divides dp x cp.")
