"""Rules for the operations that only rearrange a tensor."""

from typing import Any

import torch
from torch import Tensor

from runtime.adapters.module.op_call import Call, NeedsWholeError, mapped
from runtime.adapters.module.op_rules import aligned, check_indices, leader, ndim, other_dims
from runtime.adapters.module.sharded_tensor import Shard, local, placed, split, whole_shape


def _outline(x: Tensor) -> Tensor:
    """A tensor of the whole shape with no data, on which torch works out shapes and raises its own errors."""
    return torch.empty(whole_shape(x), dtype=local(x).dtype, device="meta")


def reshape(call: Call) -> Any:
    x = call.get(0, "input")
    if not isinstance(x, Shard):
        return call.on(x, *mapped(_outline, call.args[1:]), **call.kwargs).raw()
    if isinstance(call.get(1, "dtype"), torch.dtype):
        other_dims(x, -1)
        return call.giving(x.place)
    call.refuse_in_watcher()
    shape = call.changed(_outline).raw().shape
    place = x.place.reshaped(whole_shape(x), shape) if shape.numel() else None
    if place is None:
        raise NeedsWholeError
    # `view` would refuse or allow by the strides of the shard, which may differ from rank to rank.
    return placed(local(x).reshape(*shape[: place.dim], place.held, *shape[place.dim + 1 :]), place)


def permute(call: Call) -> Any:
    x = call.first
    # Each dim has a stride of its own, by which the tokens' dim is found again.
    marked = torch.empty([2] * ndim(x), device="meta")
    strides = call.changed(lambda _: marked).raw().stride()
    return call.giving(x.place.at(strides.index(marked.stride(x.place.dim))))


def expand(call: Call) -> Any:
    x = call.args[0]
    shape = call.changed(_outline).raw().shape
    if not isinstance(x, Shard):
        return x.expand(shape)
    place = x.place.at(x.place.dim + len(shape) - ndim(x))
    if shape[place.dim] != place.size:
        raise NeedsWholeError
    return placed(local(x).expand(*shape[: place.dim], -1, *shape[place.dim + 1 :]), place)


def repeat(call: Call) -> Any:
    x, shape = call.first, call.changed(_outline).raw().shape
    place = x.place.at(x.place.dim + len(shape) - ndim(x))
    if shape[place.dim] != place.size:
        raise NeedsWholeError
    return call.giving(place)


def join(call: Call) -> Any:
    """cat and stack."""
    lead, stacks = leader(call), call.name == "stack"
    parts, dim = call.get(0, "tensors"), call.get(1, "dim", "axis", default=0) % (ndim(lead) + stacks)
    place = lead.place
    if any(ndim(x) != ndim(lead) or whole_shape(x)[place.dim] != place.size for x in parts):
        raise NeedsWholeError
    if dim == place.dim and not stacks:
        raise NeedsWholeError
    joined = call.on([split(x, place) for x in parts], dim)
    return joined.giving(place.at(place.dim + (stacks and dim <= place.dim)))


def getitem(call: Call) -> Any:
    x, index = call.args
    if isinstance(x, Shard):
        return _basic(x, index)
    if not isinstance(index, Shard) or local(index).dtype not in (torch.int32, torch.int64):
        raise NeedsWholeError
    check_indices(index, -len(x), len(x), "the table")
    return call.giving(index.place)


def setitem(call: Call) -> None:
    x, index, value = call.args
    if not isinstance(x, Shard):
        raise NeedsWholeError
    part = _basic(x, index)
    local(part)[...] = local(aligned(value, part, call.name)) if isinstance(value, Tensor) else value


def _basic(x: Shard, index: Any) -> Shard:
    """Index by numbers and slices that leave every token in."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        raise NeedsWholeError
    spare = [slice(None)] * (ndim(x) - sum(item is not None and item is not ... for item in items))
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = spare
    at = [position for position, item in enumerate(items) if item is not None][x.place.dim]
    if not isinstance(items[at], slice) or items[at].indices(x.place.size) != (0, x.place.size, 1):
        raise NeedsWholeError
    items[at] = slice(None)
    return placed(local(x)[tuple(items)], x.place.at(sum(not isinstance(item, int) for item in items[:at])))
