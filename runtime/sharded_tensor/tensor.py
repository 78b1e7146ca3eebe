"""The sharded tensor, its dispatch, and what happens to an op that has no rule."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import (
    Operator,
    accumulating_leaf,
    called_function,
    in_backward,
    is_flex_attention,
    subclasses_off,
    wait_for_op,
    wrapper_tensor,
    write_count,
)
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.placement import Placement, redistribute
from runtime.sharded_tensor.registry import Entry, by_name, lookup
from runtime.sharded_tensor.strides import Order, dense_strides, in_order, order_of

_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
_READ_AN_OPERAND = (torch.tensor_split, Tensor.tensor_split)
_STORING = frozenset({"detach", "clone", "copy_", "add", "add_", "new_empty_strided"})


class Storage:
    """What all views of one tensor share.

    root: the local tensor, split dim, placement, shape and strides of the tensor that they are views of.
    writes: counts the changes in place. unreduced: the value is the mean of the ranks' local tensors.
    """

    __slots__ = ("root", "unreduced", "viewed", "writes")

    def __init__(self, root: Args, unreduced: bool = False) -> None:
        self.root, self.unreduced, self.writes, self.viewed = root, unreduced, 0, False


class Gathered:
    """The whole copy of a shard, made when one of its lazy views is first read, and again after a write."""

    def __init__(self, base: "ShardedTensor", op: str) -> None:
        self.base, self.op = base, op
        self._copy: Tensor | None = None
        self._writes = -1

    def read(self) -> Tensor:
        if self._copy is None or self._writes != self.base.shared.writes:
            self._copy, self._writes = whole(self.base, self.op), self.base.shared.writes
        return self._copy


class ShardedTensor(Tensor):
    """Has the shape, strides and values of the one-device tensor. It is stored in one of three ways.

    split       `axis` is a dim, and `local` holds the indices of it that `placement` gives this rank
    partial     `local` has the whole shape, and the value is the mean over the ranks while `shared.unreduced` is set.
                Gradients of weights stay so, since they are averaged after backward anyway
    lazy view   `lazy` is a gathered base and the view ops on it, for a view that no rank can take alone

    Reading its values, as `item()` does, is collective. Printing it is not.
    """

    axis: int | None
    placement: Placement
    shared: Storage
    context: ShardContext
    lazy: tuple[Gathered, tuple[Callable[[Tensor], Tensor], ...]] | None = None
    # The whole tensor that integers were cut from, and its write count then. They need no gather while it holds.
    source: tuple[Tensor, int] | None = None
    # `local` times the group's size, as a region's backward leaves it and as the next one takes it.
    scaled: Tensor | None = None
    # The module that was running when it was made.
    origin: str | None = None
    _local: Tensor

    @property
    def local(self) -> Tensor:
        if self.scaled is not None:
            self._local, self.scaled = self.scaled / self.context.group.size, None
            self.shared.root = (self._local, *self.shared.root[1:])
        return self._local

    @classmethod
    def __torch_function__(cls, func: Forward, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if len(types) > 1 and any(map(_rewrites_calls, types)):
            return NotImplemented
        func = called_function(func)
        with subclasses_off():
            if func in _ATTENTION or is_flex_attention(func):
                shard = _shards(args, kwargs or {})[0]
                if (out := shard.context.attention_function(func, args, kwargs or {})) is not NotImplemented:
                    return out
            if kwargs and kwargs.get("out") is not None:
                needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((args, kwargs)))
                if not needs_gradient:
                    return _with_out(func, args, kwargs)
            if func in _READ_AN_OPERAND:
                args = (args[0], *map(whole, args[1:]))
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        with subclasses_off():
            return _dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        if self.axis is None:
            return f"ShardedTensor({list(self.shape)}, {self.dtype})"
        return f"ShardedTensor({list(self.shape)}, split along dim {self.axis}, local={self.local!r})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.item(), spec)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> Any:
        return whole(self, "pickle").__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return whole(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        copy = whole(self, "numpy")
        self.context.monitor.lend(copy)
        array = copy.numpy(force=force)
        array.flags.writeable = False  # A write would reach only the gathered copy.
        return array

    def _refuse(self, what: str) -> NoReturn:
        monitor = self.context.monitor
        raise ValueError(
            f"{monitor.where()} calls {what} on a shard, whose memory holds only this rank's tokens. "
            f"{monitor.local_advice()} If it mixes them, name it in sequences.{monitor.sequence}.gather."
        )

    def data_ptr(self) -> NoReturn:
        self._refuse("data_ptr")

    def const_data_ptr(self) -> NoReturn:
        self._refuse("const_data_ptr")

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        self._refuse("__dlpack__")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape or value.dtype != self.dtype:
            self._refuse("`.data =` with another shape or dtype")
        self.detach().copy_(value.detach())


def _rewrites_calls(cls: Any) -> bool:
    """A quantised weight, or torch's `CausalBias`, turns a call into other calls. Those then reach the shard."""
    own = getattr(cls.__torch_function__, "__func__", None)
    return cls.__module__.partition(".")[0] != "runtime" and own not in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]


def is_sharded(x: object) -> TypeGuard[ShardedTensor]:
    return isinstance(x, ShardedTensor)


def split_dim(x: object) -> int | None:
    """The dim along which a value is split, or None for all that is not a split tensor."""
    return x.axis if isinstance(x, ShardedTensor) else None


def first_split(values: Sequence[object]) -> tuple[ShardedTensor, int] | None:
    return next(((x, x.axis) for x in values if isinstance(x, ShardedTensor) and x.axis is not None), None)


def split(context: ShardContext, local: Tensor, dim: int, placement: Placement, order: Order = None) -> ShardedTensor:
    """A new split tensor from this rank's part of it."""
    shape = [*local.shape]
    assert shape[dim] == placement.count, f"{shape} does not have this rank's {placement.count} indices in dim {dim}"
    shape[dim] = placement.size
    local, strides = in_order(local, order), dense_strides(shape, order)
    x = wrapper_tensor(ShardedTensor, shape, strides, 0, local.dtype, local.device)
    x._local, x.axis, x.placement, x.context = local, dim, placement, context
    x.shared = Storage((local, dim, placement, shape, strides))
    x.origin = context.monitor.modules[-1] if context.monitor.modules else None
    return x


def view_of(
    base: ShardedTensor, like: Tensor, local: Any, dim: int | None = None, placement: Any = None
) -> ShardedTensor:
    """A view that shares the storage of `base`, and has the shape, strides and dtype of `like`."""
    x = wrapper_tensor(ShardedTensor, like.shape, like.stride(), int(like.storage_offset()), like.dtype, base.device)
    x._local, x.axis, x.placement, x.context, x.shared = local, dim, placement, base.context, base.shared
    x.origin, base.shared.viewed = base.origin, True
    return x


def partial_mean(context: ShardContext, local: Tensor) -> ShardedTensor:
    """The mean of `local` over the ranks, taken when something reads it. `local` must not be used elsewhere."""
    local = local.contiguous()
    strides = dense_strides(local.shape)
    x = wrapper_tensor(ShardedTensor, local.shape, strides, 0, local.dtype, local.device)
    x._local, x.axis, x.context = local, None, context
    x.shared = Storage((local, None, None, local.shape, strides), unreduced=True)
    return x


def is_unreduced(x: object) -> TypeGuard[ShardedTensor]:
    return isinstance(x, ShardedTensor) and x.shared.unreduced


def summed(context: ShardContext, term: Tensor) -> Tensor:
    """The sum of a new tensor over the ranks. Backward puts the all-reduce off until something reads the value."""
    if term.is_floating_point() and in_backward() and not torch.is_grad_enabled():
        return partial_mean(context, term.mul_(context.group.size))
    context.monitor.communicates(term.nbytes, mixes=term.is_floating_point() and term.ndim > 0)
    wide = accum_dtype(term.dtype) if term.is_floating_point() else term.dtype
    return context.group.all_reduce(term.to(wide)).to(term.dtype)


def whole(x: Any, op: str | None = None) -> Any:
    """The plain one-device tensor, without a gradient. Collective for a shard. Any other value is returned as it is."""
    if not isinstance(x, ShardedTensor):
        return x
    if x.lazy is not None:
        value = x.lazy[0].read()
        for view in x.lazy[1]:
            value = view(value)
        return value
    group, monitor = x.context.group, x.context.monitor
    if x.axis is None:
        if x.shared.unreduced:
            root = x.shared.root[0]
            monitor.communicates(root.nbytes, mixes=False, op=op)
            root.copy_(group.all_reduce(root.to(accum_dtype(root.dtype))).div_(group.size))
            x.shared.unreduced = False
        return x.local
    if x.source is not None and not x.shared.writes and write_count(x.source[0]) == x.source[1]:
        return x.source[0].clone()
    monitor.origin = x.origin or monitor.origin
    monitor.communicates(x.nbytes, mixes=holds_activations(x), op=op)
    return in_order(redistribute(x.local, x.axis, x.placement, None), order_of(x))


def holds_activations(x: Tensor) -> bool:
    """Integers are ids, positions and masks, which are cheap to gather and are the model's to mix."""
    return x.dtype.is_floating_point or x.dtype.is_complex


def is_watched(x: ShardedTensor) -> bool:
    """Whether the monitor is to hear of an op that combines this tensor's tokens."""
    return holds_activations(x) or x.context.monitor.watches_integers


def local_part(x: object, dim: int, placement: Placement) -> Any:
    """This rank's part of any operand under a placement. One that broadcasts along `dim` stays whole."""
    if isinstance(x, ShardedTensor):
        if x.axis == dim and x.placement.matches(placement):
            return x.local
        if x.axis == dim and x.placement.size == placement.size:
            x.context.monitor.communicates(x.nbytes, mixes=is_watched(x))
            return redistribute(x.local, dim, x.placement, placement)
        x = whole(x)
    if not isinstance(x, Tensor) or dim < 0 or x.shape[dim] != placement.size:
        return x
    if x.stride(dim) == 0 and placement.size:
        return x.narrow(dim, 0, placement.count)
    return placement.take(x, dim)


def _dispatch(op: Operator, args: Args, kwargs: dict[str, object]) -> object:
    entry = lookup(op)
    schema = entry.schema
    if schema.composite:
        return op.decompose(*args, **kwargs)
    first = args[0] if args and isinstance(args[0], ShardedTensor) else _shards(args, kwargs)[0]
    monitor = first.context.monitor
    monitor.op, monitor.origin = entry.spoken, first.origin or monitor.origin
    if first.axis is not None:
        monitor.sequence = first.placement.table.sequence
    leaf = accumulating_leaf() if schema.name in _STORING else None
    if leaf is not None and (out := _store_gradient(op, entry, leaf, args, kwargs)) is not NotImplemented:
        return out
    if entry.linear_rule is not None and (out := entry.linear_rule(op, *args, **kwargs)) is not NotImplemented:
        return out
    if entry.rule is not None and (not schema.written or split_dim(args[0]) is not None):
        out = entry.rule(op, *args, **kwargs)
        if out is not NotImplemented:
            if not schema.written:
                return out
            target = args[0]
            if isinstance(out, ShardedTensor) and not out.local.is_set_to(target.local):  # The rule wrote to a copy.
                target.local.copy_(local_part(out, target.axis, target.placement))
            target.shared.writes += 1
            return target
    return _run_whole(op, entry, args, kwargs)


def _shards(args: tuple[object, ...], kwargs: dict[str, object]) -> list[ShardedTensor]:
    return [x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor)]


def _store_gradient(op: Operator, entry: Entry, leaf: Tensor, args: Args, kwargs: Kwargs) -> object:
    """A leaf's `.grad` is a plain tensor. Where it will be averaged over the ranks, a partial mean goes in as it is."""
    gradient = args[1] if entry.schema.name in ("add", "add_", "copy_") else args[0]
    if is_sharded(leaf) or not isinstance(gradient, ShardedTensor) or gradient.shape != leaf.shape:
        return NotImplemented
    if args[0] is not gradient and is_sharded(args[0]):  # A hook of the leaf is at work, and not autograd.
        return NotImplemented
    if entry.schema.name == "new_empty_strided":
        return op(leaf, *args[1:], **kwargs)
    as_it_is = gradient.shared.unreduced and gradient.context.is_averaged(leaf)
    plain = gradient.local if as_it_is else whole(gradient)
    return op(*(plain if x is gradient else whole(x) for x in args), **kwargs)


def _run_whole(op: Operator, entry: Entry, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Gather the operands, run the op as one device would, and split large results again."""
    shards = _shards(args, kwargs)
    given = by_name(op, args, kwargs)
    written = list(tensors_in([given.get(name) for name in entry.schema.written]))
    is_collective = entry.schema.namespace == "c10d"
    if is_collective:  # Their schemas do not say what they write.
        written = [*shards]
    if torch.Tag.inplace_view in op.tags and any(map(is_sharded, written)):
        raise ValueError(
            f"{shards[0].context.monitor.where()} calls {entry.schema.name}, which changes the shape of a shard in "
            f"place. Use the form without an underscore. {shards[0].context.monitor.local_advice()}"
        )
    copies = {key: whole(x) for key, x in {id(x): x for x in shards}.items()}
    plain_args, plain_kwargs = map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
    out = op(*plain_args, **plain_kwargs)
    if is_collective:
        wait_for_op(out)
    if (monitor := shards[0].context.monitor).watches_integers and any(y.ndim for y in tensors_in(out)):
        monitor.mixes()
    if written:
        for x in filter(is_sharded, written):
            _write_back(x, copies[id(x)])
        originals = {id(copies[id(x)]): x for x in filter(is_sharded, written)}
        return map_tensors(lambda y: originals.get(id(y), y), out)
    if (found := first_split(shards)) is None:
        return out
    lead, dim = found

    def split_again(y: Tensor) -> Tensor:
        alike = y.ndim == lead.ndim > 1 and y.shape[dim] == lead.placement.size > 1
        if not (alike and holds_activations(y) and y.layout == torch.strided):
            return y
        return split(lead.context, lead.placement.take(y, dim), dim, lead.placement, order_of(y))

    return map_tensors(split_again, out)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _with_out(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Several of torch's composite ops resize `out=`, or skip it, where an operand is a subclass."""
    shards = {id(x): x for x in _shards(args, kwargs)}
    copies = {key: whole(x, getattr(function, "__name__", None)) for key, x in shards.items()}
    plain_args, plain_kwargs = map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
    before = {key: copy.clone() for key, copy in copies.items()}
    result = function(*plain_args, **plain_kwargs)
    # An op may write to other operands too, as a batch norm does to its statistics.
    for x in (x for key, x in shards.items() if not _is_same(copies[key], before[key])):
        _write_back(x, copies[id(x)])
        torch.autograd.graph.increment_version(x)
    originals = {id(copy): shards[key] for key, copy in copies.items()}
    return map_tensors(lambda y: originals.get(id(y), y), result)


def _write_back(x: ShardedTensor, copy: Tensor) -> None:
    if copy.shape != x.shape:
        x._refuse("an op that resizes its `out=`")
    base, copy = (x, copy) if x.lazy is None else (x.lazy[0].base, x.lazy[0].read())
    if base.axis is not None:
        base.local.copy_(local_part(copy, base.axis, base.placement))
    x.shared.writes += 1
