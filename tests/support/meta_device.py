"""The real CUDA path on the meta device, with a record of what it would launch."""

from collections import deque
from contextlib import ExitStack, contextmanager
from inspect import signature
from math import prod
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runtime import kernels as registry
from runtime.attn.lowering import triton_copies, triton_sums, triton_tiles
from runtime.comm.loopback import Loopback
from runtime.kernels.triton import backward, copy, forward, sums

KERNELS = {
    "forward_kernel": forward,
    "dq_kernel": backward,
    "dkv_kernel": backward,
    "statistics_kernel": backward,
    "copy_kernel": copy,
    "add_kernel": sums,
    "merge_kernel": sums,
}


class Launch(NamedTuple):
    """moved: the bytes that it reads and writes. They are not counted for attention itself."""

    name: str
    moved: int
    kernel: object = None
    arguments: tuple = ()
    keywords: dict | None = None
    programs: int = 0


@contextmanager
def launches(capability=(9, 0), *, keep_arguments=True):
    """Yield a list of Triton's launches and torch's. Tables stay on the host, where they can be read."""
    found = [] if keep_arguments else deque(maxlen=0)
    with ExitStack() as stack:
        for change in (
            patch.object(registry, "TRITON_DEVICES", ("meta",)),
            patch("torch.cuda.get_device_capability", lambda device: capability),
            patch.multiple("torch.backends.cudnn", is_available=lambda: True, version=lambda: 91800),
            patch.multiple(Loopback, post=_no_wire, all_to_all=_no_wire),
            *(patch.object(module, "upload", _on_the_host) for module in (triton_copies, triton_sums, triton_tiles)),
            *(patch.object(module, name, _Recorder(getattr(module, name), found)) for name, module in KERNELS.items()),
            _TorchOps(found),
        ):
            stack.enter_context(change)
        yield found


def _no_wire(*arguments):
    return lambda: None


def _on_the_host(table, device):
    return torch.from_numpy(table)


class _TorchOps(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and t.is_meta]
        if tensors and not op.is_view and "empty" not in op.__name__:
            moved = 0 if "attention" in op.__name__ else sum(t.nbytes for t in tensors)
            self.found.append(Launch(op.__name__, moved, op, args))
        return result


class _Recorder:
    def __init__(self, kernel, found):
        self.kernel, self.found = kernel, found

    def __getitem__(self, grid):
        def launch(*arguments, **keywords):
            given = dict(zip(signature(self.kernel.fn).parameters, arguments, strict=False)) | keywords
            name = self.kernel.fn.__name__
            self.found.append(Launch(name, _moved(name, given), self.kernel, arguments, keywords, grid[0]))

        return launch


def _moved(name, given):
    if name == "statistics_kernel":
        return sum(given[key].nbytes for key in ("OUT", "DOUT", "LSE", "STATISTICS"))
    if name == "copy_kernel":
        cell = sum(tensor.shape[3] * tensor.itemsize for tensor in given["TENSORS"])
        return 2 * int(given["TABLE"][:, 1].sum()) * cell + given["TABLE"].nbytes
    if name not in ("add_kernel", "merge_kernel"):
        return 0
    outs, table, heads = given.get("OUTS") or given["target"][1:3], given["TABLE"], given["heads"]
    line = given.get("line", heads)
    if table is None:
        tokens = (given["start"] + torch.arange(0, given["cells"], line)) // heads
        terms = len(tokens)
    else:
        tokens, terms = table[:, 0] // heads, int((table[:, 1 :: len(outs)] >= 0).sum())
    first, last = given["WRITERS"][tokens].T
    wide = int((first < given["writer"]).sum() + (given["writer"] < last).sum())
    narrow = terms + int((given["writer"] == last).sum())
    return line * sum(prod(out.shape[3:]) * (narrow * out.itemsize + wide * 4) for out in outs)
