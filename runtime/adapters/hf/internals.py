"""The private names of transformers that seqplan uses. tests/runtime/adapters/hf/test_internals.py tries each."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, masking_utils
from transformers.loss import loss_utils

from runtime.base.patching import Forward, Kwargs
from runtime.base.versions import require

_CAPTURING = "transformers.utils.output_capturing"
_VISION = "transformers.vision_utils"

if TYPE_CHECKING or hasattr(transformers, "PreTrainedConfig"):
    Config = transformers.PreTrainedConfig
else:
    Config = transformers.PretrainedConfig

TESTED_RELEASES: dict[str, tuple[str, ...]] = {
    "4.57": ("bert", "modernbert", "olmoe"),
    "5.2": ("ministral3",),
    "5.6": ("modernvbert",),
    "5.16": ("deepseek_v4",),
    "5.19": ("deepseek_v4",),
    "5.27": (),
}
"""Those on which the tests compare each family's fast paths with one process.

Each has the types whose code is not what their family describes. Those run as models without a family do.
"""

CACHES = ("cache", "past_key_values", "cache_params", "mems")

OWN_LOSS = "_loss_function"
"""Where a model keeps a `loss_function` that has been set on it."""

STOPPING_CRITERIA = "_get_stopping_criteria"
"""The method that builds the criteria of `generate`."""

ENCODES_AHEAD, EXPAND_INPUTS = "_supports_mm_encoder_outputs", "_expand_inputs_for_generation"
"""Whether `generate` runs the towers before the first forward, and how it repeats each prompt for its samples."""

ADD_DEEPSTACK = "_deepstack_process"
"""The method with which Qwen3-VL adds a tower's early features to its first layers."""

CONVOLUTION = "causal_conv1d_forward"
"""The function that runs a mixer's convolution and keeps its cache."""

CONVOLUTION_KERNEL, OWN_DELTA_RULE = "causal_conv1d_fn", "chunk_gated_delta_rule"
"""What the mixers of older releases call in its place, as globals or as attributes of their own."""

DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")

_MASK_FACTORIES = {
    "and_masks": 0,
    "or_masks": 0,
    "sliding_window_overlay": 1,
    "sliding_window_bidirectional_overlay": 1,
    "chunked_overlay": 2,
    "blockwise_overlay": 1,
    "packed_sequence_mask_function": 1,
    "remap_positions_for_packed_sequence": 2,
}


def implementation_of(config: object) -> str | None:
    """The name of a config's attention function."""
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str | None) -> None:
    """For this config alone, and not for its parts."""
    config._attn_implementation_internal = name


def is_implementation_key(key: str) -> bool:
    return key.startswith("_attn_implementation")


def takes_any_attention(model: PreTrainedModel) -> bool:
    """Whether the model calls the attention interface, and says that the usual kernels mean what its own code does."""
    kernels = model._supports_sdpa, model._supports_flash_attn, model._supports_flex_attn
    return bool(model._can_set_attn_implementation() and (any(kernels) or model._supports_attention_backend))


def collected_outputs(module: nn.Module) -> list[list[object]]:
    """The lists into which the running model puts the hidden states and router logits of a module and its parts."""
    if (capturing := sys.modules.get(_CAPTURING)) is not None:
        collector = capturing._active_collector.get() or {}
        return [each for key, each in collector.items() if isinstance(each, list) and not key.startswith("_")]
    # Older releases patch each forward for the time of a call, and add to tuples. Lists serve them as well.
    lists = {}
    for forward in (vars(inner).get("forward") for inner in module.modules()):
        if isinstance(forward, FunctionType) and forward.__code__.co_name == "wrapped_forward":
            names = inspect.getclosurevars(forward).nonlocals
            collector, key = names["collected_outputs"], names["key"]
            lists[key] = collector[key] = collector[key] if isinstance(collector[key], list) else [*collector[key]]
    return [*lists.values()]


def is_collecting_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == _CAPTURING


def loss_function_of(model: PreTrainedModel) -> Any:
    """As `model.loss_function`, without its warning for a model that never calls it."""
    stock = loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", ""), loss_utils.ForCausalLMLoss)
    return getattr(model, OWN_LOSS, stock)


def token_loss_shifts(function: Forward) -> bool | None:
    """True for the stock loss of causal language models, False for that of masked ones, and None for any other."""
    return {loss_utils.ForCausalLMLoss: True, loss_utils.ForMaskedLMLoss: False}.get(function)


def function_behind(name: Any) -> Any:
    """With `kernels` installed, a function that a hub kernel may replace is a module that closes over it."""
    is_function = inspect.isfunction(name)
    return inspect.unwrap(name if is_function else inspect.getclosurevars(type(name).forward).nonlocals["func"])


def kept_logits(logits: Tensor, kept: int | Tensor) -> Tensor:
    """What a model makes of `logits_to_keep`."""
    if (function := getattr(transformers.modeling_utils, "slice_logits_to_keep", None)) is not None:
        return function(logits, kept)  # type: ignore[no-any-return]
    return logits[:, slice(-kept, None) if isinstance(kept, int) else kept]


def query_span(arguments: Kwargs) -> tuple[int, object]:
    """The number and the offset of the queries, from a mask function's arguments. Older releases give positions."""
    if "q_length" in arguments:
        return arguments["q_length"], arguments.get("q_offset", 0)
    queries = len(arguments["cache_position"])
    return queries, arguments["kv_length"] - queries if arguments.get("kv_offset") else 0


def cache_keyword(module: object) -> str:
    """The name of the cache among a module's arguments, and in its output."""
    names = inspect.signature(inspect.unwrap(type(module).forward)).parameters  # type: ignore[attr-defined]
    return next((name for name in CACHES if name in names), "past_key_values")


def model_type(config: Config) -> str:
    """In 4.57, a Qwen2-VL config that was saved and loaded answers with the type of its text."""
    return type(config).model_type


def checkpoints_outside(layer: nn.Module) -> bool:
    """Whether a checkpoint goes around the layer's call and its hooks, as in older releases, and not inside them."""
    return type(layer).__call__ is not nn.Module.__call__ and bool(getattr(layer, "gradient_checkpointing", False))


def can_split_towers(base: nn.Module, *, has_rotary: bool, has_blocks: bool) -> bool:
    """Older releases work out multimodal rotary positions inside the forward, and let blocks reach past a window."""
    lacks_positions = has_rotary and not hasattr(base, "compute_3d_position_ids")
    return is_tested_release() and not lacks_positions and (can_read_blocks() or not has_blocks)


def can_read_blocks() -> bool:
    """In older releases, a model marks the tokens that see each other both ways by a mask function of its own."""
    return hasattr(masking_utils, "blockwise_overlay")


def image_encoder(tower: object) -> Any:
    """The module that holds the embeddings and the layers of CLIP or SigLIP. Older releases have a shell around it."""
    return getattr(tower, "vision_model", tower)


def patch_windows(tower: Any, grid: Tensor) -> tuple[Tensor, Tensor]:
    """For a Qwen tower with windows: the order of its features, and where each window ends."""
    if hasattr(tower, "get_window_index"):
        index, ends = tower.get_window_index(grid)
        return index, torch.tensor(ends, device="cpu").unique_consecutive()
    windows = import_module(_VISION).get_vision_window_index
    index, ends = windows(grid, tower.spatial_merge_size, tower.window_size, tower.patch_size)
    return index, ends


def patch_positions(tower: Any, grid: Tensor, patches: Tensor) -> Tensor:
    """A Qwen tower's learned position embeddings for some patches."""
    if not hasattr(tower, "interpolation_mode"):
        return cast(Tensor, tower.fast_pos_embed_interpolate(grid)[patches])
    options = tower.interpolation_mode, tower.interpolation_align_corners, tower.spatial_merge_size
    interpolation = import_module(_VISION).get_vision_interpolation_indices_and_weights
    corners, weights = interpolation(grid, tower.num_grid_per_side, *options)
    return cast(Tensor, (tower.pos_embed(corners[patches]) * weights[patches, :, None]).sum(1))


def patch_rotary_tables(tower: Any, grid: Tensor, patches: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A Qwen tower's cosines and sines for some patches, whose embeddings are `x`."""
    rotary = getattr(tower, "rotary_emb", None) or tower.rotary_pos_emb
    takes = [*inspect.signature(type(rotary).forward).parameters][1:]
    if takes == ["seqlen"]:
        angles = tower.rot_pos_emb(grid)[patches].repeat(1, 2)
        return angles.cos(), angles.sin()
    positions = import_module(_VISION).get_vision_position_ids(grid, tower.spatial_merge_size)[patches]
    if takes == ["position_ids"]:
        angles = rotary(positions).repeat(1, 2)
        return angles.cos(), angles.sin()
    cos, sin = rotary(x, positions)
    return cos, sin


def expert_plan(model: Any) -> dict[str, str]:
    """The style of each module and parameter that expert parallelism changes."""
    if find_spec("transformers.distributed.expert_parallel") is None:
        raise ValueError(f"topology.ep needs expert parallelism, which transformers {transformers.__version__} lacks.")
    return dict(model._expand_parallel_plan(model.ep_plan or {}))


def split_experts(model: nn.Module, plan: dict[str, str], mesh: object, *, alone: object) -> None:
    """alone: a mesh of the ranks that hold the same tokens."""
    library = import_module("transformers.distributed.expert_parallel")
    library.apply_expert_parallelism(model, mesh, alone, plan, ep_implementation="all_to_all")


def is_tested_release() -> bool:
    return _release() in TESTED_RELEASES


def require_no_need_of_a_cache(config: Config) -> None:
    """A wrapped model trains without a cache. In older releases, these then compute something else."""
    text = config.get_text_config()
    if getattr(text, "num_kv_shared_layers", 0) or text.model_type == "recurrent_gemma":
        require(f"runtime.apply on {text.model_type}", "transformers", "5.6")


def is_as_described(model_type: str) -> bool:
    return model_type not in TESTED_RELEASES.get(_release(), ())


def _release() -> str:
    return ".".join(transformers.__version__.split(".")[:2])


def relative_bucket(attention: Any) -> Callable[..., object]:
    """T5's function from distances to the rows of its bias table."""
    return attention._relative_position_bucket  # type: ignore[no-any-return]


def mask_function_parts(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the function in `masking_utils` that made a mask function, and its arguments. Else ("", {})."""
    if function in (masking_utils.causal_mask_function, getattr(masking_utils, "bidirectional_mask_function", ...)):
        return function.__name__, {}
    code: Any = getattr(function, "__code__", None)
    if code not in _mask_factories():
        return "", {}
    cells = zip(code.co_freevars, function.__closure__, strict=True)
    return _mask_factories()[code], {name: cell.cell_contents for name, cell in cells}


@cache
def _mask_factories() -> dict[CodeType, str]:
    present = {name: count for name, count in _MASK_FACTORIES.items() if hasattr(masking_utils, name)}
    return {getattr(masking_utils, name)(*[None] * count).__code__: name for name, count in present.items()}
