"""Ops that join or pad tensors. Along the split dim each element stays on its rank, so nothing is sent."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.base.torch_internals import Operator
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.rules.views import view
from runtime.sharded_tensor.tensor import ShardedTensor, is_watched, local_part, split, split_dim

aten = torch.ops.aten


@rule("cat stack")
def join(op: Operator, tensors: list[Any], dim: int = 0) -> object:
    tensors = [x for x in tensors if x.shape != (0,)] or tensors
    lead = max((x for x in tensors if split_dim(x) is not None), key=Tensor.numel, default=None)
    if lead is None or any(x.ndim != lead.ndim for x in tensors):
        return NotImplemented
    axis, stacks, context = lead.axis, op is aten.stack.default, lead.context
    dim %= lead.ndim + stacks
    if stacks or dim != axis:
        if any(x.shape[axis] != lead.placement.size for x in tensors):
            return NotImplemented
        local = op([local_part(x, axis, lead.placement) for x in tensors], dim)
        return split(context, local, axis + (stacks and dim <= axis), lead.placement)
    if is_watched(lead) and sum(x.shape[axis] > 0 for x in tensors) > 1:
        context.monitor.mixes()
    placements = [x.placement if split_dim(x) == axis else lead.placement.table.even(x.shape[axis]) for x in tensors]
    joins, key = lead.context.joins, tuple(placements)
    if key not in joins:
        joins[key] = lead.placement.table.of(np.concatenate([each.owner for each in placements]))
    joined = joins[key]
    local = op([local_part(x, axis, each) for x, each in zip(tensors, placements, strict=True)], dim)
    return split(context, local, axis, joined)


@rule("constant_pad_nd")
def pad(op: object, x: Any, amounts: list[int], value: float = 0) -> object:
    if x.axis is None or not x.placement.size:
        return NotImplemented
    amounts, at, placement = list(amounts), 2 * (x.ndim - 1 - x.axis), x.placement
    if any(ends := amounts[at : at + 2]):
        if placement.size + min(ends[0], 0) + min(ends[1], 0) <= 0:
            return NotImplemented
        if is_watched(x):
            x.context.monitor.mixes()
        x = view(aten.slice.Tensor, x, x.axis, max(-ends[0], 0), placement.size + min(ends[1], 0))
        before, after = (max(end, 0) for end in ends)
        placement = x.context.slices.get((x.placement, before + x.placement.size + after, before))
        placement = placement or x.placement.table.of(np.pad(x.placement.owner, (before, after), "edge"))
        amounts[at : at + 2] = (
            placement.count_below(before),
            placement.count - placement.count_below(placement.size - after),
        )
    return split(x.context, F.pad(x.local, amounts, value=value), x.axis, placement)


@rule("slice_backward select_backward")
def unslice(op: Any, x: ShardedTensor, sizes: list[int], dim: int, *span: int) -> object:
    if x.axis is None:
        return NotImplemented
    dim %= len(sizes)
    axis = x.axis + (op is aten.select_backward.default and dim <= x.axis)
    if dim != axis:
        return split(x.context, op(x.local, x.placement.local_shape(sizes, axis), dim, *span), axis, x.placement)
    kept = range(sizes[dim])[slice(*span)]
    amounts = [0, 0] * (x.ndim - 1 - dim) + [kept.start, sizes[dim] - kept.stop]
    return pad(None, x, amounts) if kept.step == 1 else NotImplemented


@rule("repeat")
def repeat(op: Operator, x: ShardedTensor, times: list[int]) -> object:
    if x.axis is None or len(times) < x.ndim:
        return NotImplemented
    axis = x.axis + len(times) - x.ndim
    return split(x.context, op(x.local, times), axis, x.placement.tiled(times[axis]))
