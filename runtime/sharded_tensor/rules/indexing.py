"""Lookups, and reads and writes by index. Where the indices reach into the split dim, they are read on the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.strides import order_of
from runtime.sharded_tensor.tensor import (
    ShardedTensor,
    is_watched,
    local_part,
    split,
    split_dim,
    summed,
    whole,
)

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def check_indices(monitor: Monitor, ids: Tensor, low: int, count: int, table: str, ignored: int | None = None) -> None:
    """A lookup past the end of a table would fail only on the rank that holds the token."""
    values = whole(ids)
    outside = (values < low) | (values >= count)
    if not values.is_meta and len(found := values[outside if ignored is None else outside & (values != ignored)]):
        raise IndexError(f"{monitor.where()} looks up {int(found[0])}, but {table} has {count} entries.")


@rule("embedding")
def embedding(op: Operator, weight: Tensor, ids: Any, *args: object) -> object:
    if split_dim(ids) is None:
        return NotImplemented
    check_indices(ids.context.monitor, ids, 0, len(weight), "the embedding table")
    return split(ids.context, op(whole(weight), ids.local, *args), ids.axis, ids.placement)


@rule("embedding_dense_backward")
def embedding_backward(op: Operator, grad: Any, ids: Any, count: int, padding: int, by_frequency: bool) -> object:
    lead = grad if split_dim(grad) is not None else ids
    if split_dim(lead) in (None, ids.ndim) or by_frequency:
        return NotImplemented
    grad, ids = (local_part(x, lead.axis, lead.placement) for x in (grad, ids))
    return summed(lead.context, op(grad, ids, count, padding, False))


def _integer_block(x: Tensor, indices: list[Any]) -> tuple[int, list[Any]] | None:
    """The first indexed dim and the index tensors, with masks as integers, if those stand side by side."""
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        expanded: list[Any] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                expanded.append(index)
                continue
            if not index.ndim or index.shape != x.shape[len(expanded) :][: index.ndim]:
                return None
            if isinstance(index, ShardedTensor):
                index.context.monitor.mixes(communicates=True)
            expanded += whole(index).nonzero().unbind(1)
        indices = expanded
    at = [dim for dim, index in enumerate(indices) if index is not None]
    return (at[0], indices[at[0] : at[-1] + 1]) if at and at[-1] - at[0] == len(at) - 1 else None


def _local_rows(dim: int, placement: Placement, first: int, block: list[Any]) -> tuple[Placement, list[Any]]:
    """For 1-D indices that reach into the split dim: the placement of the rows they pick, and this rank's indices."""
    block = list(torch.broadcast_tensors(*map(whole, block)))
    picked = placement.table.of(placement.owner[block[dim - first].cpu().numpy()])
    block = [index[picked.index(index.device)] for index in block]
    along = block[dim - first].long() % max(placement.size, 1)
    block[dim - first] = torch.searchsorted(placement.index(along.device), along)
    return picked, [None] * first + block


@rule("index index_select")
def index(op: Operator, x: Any, *args: Any) -> object:
    if not x.ndim:
        return NotImplemented
    indices = args[0] if op is aten.index.Tensor else [None] * (args[0] % x.ndim) + [args[1].reshape(-1)]
    if (found := _integer_block(x, indices)) is None:
        return NotImplemented
    (first, block), take, dim = found, aten.index.Tensor, split_dim(x)
    ndim = max(each.ndim for each in block)
    if dim is not None and first <= dim < first + len(block):
        if ndim != 1:
            return NotImplemented
        if is_watched(x):
            x.context.monitor.mixes()
        picked, local = _local_rows(dim, x.placement, first, block)
        return split(x.context, take(x.local, local), first, picked)
    if dim is not None:
        out = take(x.local, [None] * first + [*map(whole, block)])
        return split(x.context, out, dim if dim < first else dim + ndim - len(block), x.placement)
    if len(block) == 1 and split_dim(ids := block[0]) is not None:
        check_indices(ids.context.monitor, ids, -x.shape[first], x.shape[first], "the table")
        return split(ids.context, take(whole(x), [None] * first + [ids.local]), first + ids.axis, ids.placement)
    return NotImplemented


@rule("index_put _index_put_impl index_add index_copy")
def index_put(op: Operator, x: Any, *args: Any, **kwargs: object) -> object:
    schema = op_schema(op)
    if not x.ndim or kwargs:
        return NotImplemented
    if "put" not in schema.name:
        args = ([None] * (args[0] % x.ndim) + [args[1]], args[2], "add" in schema.name)
    found, values, accumulate = _integer_block(x, args[0]), args[1], len(args) > 2 and args[2]
    if found is None:
        return NotImplemented
    (first, block), put = found, aten.index_put_.default if schema.written else aten.index_put.default
    if any(each.ndim != 1 for each in block):
        return NotImplemented
    rows = max(map(len, block)) if all(map(len, block)) else 0
    values_dim = first - (x.ndim - len(block) + 1 - values.ndim)
    by_row = split_dim(values) == values_dim == first and values.placement.size == rows
    if schema.written and by_row and len(block) == 1 and not (accumulate or x.shared.viewed):
        _follow_values(x, first, block[0], values)
    if split_dim(x) is not None and (schema.written or not by_row or first <= x.axis < first + len(block)):
        context, dim, placement = x.context, x.axis, x.placement
    elif by_row and len(block[0]) == rows:
        context, dim = values.context, first
        ids, owner = whole(block[0]).cpu().numpy(), values.placement.table.even(x.shape[first]).owner.copy()
        owner[ids] = values.placement.owner
        placement = values.placement.table.of(owner)
        if (owner[ids] != values.placement.owner).any():  # Several ranks write one row.
            if not accumulate:
                return NotImplemented
            local = [None] * first + [local_part(each, 0, values.placement) for each in block]
            return summed(context, put(whole(x) * (context.group.index == 0), local, values.local, True))
    else:
        return NotImplemented
    if not first <= dim < first + len(block) or values_dim > first:
        return NotImplemented
    picked, local = _local_rows(dim, placement, first, block)
    out = put(local_part(x, dim, placement), local, local_part(values, values_dim, picked), accumulate)
    return out if schema.written else split(context, out, dim, placement)


def _follow_values(x: ShardedTensor, dim: int, index: Tensor, values: ShardedTensor) -> None:
    """Where a write replaces every row of a new tensor, as when experts undo their sort, no row moves."""
    ids = whole(index).cpu().numpy()
    if values.shape == x.shape and np.array_equal(np.sort(ids), np.arange(x.shape[dim])):
        placement = values.placement.table.of(values.placement.owner[np.argsort(ids)])
        blank = split(x.context, values.local.new_empty(values.local.shape, dtype=x.dtype), dim, placement, order_of(x))
        x._local, x.scaled, x.axis, x.placement, x.shared = blank.local, None, dim, placement, blank.shared


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def nll_loss(op: Operator, *args: Any) -> object:
    """It looks up each target's log-probability, so cross-entropy never gathers its logits."""
    backward = op_schema(op).name.endswith("backward")
    x, target, weight, reduction, ignored, *total_weight = args[backward:]
    if split_dim(x) in (None, 1) or x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        return NotImplemented
    dim, placement, context = max(x.axis - 1, 0), x.placement, x.context
    if not backward:
        check_indices(context.monitor, target, 0, x.shape[1], "the vocabulary", ignored)
    operands = (x.local.contiguous(), local_part(target, dim, placement).contiguous(), whole(weight))
    if backward:
        grad = local_part(args[0], dim, placement) if reduction == _NONE else whole(args[0])
        return split(context, op(grad, *operands, reduction, ignored, whole(total_weight[0])), x.axis, placement)
    loss, count = op(*operands, reduction and _SUM, ignored)
    if reduction == _NONE:
        return split(context, loss, dim, placement), count
    loss, count = whole(summed(context, loss)), whole(summed(context, count))
    loss = loss / count if reduction == _MEAN else loss
    if reduction == _MEAN and not context.monitor.finished:
        context.monitor.mean_losses.append((loss, count))
    return loss, count
