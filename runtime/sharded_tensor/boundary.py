"""Differentiable ways between whole tensors, shards and a rank's plain local tensors.

Gradients follow two conventions, and these functions convert between them:

    a shard's gradient        is the true one, as on one device
    a plain local gradient    is the true one times the group's size, as `runtime.attention` and `runtime.gather`
                              give it. The gradient of a weight that met local tensors is then right once averaged
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import called_function, first_order_only, subclasses_off, write_count
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.placement import Placement, redistribute, reduce_scatter_mean
from runtime.sharded_tensor.strides import Order, in_order, order_of
from runtime.sharded_tensor.tensor import (
    ShardedTensor,
    holds_activations,
    is_sharded,
    local_part,
    partial_mean,
    split,
    split_dim,
    whole,
)

Part = tuple[int, Placement] | None
"""A dim and a placement, or None for all of a tensor."""


def distribute(context: ShardContext, x: Tensor, dim: int, placement: Placement) -> ShardedTensor:
    """A split copy of a tensor that all ranks hold whole. A tensor that is split already is returned as it is."""
    if split_dim(x) is not None:
        return x  # type: ignore[return-value]
    with subclasses_off():
        out: ShardedTensor = _Distribute.apply(context, dim, placement, x)
        if not holds_activations(x) and not is_sharded(x):
            out.source = (x, write_count(x))
    return out


def to_local(context: ShardContext, tensors: Sequence[Tensor], parts: Sequence[Part], *, filler: bool = False) -> Any:
    """Plain tensors for code that works on this rank's tokens alone.

    filler: many modules fail on an empty input, so a rank without tokens gets one of zeros.
    """
    with subclasses_off():
        return _ToLocal.apply(context, parts, filler, *tensors)


def from_local(
    context: ShardContext, local: Tensor, dim: int, placement: Placement, order: Order = None, *, attends: bool = False
) -> Tensor:
    """The shard of which `local` is this rank's part. On a rank without tokens it may hold a filler.

    attends: attention made it, so its backward communicates.
    """
    out: Tensor = _FromLocal.apply(context, (dim, placement), order, attends, local)
    return out


def to_whole(x: Tensor) -> Tensor:
    """The plain whole tensor, for code that all ranks run alike. Collective."""
    if not is_sharded(x):
        return x
    with subclasses_off():
        out: Tensor = _ToWhole.apply(x)
    return out


def as_input(x: Tensor) -> Tensor:
    """An argument of a wrapped model. Its gradient leaves the model whole."""
    out: Tensor = _Input.apply(x) if x.requires_grad and torch.is_grad_enabled() else x
    return out


def as_output(context: ShardContext, x: Tensor) -> Tensor:
    """A result of a wrapped model, whole. Its gradient is the mean of those that the ranks' callers give it."""
    if not is_sharded(x) and (x.grad_fn is None or context.group.size == 1):
        return x
    with subclasses_off():
        out: Tensor = _Output.apply(context, x)
        if x.grad_fn is not None and out.grad_fn is not None:
            x.register_hook(partial(_complete_retained_grad, ref(out)))
    return out


def _complete_retained_grad(output: "ref[Tensor]", total: Tensor) -> None:
    """An output is a copy. The gradient that it retains must include what reached the original inside the model."""
    out = output()
    if out is not None and out.retains_grad:
        with torch.no_grad(), subclasses_off():
            total = whole(total, "retain_grad") + vars(out).get("retained_total", 0)
            out.grad, vars(out)["retained_total"] = total.clone(), total


def _moved(x: Any, dim: int, placement: Placement) -> Tensor:
    """`local_part`, for a move that the wrapper asks for, and so is no sign that the model mixes tokens."""
    is_split = isinstance(x, ShardedTensor) and x.axis == dim and x.placement.size == placement.size
    if is_split and not x.placement.matches(placement):
        x.context.monitor.communicates(x.nbytes, mixes=False, op="a change of layout")
        return redistribute(x.local, dim, x.placement, placement)
    local: Tensor = local_part(x, dim, placement)
    return local


def with_filler(local: Tensor, dim: int, size: int = 1) -> Tensor:
    """With tokens of zeros at the end of `dim`, for code that fails on an empty input."""
    return F.pad(local, [0, 0] * (local.ndim - 1 - dim) + [0, size])


class _Distribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: ShardContext, dim: int, placement: Placement, x: Tensor) -> Tensor:
        x = whole(x)
        return split(context, placement.take(x, dim), dim, placement, order_of(x))

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, gradient


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: ShardContext, parts: Sequence[Part], filler: bool, *tensors: Any) -> Any:
        ctx.context, ctx.parts = context, parts
        ctx.homes = [
            x.placement if part and split_dim(x) == part[0] else None for x, part in zip(tensors, parts, strict=True)
        ]
        ctx.set_materialize_grads(False)
        out = []
        for x, part in zip(tensors, parts, strict=True):
            local = whole(x) if part is None else _moved(x, *part)
            out.append(with_filler(local, part[0]) if filler and part and not part[1].count else local.detach())
        ctx.mark_non_differentiable(*(y for y, needed in zip(out, ctx.needs_input_grad[3:], strict=True) if not needed))
        return tuple(out)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        out: list[Tensor | None] = []
        for gradient, part, home in zip(gradients, ctx.parts, ctx.homes, strict=True):
            if gradient is None or part is None:
                out.append(gradient if gradient is None else partial_mean(ctx.context, gradient.clone()))
                continue
            dim, placement = part
            local = gradient if placement.count else gradient.narrow(dim, 0, 0)
            if home is not None and not home.matches(placement):
                local, placement = redistribute(local, dim, placement, home), home
            shard = split(ctx.context, local, dim, placement)
            # Divided only if something other than the next region reads it.
            shard.scaled = shard.local
            out.append(shard)
        return None, None, None, *out


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: ShardContext, part: Any, order: Order, attends: bool, local: Tensor) -> Tensor:
        dim, placement = part
        ctx.context, ctx.part, ctx.attends, ctx.filler = context, part, attends, local.shape[dim] - placement.count
        assert not (ctx.filler and placement.count), f"{list(local.shape)} has not {placement.count} in dim {dim}"
        local = local.detach()
        return split(context, local.narrow(dim, 0, 0) if ctx.filler else local, dim, placement, order)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, placement = ctx.part
        ctx.context.entering_backward(communicates=ctx.attends)
        scaled = getattr(gradient, "scaled", None)
        if scaled is None or (split_dim(gradient), getattr(gradient, "placement", None)) != ctx.part:
            with subclasses_off():
                scaled = _moved(gradient, dim, placement) * ctx.context.group.size
        return None, None, None, None, with_filler(scaled, dim, ctx.filler) if ctx.filler else scaled


def _gathered(x: ShardedTensor) -> Tensor:
    if x.axis is None:
        copy: Tensor = whole(x).clone()
        return copy
    if x.context.monitor.finished:
        x.context.monitor.communicates(0, mixes=False, op="a gather")
    else:
        x.context.monitor.check_in("a gather")
    return in_order(redistribute(x.local, x.axis, x.placement, None), order_of(x))


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        ctx.context, ctx.part = x.context, None if x.axis is None else (x.axis, x.placement)
        return _gathered(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient if ctx.part is None else distribute(ctx.context, gradient, *ctx.part)


class _Input(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return to_whole(gradient)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: ShardContext, x: Any) -> Tensor:
        ctx.context, ctx.part = context, None if split_dim(x) is None else (x.axis, x.placement)
        return _gathered(x) if is_sharded(x) else x.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        context, gradient = ctx.context, whole(gradient)
        context.entering_backward(communicates=True)
        if ctx.part is None:
            return None, whole(partial_mean(context, gradient.clone()), "an output's gradient")
        return None, split(context, reduce_scatter_mean(gradient, *ctx.part), *ctx.part)


class GuardData(TorchFunctionMode):
    """For a caller's code. `plain.data = shard` reaches no subclass, and would leave `plain` without memory."""

    def __torch_function__(self, func: Forward, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if func == _SET_DATA and is_sharded(args[1]) and not is_sharded(args[0]):
            args = (args[0], to_whole(args[1].detach()))
        return called_function(func)(*args, **kwargs or {})


_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
