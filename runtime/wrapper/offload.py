"""Let saved-tensor hooks, such as those of `save_on_cpu`, store only the rank's part of a shard."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base.torch_internals import saved_tensor_hooks
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.strides import Order, order_of
from runtime.sharded_tensor.tensor import ShardedTensor, split


class _SavedShard(NamedTuple):
    packed: object
    context: ShardContext
    dim: int
    placement: Placement
    order: Order


class _Hooks(NamedTuple):
    """The caller's hooks, which copy what they are given into plain tensors, and would so gather a shard."""

    pack_plain: Callable[[Tensor], object]
    unpack_plain: Callable[[object], Tensor]

    def pack(self, x: Tensor) -> object:
        if not isinstance(x, ShardedTensor) or x.axis is None:
            return self.pack_plain(x)
        return _SavedShard(self.pack_plain(x.local), x.context, x.axis, x.placement, order_of(x))

    def unpack(self, saved: object) -> Tensor:
        if not isinstance(saved, _SavedShard):
            return self.unpack_plain(saved)
        return split(saved.context, self.unpack_plain(saved.packed), *saved[2:])


def saving_local_parts() -> AbstractContextManager[object]:
    """Put such hooks in the place of those in force. A checkpoint's own need none."""
    hooks = saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) in (__name__, "torch.utils.checkpoint"):
        return nullcontext()
    ours = _Hooks(*hooks)
    return torch.autograd.graph.saved_tensors_hooks(ours.pack, ours.unpack)
