"""Split the convolutions and recurrences of transformers' models, on the models' own functions.

Such a module is token-wise but for a few functions of its file. So its own forward runs on the rank's tokens, with
split forms of those functions in their place. They call the originals, which pick any installed fused kernel.
"""

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from planner import Plan
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.internals import (
    CONVOLUTION,
    CONVOLUTION_KERNEL,
    DELTA_RULES,
    OWN_DELTA_RULE,
    cache_keyword,
    function_behind,
)
from runtime.adapters.hf.regions import LayerRegion
from runtime.base.patching import Args, Forward, Kwargs, is_wrapped
from runtime.base.torch_internals import not_traced
from runtime.mixers.convolution import causal_conv, last_tokens
from runtime.mixers.delta_rule import delta_rule
from runtime.mixers.mamba import selective_scan
from runtime.mixers.mamba2 import mamba2_scan
from runtime.sharded_tensor.boundary import with_filler
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CPContext, current_context
from runtime.wrapper.regions import LocalCall
from runtime.wrapper.stock import class_name, has_transformers_forward, is_tokenwise

# Each would run the convolution and the scan in one kernel. Where it returns None, the module takes them one by one.
_FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
_MASKING = "apply_mask_to_padding_states"
# The files whose mixers a test compares with one process.
SPLIT_FILES = (
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid", "kimi_linear", "lfm2", "lfm2_moe"),
    *("nemotron_h", "falcon_h1", "granitemoehybrid", "bamba", "mamba2", "mamba", "falcon_mamba", "jamba"),
)


@dataclass(frozen=True)
class Split:
    """The call of a module on this rank's tokens. A rank without any is given one filler token."""

    module: nn.Module
    ctx: CPContext
    sequence: str
    is_empty: bool

    def real(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.narrow(dim, 0, 0) if self.is_empty else x

    def filled(self, x: Tensor, dim: int = 1) -> Tensor:
        return with_filler(x, dim) if self.is_empty else x


SPLIT: ContextVar[Split | None] = ContextVar("seqplan_split", default=None)


class MixerRegion(LayerRegion):
    """A mixer, or sparse attention. The override on its forward finds the call in `SPLIT`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(takes_context=False)
        self._module = module

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        shape = ctx.compiled.shapes.get(lead.placement.table.sequence)
        return lead.ndim == 3 and lead.axis == 1 and shape is not None and shape.length == lead.placement.size

    def run(self, local: LocalCall, call: Forward, args: Args, kwargs: Kwargs) -> object:
        ctx, placement = local.ctx, local.placement
        ctx.monitor.check_in(ctx.monitor.where())
        token = SPLIT.set(Split(self._module, ctx, placement.table.sequence, not placement.count))
        try:
            output = super().run(local, call, args, kwargs)
        finally:
            SPLIT.reset(token)
        ctx.forward.attended.add(self._module)
        return output


def stock_forward(module: nn.Module) -> Any:
    """The function behind the class's forward, without its decorators."""
    return inspect.unwrap(type(module).forward)


def _names_used(module: nn.Module) -> set[str]:
    """The globals and attributes in the forward of each of transformers' classes that it is, or comes from."""
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models."))
    functions = (inspect.unwrap(vars(cls)["forward"]) for cls in classes if "forward" in vars(cls))
    return {name for function in functions for name in function.__code__.co_names}


def is_mixer(module: nn.Module) -> bool:
    """Whether it is one of transformers' modules with a causal convolution."""
    if CONVOLUTION in _names_used(module):
        return True
    files = {cls.__module__.rpartition(".modeling_")[2] for cls in type(module).__mro__}
    return not files.isdisjoint(SPLIT_FILES) and any(isinstance(child, nn.Conv1d) for child in module.children())


def takes_split_cache(mixer: nn.Module) -> bool:
    """In older releases a mixer writes its cache itself, and would write that of the rank's own tokens."""
    return CONVOLUTION in _names_used(mixer)


def has_split_form(mixer: nn.Module) -> bool:
    """Of the mixers of older releases, only the delta rules have one."""
    names = _names_used(mixer)
    has_delta_rule = not names.isdisjoint((*DELTA_RULES, OWN_DELTA_RULE))
    return CONVOLUTION in names or (CONVOLUTION_KERNEL in names and has_delta_rule)


def is_unchanged(module: nn.Module, files: tuple[str, ...]) -> bool:
    """Whether the module and all in it are the stock code of one of these files, or known to be token-wise."""
    file = class_name(module).rpartition(".")[0]

    def is_stock(inner: nn.Module) -> bool:
        in_file = class_name(inner).startswith(f"{file}.") and has_transformers_forward(inner)
        return in_file or type(inner) is nn.Conv1d or is_tokenwise(inner)

    named = file in [f"transformers.models.{name}.modeling_{name}" for name in files]
    is_as_written = getattr(stock_forward(module), "__module__", None) == file and "_hf_hook" not in vars(module)
    return named and is_as_written and is_wrapped(module) and all(map(is_stock, module.modules()))


def with_globals(function: Forward, changes: Kwargs) -> Forward:
    """A copy of a function that finds other values under some global names. Its file stays as it is."""
    names = function.__globals__ | changes
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class WithAttributes:
    """Stands in for `self` in a module's forward, with other values under some names. The module stays as it is."""

    def __init__(self, module: nn.Module, **changes: object) -> None:
        vars(self).update(changes, _module=module)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_module"], name)


@not_traced
def run_mixer(module: nn.Module, original: Forward, /, *args: object, **kwargs: object) -> object:
    """The override on a mixer's forward."""
    split, ctx = SPLIT.get(), current_context()
    if isinstance(ctx, HFContext) and ctx.replicated and module in ctx.forward.labels:
        return original(*args, **kwargs | {cache_keyword(module): ctx.mixer_cache(module)})
    if split is None or split.module is not module:
        return original(*args, **kwargs)
    if isinstance(ctx := split.ctx, HFContext) and (states := ctx.mixer_cache(module)) is not None:
        kwargs[cache_keyword(module)] = states
    forward = stock_forward(module)
    if own := {name: x for name, x in vars(module).items() if name in (CONVOLUTION_KERNEL, OWN_DELTA_RULE)}:
        masking = {_MASKING: partial(_mask_any_shard, forward.__globals__[_MASKING])}
        return with_globals(forward, masking)(WithAttributes(module, **_split_functions(split, own)), *args, **kwargs)
    return with_globals(forward, _split_functions(split, forward.__globals__))(module, *args, **kwargs)


def _split_functions(split: Split, names: Mapping[str, Forward]) -> dict[str, Forward]:
    changes: dict[str, Forward] = dict.fromkeys(_FUSED, lambda *args, **kwargs: None)
    forms: dict[str, Forward] = dict.fromkeys((*DELTA_RULES, OWN_DELTA_RULE), _delta_rule)
    forms |= {CONVOLUTION: _convolution} if CONVOLUTION in names else {CONVOLUTION_KERNEL: _convolution_kernel}
    changes |= {name: partial(form, split, names[name]) for name, form in forms.items() if name in names}
    for outer, inner, replacement in (
        ("mamba2_scan_forward", "mamba2_chunk_scan", _mamba2_scan),
        ("mamba_scan_forward", "mamba_selective_scan", _selective_scan),
    ):
        if outer in names:
            scan = partial(replacement, split, names[inner])
            changes[outer] = with_globals(function_behind(names[outer]), {inner: scan})
    return changes


def _convolution(
    split: Split, original: Forward, conv1d: Any, x: Tensor, cache: object, layer_idx: int, **options: object
) -> Tensor:
    compiled, x = split.ctx.compiled, split.real(x, 2)
    if cache is not None:
        tail = last_tokens(compiled, split.sequence, x.mT, conv1d.kernel_size[0]).mT
        original(conv1d, tail, cache, layer_idx, **options)

    def conv(x: Tensor) -> Tensor:
        result: Tensor = original(conv1d, x, None, layer_idx, **options)
        return result

    width = (conv1d.kernel_size[0] - 1) * options.get("dilation", 1) + 1
    return split.filled(causal_conv(Plan(compiled), conv, x, width=width, sequence=split.sequence), 2)


def _mask_any_shard(original: Forward, hidden: Tensor, mask: Tensor | None) -> Tensor:
    """Older releases take a single token for a step of generation, and would leave it unmasked."""
    if mask is not None and mask.shape[1:] == (1,):
        hidden = original(hidden.expand(-1, 2, -1), mask.expand(-1, 2))[:, :1]
    masked: Tensor = original(hidden, mask)
    return masked


def _convolution_kernel(
    split: Split, kernel: Forward | None, x: Tensor, weight: Tensor, bias: Tensor | None, **options: object
) -> Tensor:
    """kernel: None where the causal-conv1d package is not installed."""
    width = weight.shape[1]

    def conv(x: Tensor) -> Tensor:
        if kernel is None:
            return F.silu(F.conv1d(F.pad(x, (width - 1, 0)), weight[:, None], bias, groups=len(weight)))
        result: Tensor = kernel(x, weight, bias, activation=options["activation"])
        return result

    plan = Plan(split.ctx.compiled)
    return split.filled(causal_conv(plan, conv, split.real(x, 2), width=width, sequence=split.sequence), 2)


def _delta_rule(
    split: Split, scan: Forward, q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **options: Any
) -> object:
    tensors = map(split.real, (q, k, v, g, beta))
    out, state = delta_rule(Plan(split.ctx.compiled), scan, *tensors, sequence=split.sequence, **options)
    return split.filled(out), state


def _mamba2_scan(
    split: Split, scan: Forward, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> object:
    x, dt, B, C = map(split.real, (x, dt, B, C))
    result = mamba2_scan(Plan(split.ctx.compiled), scan, x, dt, A, B, C, sequence=split.sequence, **options)
    return (split.filled(result[0]), result[1]) if isinstance(result, tuple) else split.filled(result)


def _selective_scan(
    split: Split, scan: Forward, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *, z: Tensor, **options: Any
) -> object:
    x, dt, B, C, z = (split.real(each, 2) for each in (x, dt, B, C, z))
    result = selective_scan(split.ctx.compiled, split.sequence, scan, x, dt, A, B, C, z=z, **options)
    return (split.filled(result[0], 2), result[1]) if isinstance(result, tuple) else split.filled(result, 2)
