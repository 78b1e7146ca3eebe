"""Show a caller's module hooks the rank's own tokens, as they are shown them without `hooks: whole`."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runtime.base.torch_internals import forward_hooks, subclasses_off
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import ShardedTensor, split_dim
from runtime.wrapper.context import Batch
from runtime.wrapper.regions import LocalCall


class LocalHook:
    """Stands in for a forward hook of a module that sees shards, and gives it plain local tensors."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        shards: list[Any] = [x for x in tensors_in(values) if split_dim(x) is not None]
        if not shards or not isinstance(batch := shards[0].context, Batch):
            return self.hook(module, *values)
        return self.run(batch, module, values, shards)

    def run(self, batch: Batch, module: nn.Module, values: tuple[Any, ...], shards: list[ShardedTensor]) -> Any:
        # What it returns takes the place of its last argument.
        lead = next((x for x in tensors_in(values[-1]) if split_dim(x) is not None), shards[0])
        lead = shards[0] if isinstance(values[-1], dict) and isinstance(values[0], tuple) and len(values) == 2 else lead
        with subclasses_off():
            local = LocalCall(batch, lead, values)
        salt = zlib.crc32(batch.monitor.where().encode())
        with batch.forward.on_plain_tensors(), batch.forward.streams.of_rank(salt):
            return local.results(self.hook(module, *local.values))


class LocalShapeHook(LocalHook):
    """For a plain model: the hook reads local shapes, and a tensor that it keeps stands for the whole one."""

    def run(self, batch: Batch, module: nn.Module, values: tuple[Any, ...], shards: list[ShardedTensor]) -> Any:
        with _showing_local_shapes(shards, hook_name(self.hook)):
            return self.hook(module, *values)


class _LocalShape(ShardedTensor):
    """A shard while such a hook runs. Once its shape has been read, ops that depend on the whole shape are refused."""

    shown: "_Shown"

    def _local_shape(self) -> torch.Size:
        self.shown.was_read = True
        return self.local.shape

    shape = property(_local_shape)

    def size(self, dim: int | None = None) -> Any:
        return self._local_shape() if dim is None else self._local_shape()[dim]

    def numel(self) -> int:
        return self._local_shape().numel()

    def __len__(self) -> int:
        return self._local_shape()[0]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shown = next(x for x in tensors_in((args, kwargs)) if isinstance(x, _LocalShape)).shown
        name = getattr(func, "__name__", "").strip("_")
        sized = any(isinstance(x, (int, float, torch.Size)) for x in args) or name in ("view", "reshape", "getitem")
        if shown.was_read and sized:
            raise ValueError(
                f"The hook {shown.hook} reads the shape of a shard, and then calls {name}, which works on the whole "
                "sequence. Write `hooks: whole` in the spec, and shapes are whole too."
            )
        shown.switch(ShardedTensor)
        try:
            return ShardedTensor.__torch_function__(func, types, args, kwargs)
        finally:
            shown.switch(_LocalShape)


class _Shown:
    def __init__(self, shards: list[ShardedTensor], hook: str) -> None:
        self.shards, self.hook, self.was_read = shards, hook, False

    def switch(self, cls: type[Tensor]) -> None:
        for x in self.shards:
            x.__class__ = cls  # type: ignore[assignment]


@contextmanager
def _showing_local_shapes(shards: list[ShardedTensor], hook: str) -> Iterator[None]:
    shown = _Shown(shards, hook)
    for x in shards:
        vars(x)["shown"] = shown
    shown.switch(_LocalShape)
    try:
        yield
    finally:
        shown.switch(ShardedTensor)
        for x in shards:
            vars(x).pop("shown", None)


def hook_name(hook: Any) -> str:
    hook = getattr(hook, "func", hook)
    return str(getattr(hook, "__qualname__", type(hook).__name__))


def unwrap_hooks(module: nn.Module) -> None:
    for table in forward_hooks(module):
        table.update({key: hook.hook for key, hook in table.items() if isinstance(hook, LocalHook)})
