"""Matrix products and convolutions."""

from typing import Any

import torch
from torch import Tensor

from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.boundary import with_filler
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.tensor import first_split, local_part, split, split_dim, summed, whole

aten = torch.ops.aten


@rule("mm bmm addmm baddbmm _grouped_mm")
def matmul(op: Operator, *args: Any, **kwargs: object) -> object:
    name = op_schema(op).name
    biased, grouped = "add" in name, name == "_grouped_mm"
    bias, (a, b, *rest) = args[:biased], args[biased:]
    left, right = (None if split_dim(x) is None else x.axis - x.ndim for x in (a, b))
    if grouped:
        by_rows, over_rows = (left, b.ndim) == (-2, 3), b.ndim == 2 and (left == -1 or right == -2)
        if a.ndim != 2 or not (by_rows or over_rows) or len(rest) != 1 or any(x is not None for x in kwargs.values()):
            return NotImplemented
    # The split dims of a, b and the result, counted from the end. A result with none is a sum over the ranks.
    dims: tuple[int | None, int | None, int | None]
    if left in (-2, -3):
        lead, dims = a, (left, -3 if left == -3 else None, left)
    elif right in (-1, -3) and (left is None or b.numel() > a.numel()) and not grouped:
        lead, dims = b, (-3 if right == -3 else None, right, right)
    elif (left == -1 or right == -2) and not biased:
        lead, dims = a if left == -1 else b, (-1, -2, None)
    else:
        return NotImplemented
    placement = lead.placement
    a, b = (
        whole(x) if dim is None else local_part(x, x.ndim + dim, placement)
        for x, dim in zip((a, b), dims, strict=False)
    )
    if grouped:  # A rank's rows ascend, so they are still sorted by group.
        rest[0] = torch.searchsorted(placement.index(a.device), whole(rest[0]).long()).int()
    if dims[2] is None:
        return summed(lead.context, op(a, b, *rest, **kwargs))
    out = op(*(local_part(x, x.ndim + dims[2], placement) for x in bias), a, b, *rest, **kwargs)
    return split(lead.context, out, out.ndim + dims[2], placement)


@rule("convolution convolution_backward")
def convolution(op: Operator, *args: Any) -> object:
    """Local over rows, and over a dim along which the kernel is one element wide."""
    backward = op is aten.convolution_backward.default
    activations, (weight, bias, stride, padding, *options) = args[: 1 + backward], args[1 + backward :]
    if (found := first_split(activations)) is None:
        return NotImplemented
    lead, dim = found
    placement, context, transposed = lead.placement, lead.context, options[1]

    def along(values: list[int]) -> int:
        return values[min(dim - 2, len(values) - 1)]

    if dim == 1 or (dim > 1 and (transposed or (weight.shape[dim], along(stride), along(padding)) != (1, 1, 0))):
        return NotImplemented

    def nonempty(x: Tensor) -> Tensor:
        local: Tensor = local_part(x, dim, placement)
        return local if placement.count else with_filler(local, dim)

    def placed(y: Tensor) -> Tensor:
        return split(context, y.narrow(dim, 0, placement.count), dim, placement)

    out = op(*map(nonempty, activations), whole(weight), whole(bias), stride, padding, *options)
    if not backward:
        return placed(out)
    return out[0] if out[0] is None else placed(out[0]), *(y if y is None else summed(context, y) for y in out[1:])
