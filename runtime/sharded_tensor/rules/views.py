"""Views. One that keeps each rank's elements along one dim is local, and any other is gathered when it is read."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.base.patching import Args
from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.tensor import Gathered, ShardedTensor, view_of, whole

aten = torch.ops.aten
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")


class _LocalView(NamedTuple):
    op: Any
    args: Args
    dim: int
    placement: Placement


@rule("<view> _unsafe_view")
def view(op: Any, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    if torch.is_inference_mode_enabled() and not x.is_inference():
        with torch.inference_mode(False):  # A view of a normal tensor is one too.
            return view(op, x, *args, **kwargs)
    name, dim = op_schema(op).name, x.axis
    args = tuple(tuple(each) if isinstance(each, list) else each for each in args)
    if name == "as_strided":
        return _strided(x, *args, **kwargs)
    if dim is None:
        like = op(_outline(x), *args, **kwargs)
        if x.lazy is None:
            return view_of(x, like, op(x.local, *args, **kwargs))
        return _lazy(x, like, partial(_replay, op, args))
    key = (op, x.shape, x.stride(), x.storage_offset(), x.dtype, dim, args, x.context.lengths)
    like, local = x.placement.cached(key, lambda: _plan(op, x, dim, args))
    if local is not None:
        if name == "slice" and local.placement is not x.placement:
            start = (like.storage_offset() - x.storage_offset()) // max(x.stride(dim), 1)
            x.context.slices[local.placement, x.placement.size, start] = x.placement
        return view_of(x, like, local.op(x.local, *local.args), local.dim, local.placement)
    if name == "select":
        # Only the one index is gathered, and not the tensor.
        index = args[1] % x.placement.size
        x, args = view(aten.slice.Tensor, x, dim, index, index + 1), (dim, 0)  # type: ignore[assignment]
    return _lazy(x, like, partial(_replay, op, args))


def _outline(x: Tensor) -> Tensor:
    """A tensor with the same shape and strides and no data, on which torch works out a view, or raises its error."""
    return torch.empty(1 << 48, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())


def _plan(op: Operator, x: ShardedTensor, dim: int, args: Args) -> tuple[Tensor, _LocalView | None]:
    like, name, placement = op(_outline(x), *args), op_schema(op).name, x.placement
    same_dims = name in ("view", "view_as_complex") and like.dtype != x.dtype and dim < x.ndim - 1
    if name in ("detach", "alias", "view_as_real") or same_dims:
        return like, _LocalView(op, args, dim, placement)
    if name in ("permute", "transpose", "t"):
        marked = op(torch.empty([2 if each == dim else 1 for each in range(x.ndim)], device="meta"), *args)
        return like, _LocalView(op, args, marked.shape.index(2), placement)
    if name in _RESHAPES and like.dtype == x.dtype:
        found = placement.reshaped(x.shape, dim, like.shape, x.context.lengths)
        return like, found and _LocalView(aten.view.default, (found[1].local_shape(like.shape, found[0]),), *found)
    if name == "expand" and like.shape[at := dim + like.ndim - x.ndim] == placement.size:
        return like, _LocalView(op, (placement.local_shape(like.shape, at),), at, placement)
    if name in ("slice", "select", "unfold") and (along := args[0] % x.ndim if args else 0) != dim:
        return like, _LocalView(op, args, dim - (name == "select" and along < dim), placement)
    if name == "slice" and (span := range(placement.size)[slice(*(*args[1:], None, None)[:3])]).step == 1:
        start, stop = span.start, span.start + len(span)
        bounds = (dim, placement.count_below(start), placement.count_below(stop))
        return like, _LocalView(op, bounds, dim, placement.sliced(start, stop))
    return like, None


def _replay(op: Operator, args: tuple[object, ...], x: Tensor) -> Any:
    return aten.view.default(x, args[0]) if op is aten._reshape_alias.default else op(x, *args)


def _lazy(x: ShardedTensor, like: Tensor, step: Callable[[Tensor], Tensor]) -> ShardedTensor:
    gathered, steps = x.lazy or (Gathered(x, x.context.monitor.op), ())
    out = view_of(x, like, None)
    out.lazy = (gathered, (*steps, step))
    return out


def _strided(x: ShardedTensor, size: Any, stride: Any, offset: int | None = None) -> ShardedTensor:
    """It addresses the storage, so it is a view of the tensor that owns that."""
    offset = int(x.storage_offset()) if offset is None else offset
    if x.lazy is None:
        whole(x) if x.axis is None else x.local
    local, dim, placement, shape, strides = x.shared.root
    like = torch.empty_strided(shape, strides, dtype=local.dtype, device="meta")
    root = view_of(x, like, local, dim, placement)
    return _lazy(root, like.as_strided(size, stride, offset), lambda base: base.as_strided(size, stride, offset))


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def pieces(op: Operator, x: ShardedTensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    sizes = [part.shape[dim] for part in op(_outline(x), sizes, dim)]
    return [view(aten.slice.Tensor, x, dim, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@rule("unbind")
def unbind(op: Operator, x: ShardedTensor, dim: int = 0) -> list[Tensor]:
    if x.axis != dim % x.ndim:
        return [view(aten.select.int, x, dim, index) for index in range(x.shape[dim])]
    base = _lazy(x, _outline(x), lambda gathered: gathered)  # One gather serves them all.
    return [view(aten.select.int, base, dim, index) for index in range(x.shape[dim])]
