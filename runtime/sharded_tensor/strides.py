"""Strides of whole tensors. They never come from a rank's own part, since `reshape` and `matmul` choose ops by them."""

from collections.abc import Sequence

from torch import Tensor

Order = tuple[int, ...] | None
"""The dims from the outermost in memory to the innermost. None is the usual order."""


def dense_strides(shape: Sequence[int], order: Order = None) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * (shape[dim] or 1)
    return strides


def order_of(x: Tensor) -> Order:
    if x.is_contiguous() or 0 in (strides := x.stride()):
        return None
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def in_order(x: Tensor, order: Order) -> Tensor:
    """`x`, or a copy of it, dense in that order."""
    if order is None:
        return x.contiguous()
    if x.permute(order).is_contiguous():
        return x
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order)).copy_(x)
