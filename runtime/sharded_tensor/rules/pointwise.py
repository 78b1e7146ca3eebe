"""Ops that compute each element alone, make new tensors, or draw random numbers."""

from typing import Any

import torch
from torch import Tensor

from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.strides import dense_strides, order_of
from runtime.sharded_tensor.tensor import ShardedTensor, first_split, local_part, split, split_dim, whole

aten = torch.ops.aten


@rule("""<pointwise> _to_copy copy fill zero zeros_like ones_like empty_like full_like masked_fill where floor_divide
    complex polar softplus_backward elu_backward leaky_relu_backward hardtanh_backward hardswish hardswish_backward
    hardsigmoid_backward native_dropout_backward _pin_memory""")
def pointwise(op: Operator, *args: object, **kwargs: object) -> object:
    lead, ndim, writes = None, 0, bool(op_schema(op).written)
    for x in args:
        if isinstance(x, Tensor):
            ndim = max(ndim, x.ndim)
            if split_dim(x) is not None and (lead is None or (not writes and x.numel() > lead.numel())):
                lead = x
    if not isinstance(lead, ShardedTensor) or lead.axis is None or any(isinstance(x, Tensor) for x in kwargs.values()):
        return NotImplemented
    from_end, placement, monitor = lead.ndim - lead.axis, lead.placement, lead.context.monitor
    sized = [x for x in args if isinstance(x, Tensor) and x.ndim >= from_end and x.shape[-from_end] != 1]
    if any(x.shape[-from_end] != placement.size for x in sized):
        return NotImplemented
    if monitor.watches_positions and any(not isinstance(x, ShardedTensor) and x.stride(-from_end) for x in sized):
        monitor.mixes()
    out = op(*[local_part(x, x.ndim - from_end, placement) if isinstance(x, Tensor) else x for x in args], **kwargs)
    if writes:
        return out
    order = None
    if lead.ndim == ndim and kwargs.get("memory_format") != torch.contiguous_format:
        order = order_of(next(x for x in args if isinstance(x, Tensor) and x.shape == lead.shape))
    if isinstance(out, Tensor):
        return split(lead.context, out, ndim - from_end, placement, order)
    return tuple(split(lead.context, each, ndim - from_end, placement, order) for each in out)


@rule("is_same_size")
def is_same_size(op: Operator, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@rule("_conj _neg_view")
def sign_view(op: Operator, x: ShardedTensor) -> object:
    """A shard has no bit for a lazy conjugate or sign, so it is computed at once."""
    physical = aten.conj_physical.default if op is aten._conj.default else aten.neg.default
    return physical(whole(x)) if x.axis is None else pointwise(physical, x)


@rule("is_pinned")
def is_pinned(op: Operator, x: ShardedTensor, *args: object) -> bool:
    return False


@rule("new_zeros new_empty new_ones new_full new_empty_strided")
def new(op: Any, x: ShardedTensor, size: list[int], *args: Any, **kwargs: object) -> object:
    """A tensor with the same tokens is split like `x`, and any other is whole."""
    like, dim, order = torch.empty(0, dtype=x.dtype, device=x.device), x.axis, None
    alike = dim is not None and len(size) == x.ndim > 1 and size[dim] == x.placement.size > 1
    if op is aten.new_empty_strided.default and alike:
        order = tuple(sorted(range(len(size)), key=lambda each: -args[0][each]))
        if alike := dense_strides(size, order) == list(args[0]):
            op, args = aten.new_empty.default, ()
    if dim is None or not alike:
        return op(like, size, *args, **kwargs)
    return split(x.context, op(like, x.placement.local_shape(size, dim), *args, **kwargs), dim, x.placement, order)


@rule("<random> bernoulli uniform_ normal_ exponential_ rand_like randn_like randint_like native_dropout")
def random(op: Operator, *args: object, **kwargs: object) -> object:
    """Each rank draws for its own tokens. With the caller's own generator, all draw the whole tensor."""
    found = first_split(args[:1])
    if found is None or any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
        return NotImplemented
    with found[0].context.rank_stream():
        return pointwise(op, *args, **kwargs)
