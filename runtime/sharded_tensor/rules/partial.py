"""Linear ops on a mean over the ranks that has not been taken yet. It stays pending through them."""

from typing import Any

import torch
from torch import Tensor

from runtime.base.torch_internals import Operator, in_backward, op_schema
from runtime.sharded_tensor.registry import LINEAR_RULES, rule
from runtime.sharded_tensor.tensor import first_split, is_sharded, is_unreduced, partial_mean, split_dim, whole


@rule("_to_copy clone neg sum mul div slice_backward select_backward", LINEAR_RULES)
def linear_in_first(op: Operator, x: object, *args: object, **kwargs: Any) -> object:
    if not is_unreduced(x) or any(map(is_sharded, args)) or kwargs.get("rounding_mode"):
        return NotImplemented
    if not (kwargs.get("dtype") or x.dtype).is_floating_point:
        return NotImplemented
    return partial_mean(x.context, op(x.local, *args, **kwargs))


@rule("add add_", LINEAR_RULES)
def add(op: Operator, a: Any, b: object, *args: object, **kwargs: object) -> object:
    """A plain tensor is its own mean. So is the gradient that a region gives a weight, though it differs by rank."""
    in_place = bool(op_schema(op).written)
    if not isinstance(b, Tensor):
        return NotImplemented
    if (found := first_split((a, b))) is not None:
        # Such a gradient cannot be cut, so the weight's other one is gathered.
        sums_gradients = (
            not (in_place or torch.is_grad_enabled() or (is_sharded(a) and is_sharded(b))) and in_backward()
        )
        if sums_gradients and a.shape == b.shape and found[0].context.is_weight_shape(a.shape):
            return op(whole(a), whole(b), *args, **kwargs)
        return NotImplemented
    if not (is_unreduced(a) or (is_unreduced(b) and not in_place)):
        return NotImplemented
    context = next(filter(is_unreduced, (a, b))).context
    out = op(*(x.local if is_unreduced(x) else whole(x) for x in (a, b)), *args, **kwargs)
    return a if in_place else partial_mean(context, out)


@rule("cat stack", LINEAR_RULES)
def join(op: Operator, tensors: list[object], *args: object) -> object:
    lead = next(filter(is_unreduced, tensors), None)
    if lead is None or any(split_dim(x) is not None for x in tensors):
        return NotImplemented
    return partial_mean(lead.context, op([x.local if is_unreduced(x) else whole(x) for x in tensors], *args))
