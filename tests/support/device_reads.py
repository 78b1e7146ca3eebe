"""Count the times that the host would wait for a device, with torch's meta device in the place of one."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from runtime.comm.transport import Group

aten = torch.ops.aten
_READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten.equal, aten._unique2}


class DeviceReads(TorchDispatchMode):
    """reads: the name of each op whose result the host needs from the device.

    A meta tensor has no values. Those of `on_device` tensors, and of what is computed from them alone, are kept
    beside them. A read of any other fails.
    """

    def __init__(self):
        super().__init__()
        self.reads, self._values = [], WeakIdKeyDictionary()

    def on_device(self, x):
        twin = torch.empty_like(x, device="meta")
        self._values[twin] = x
        return twin

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        remote = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.is_meta]
        known = remote and all(x in self._values for x in remote)
        if remote and _reads(func, args, kwargs):
            self.reads.append(str(func))
            assert known, f"{func} reads a value that the device has computed"
            return self._on_host(func, args, kwargs)
        result = func(*args, **kwargs)
        if known and isinstance(result, torch.Tensor):
            self._values[result] = self._on_host(func, args, kwargs)
        return result

    def _on_host(self, func, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: self._values.get(x, x), (args, kwargs))
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _reads(func, args, kwargs):
    if func is aten._to_copy.default:
        return kwargs.get("device") == torch.device("cpu")
    if func is aten.copy_.default:
        return not args[0].is_meta
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool and index.is_meta for index in args[1])
    return func.overloadpacket in _READING


@contextmanager
def meta_as_device():
    """The process groups take meta tensors as NCCL takes a GPU's, and send nothing. Host tensors travel for real."""

    def skipping(original):
        def call(*args, **kwargs):
            tensors = [getattr(x, "tensor", x) for x in tree_leaves((args, kwargs))]
            if any(isinstance(x, torch.Tensor) and x.is_meta for x in tensors):
                return [Mock()] if isinstance(args[0], list) else Mock()
            return original(*args, **kwargs)

        return call

    with ExitStack() as stack:
        # Autocast does not know the meta device.
        stack.enter_context(patch.object(torch, "is_autocast_enabled", lambda device_type=None: False))
        stack.enter_context(patch.object(torch, "autocast", lambda *args, **kwargs: nullcontext()))
        stack.enter_context(patch.object(dist, "get_backend_config", lambda group=None: "cpu:gloo,meta:nccl"))
        # A group that an earlier test has used remembers its backends.
        stack.enter_context(patch.object(Group, "_backends", property(lambda group: {"cpu": "gloo", "meta": "nccl"})))
        for name in ("all_reduce", "broadcast", "all_to_all_single", "batch_isend_irecv"):
            stack.enter_context(patch.object(dist, name, skipping(getattr(dist, name))))
        yield
