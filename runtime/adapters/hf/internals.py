"""The private names of transformers that seqplan uses. tests/runtime/adapters/hf/test_internals.py tries each."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

import transformers
from torch import Tensor
from transformers import masking_utils
from transformers.loss import loss_utils

_CAPTURING = "transformers.utils.output_capturing"

Config: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
"""The base class of all configs."""

TESTED_RELEASES = ("4.57", "5.2", "5.6", "5.19", "5.27")
"""Those on which CI compares the families' regions and chunked losses with one process."""

CACHES = ("cache", "past_key_values", "cache_params", "mems")

OWN_LOSS = "_loss_function"
"""Where a model keeps a `loss_function` that has been set on it."""

STOPPING_CRITERIA = "_get_stopping_criteria"
"""The method that builds the criteria of `generate`."""

ADD_DEEPSTACK = "_deepstack_process"
"""The method with which Qwen3-VL adds a tower's early features to its first layers."""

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


def implementation_of(config: Any) -> str | None:
    """The name of a config's attention function."""
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str | None) -> None:
    """For this config alone, and not for its parts."""
    config._attn_implementation_internal = name


def is_implementation_key(key: str) -> bool:
    return key.startswith("_attn_implementation")


def takes_any_attention(model: Any) -> bool:
    """Whether the model calls the attention interface, and says that the usual kernels mean what its own code does."""
    kernels = model._supports_sdpa, model._supports_flash_attn, model._supports_flex_attn
    return bool(model._can_set_attn_implementation() and (any(kernels) or model._supports_attention_backend))


def collected_outputs() -> list[list[Any]]:
    """The lists into which the running model's hooks put hidden states and router logits."""
    capturing = sys.modules.get(_CAPTURING)
    collector = (capturing and capturing._active_collector.get()) or {}
    return [each for key, each in collector.items() if isinstance(each, list) and not key.startswith("_")]


def is_collecting_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == _CAPTURING


def loss_function_of(model: Any) -> Any:
    """As `model.loss_function`, without its warning for a model that never calls it."""
    stock = loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", ""), loss_utils.ForCausalLMLoss)
    return getattr(model, OWN_LOSS, stock)


def token_loss_shifts(function: Any) -> bool | None:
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


def query_span(arguments: dict[str, Any]) -> tuple[int, object]:
    """The number and the offset of the queries, from a mask function's arguments. Older releases give positions."""
    if "q_length" in arguments:
        return arguments["q_length"], arguments.get("q_offset", 0)
    queries = len(arguments["cache_position"])
    return queries, arguments["kv_length"] - queries if arguments.get("kv_offset") else 0


def cache_keyword(module: object) -> str:
    """The name of the cache among a module's arguments, and in its output."""
    names = inspect.signature(inspect.unwrap(type(module).forward)).parameters  # type: ignore[attr-defined]
    return next((name for name in CACHES if name in names), "past_key_values")


def is_tested_release() -> bool:
    return ".".join(transformers.__version__.split(".")[:2]) in TESTED_RELEASES


def relative_bucket(attention: Any) -> Callable[..., Any]:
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
