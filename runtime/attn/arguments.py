"""Checks on single arguments of `runtime.attention`. They fail on every rank alike."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor, nn

from planner.backend import either
from runtime.kernels.score_mod import Bias, DenseBias, ModuleBias

# The permutation from each order to [batch, tokens, heads, dim]. Each is its own inverse.
ORDERS = {"bhsd": (0, 2, 1, 3), "bshd": (0, 1, 2, 3), "sbhd": (1, 0, 2, 3), "thd": (0, 1, 2, 3)}
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def canonical(label: str, tensor: Tensor, order: str) -> Tensor:
    """As [batch, tokens, heads, dim], in autocast's dtype."""
    if type(tensor).__name__ == "DTensor":
        raise ValueError(f"{label} is a DTensor. Pass its local tensor, {label}.to_local().")
    if not isinstance(tensor, Tensor) or tensor.ndim != len(order):
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is {type(tensor).__name__}"
        raise ValueError(f"{label} {found}, but order={order!r} means a tensor of {len(order)} dims.")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{label} is {tensor.dtype}. Use {either(_DTYPES)}.")
    if not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64:
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor[None] if order == "thd" else tensor.permute(ORDERS[order])


def in_order(tensor: Tensor, order: str) -> Tensor:
    """The inverse of `canonical`."""
    return tensor[0] if order == "thd" else tensor.permute(ORDERS[order])


def read_number(label: str, value: object, wanted: str, fits: Callable[[float], bool] = math.isfinite) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.requires_grad:
            raise ValueError(f"{label} requires grad, but attention gives it none. Multiply q by it, or detach it.")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not (math.isfinite(value) and fits(float(value))):
        raise ValueError(f"{label} is {value!r}. It must be {wanted}.")
    return float(value)


def read_sinks(sinks: Tensor | None, heads: int, device: torch.device) -> Tensor | None:
    if sinks is None:
        return None
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point() or sinks.shape != (heads,):
        raise ValueError(f"sinks is {_described(sinks)}. Pass a float tensor with one logit for each of {heads} heads.")
    return sinks.to(device)


def read_mask(mask: Tensor | None, whole: tuple[int, ...], device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ValueError(f"mask is {_described(mask)}. Pass a bool tensor, True = visible; an additive one is bias=.")
    return _four_dims("mask", mask, whole).to(device)


def read_bias(bias: Tensor | nn.Module | None, whole: tuple[int, ...], device: torch.device) -> Bias | None:
    if bias is None:
        return None
    if isinstance(bias, nn.Module):
        return _module_bias(bias, whole, device)
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise ValueError(f"bias is {_described(bias)}. Pass a float tensor or an nn.Module; a bool one is mask=.")
    return DenseBias((_four_dims("bias", bias, whole).to(device),))


def _module_bias(module: nn.Module, whole: tuple[int, ...], device: torch.device) -> ModuleBias:
    named = dict(module.named_parameters())
    bias = ModuleBias(module, tuple(named), tuple(named.values()), device)
    # Two queries by three keys, so that a transposed result shows.
    queries, keys = min(whole[2], 2), min(whole[3], 3)
    random_state = torch.default_generator.get_state()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        sample = bias.whole(slice(0, queries), slice(0, keys), tuple(tensor.detach() for tensor in bias.tensors))
    label, wanted = f"The bias module {type(module).__name__}", (*whole[:2], queries, keys)
    if not (isinstance(sample, Tensor) and sample.is_floating_point() and sample.ndim > 1 and _fits(sample, wanted)):
        raise ValueError(
            f"{label} returned {_described(sample)} for {queries} queries and {keys} keys. It must return a float "
            f"tensor of [queries, keys], [heads, queries, keys] or [batch, heads, queries, keys], here {list(wanted)}."
        )
    if sample.requires_grad:
        raise ValueError(f"{label} uses a tensor that requires grad and is not its parameter. Register it as one.")
    drops = any(isinstance(m, nn.Dropout) and m.training and m.p for m in module.modules())
    if drops or not torch.equal(random_state, torch.default_generator.get_state()):
        raise ValueError(f"{label} draws random numbers, so backward would see another bias. Pass a dense bias.")
    return bias


def _four_dims(label: str, tensor: Tensor, whole: tuple[int, ...]) -> Tensor:
    if tensor.ndim not in (2, 4):
        raise ValueError(
            f"{label} has {tensor.ndim} dims. Pass [Sq, Sk] or [batch, heads, Sq, Sk]: "
            f"{label}[:, None] for one a row, or {label}[None] for one a head."
        )
    if not _fits(tensor, whole):
        raise ValueError(
            f"{label} has shape {list(tensor.shape)}, which does not broadcast to [batch, heads, Sq, Sk] = "
            f"{list(whole)}. It is indexed by global positions, so do not shard it."
        )
    return tensor[None, None] if tensor.ndim == 2 else tensor


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.ndim <= 4 and all(
        got in (1, want) for got, want in zip(tensor.shape[::-1], shape[::-1], strict=False)
    )


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
