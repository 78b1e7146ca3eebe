"""A tensor whose values are computed when something first reads them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runtime.base.patching import Args, Kwargs
from runtime.base.torch_internals import Operator, no_torch_function, wrapper_tensor
from runtime.base.trees import map_tensors
from runtime.sharded_tensor.strides import dense_strides

aten = torch.ops.aten


class Deferred(Tensor):
    """Autograd treats it as any tensor. Trainers detach and cast every output, so those two ops read nothing."""

    __torch_function__ = no_torch_function()
    read: Callable[[], Tensor]
    best: Callable[[], Tensor] | None
    """The argmax over the last dim, where that can be had without all values. Trainers log an accuracy from it."""

    @staticmethod
    def of(
        make: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        best: Callable[[], Tensor] | None = None,
    ) -> "Deferred":
        x = wrapper_tensor(Deferred, shape, dense_strides(shape), 0, dtype, device)
        x.read = read = cache(lambda: make().to(dtype).contiguous())
        # Once the values exist, they may have been changed in place.
        x.best = best and (lambda: read().argmax(-1) if read.cache_info().currsize else best())
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        x, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(x, Deferred) and op in (aten.detach.default, aten.alias.default):
            return Deferred.of(x.read, x.shape, x.dtype, x.device, x.best)
        if isinstance(x, Deferred) and op is aten._to_copy.default and kwargs.keys() == {"dtype"}:
            is_exact = torch.promote_types(x.dtype, kwargs["dtype"]) == kwargs["dtype"]
            return Deferred.of(x.read, x.shape, kwargs["dtype"], x.device, x.best if is_exact else None)
        if isinstance(x, Deferred) and op is aten.argmax.default and args[1:] in ((-1,), (x.ndim - 1,)) and not kwargs:
            return x.read().argmax(-1) if x.best is None else x.best()
        args, kwargs = map_tensors(lambda y: y.read() if isinstance(y, Deferred) else y, (args, kwargs))
        out = op(*args, **kwargs)
        return x if isinstance(x, Deferred) and out is args[0] else out

    def __repr__(self) -> str:  # type: ignore[override]
        """Printing must not start a collective."""
        return f"tensor(<computed when read>, size={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.read().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def data_ptr(self) -> int:
        return self.read().data_ptr()
