"""Ops along some dims. They are local unless the split dim is among those, where only sums are."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.registry import by_name, rule
from runtime.sharded_tensor.tensor import ShardedTensor, first_split, local_part, split, summed, whole

aten = torch.ops.aten
_DEFAULT_DIMS = {"sort": [-1], "topk": [-1], "glu": [-1], "tril": [-2, -1], "triu": [-2, -1]}


@rule("""sum mean amax amin max min argmax argmin any all prod var var_mean std logsumexp linalg_vector_norm cumsum
    cumprod _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data sort topk flip roll
    gather scatter scatter_add scatter_reduce glu glu_backward tril triu""")
def along_dims(op: Operator, *args: object, **kwargs: object) -> object:
    if (found := first_split(args)) is None:
        return NotImplemented
    (lead, dim), given, name = found, by_name(op, args, kwargs), op_schema(op).name.removesuffix("_")
    listed = given.get("dim", given.get("dims", _DEFAULT_DIMS.get(name)))
    dims = [each % lead.ndim for each in ([listed] if isinstance(listed, int) else listed or range(lead.ndim))]
    placement, context = lead.placement, lead.context
    if dim in dims and name in ("sum", "mean") and not lead.is_complex():
        dtype = given.get("dtype") or (lead.dtype if lead.is_floating_point() else torch.int64)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        term = aten.sum.dim_IntList(lead.local, dims, given.get("keepdim", False), dtype=wide)
        total = summed(context, term / prod(lead.shape[each] for each in dims) if name == "mean" else term)
        return total.to(dtype)
    is_extreme = name in ("amax", "amin") or op in (aten.max.default, aten.min.default)
    if dim in dims and is_extreme and lead.is_floating_point() and lead.numel():
        return _extreme(lead, dims, given.get("keepdim", False), sign=1 if "max" in name else -1)
    tensors = [x for x in args if isinstance(x, Tensor)]
    if dim in dims or any(x.ndim != lead.ndim or x.shape[dim] != placement.size for x in tensors):
        return NotImplemented
    out = op(*[local_part(x, dim, placement) for x in args], **kwargs)
    if op_schema(op).written:
        return out

    def placed(y: Tensor) -> Tensor:
        return split(context, y, dim if y.ndim == lead.ndim else dim - sum(each < dim for each in dims), placement)

    return placed(out) if isinstance(out, Tensor) else tuple(map(placed, out))


def _extreme(x: ShardedTensor, dims: list[int], keepdim: bool, *, sign: int) -> Tensor:
    """A back end's maximum may drop a NaN, so those travel beside the values."""
    none = x.local.new_full([1 if each == x.axis else size for each, size in enumerate(x.local.shape)], -torch.inf)
    own = (x.local * sign if x.placement.count else none).amax(dims, keepdim).to(accum_dtype(x.dtype))
    x.context.monitor.communicates(own.nbytes, mixes=own.numel() > 1)
    value, has_nan = x.context.group.all_reduce(torch.stack([own, own.isnan().to(own.dtype)]), maximum=True)
    return torch.where(has_nan > 0, torch.nan, value * sign).to(x.dtype)


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def norm(op: Operator, *args: Any) -> object:
    backward, found = op_schema(op).name.endswith("backward"), first_split(args)
    if found is None:
        return NotImplemented
    lead, dim = found
    if lead.ndim != args[0].ndim or dim >= lead.ndim - len(args[1 + backward]):
        return NotImplemented
    placement, context = lead.placement, lead.context
    out = op(*[local_part(x, dim, placement) if getattr(x, "ndim", 0) == lead.ndim else whole(x) for x in args])
    if not backward:
        return tuple(split(context, y, dim, placement) for y in out)
    dx, *weights = out
    # Some kernels leave the gradients of the weights unwritten where there is no token.
    weights = [y if y is None else summed(context, y if placement.count else y.zero_()) for y in weights]
    return (dx if dx is None else split(context, dx, dim, placement), *weights)
