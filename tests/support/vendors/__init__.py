"""The vendors' attention ops on the CPU, so that the real back ends can run without their devices.

`dense`, `cuda` and `npu` follow the vendors' published contracts, and import nothing of seqplan.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from runtime import kernels as registry
from runtime.base import npu_merge
from tests.support.vendors import cuda, dense, npu


@contextmanager
def standing_in(vendor, *, float64=True, capability=(9, 0)):
    """Give CPU tensors to a vendor's back end, and yield the list of the op calls that it makes.

    float64: the one departure from the contracts. Both sides accept it, so that results can be held to 1e-9.
    """
    {"cuda": cuda, "npu": npu}[vendor].register()
    kernels, extra = registry._FUSED[vendor], (torch.float64,) * float64
    with ExitStack() as stack:
        stack.enter_context(patch.dict(registry._FUSED, {"cpu": kernels, vendor: ()}))
        stack.enter_context(patch("torch.cuda.get_device_capability", lambda device: capability))
        stack.enter_context(patch.object(dense, "EXTRA_DTYPES", extra))
        if vendor == "npu":
            stack.enter_context(patch.multiple(npu_merge, DEVICE_TYPE="cpu", DTYPES=npu_merge.DTYPES + extra))
        for kernel in kernels:
            stack.enter_context(patch.object(kernel, "dtypes", kernel.dtypes + extra))
        yield stack.enter_context(patch.object(dense, "CALLS", []))


@contextmanager
def without_flash():
    """float64 would otherwise reach the efficient kernel only with a bias or a mask."""
    with patch.object(registry._FUSED["cpu"][0], "dtypes", ()):
        yield


@dataclass(frozen=True)
class StandIns:
    """A pool whose ranks run on a vendor's stand-ins. changes: context managers that each rank enters as well."""

    pool: object
    vendor: str
    changes: tuple = ()
    float64: bool = True

    def run(self, function, *args):
        return self.pool.run(_on_rank, self.vendor, self.changes, self.float64, function, args)


def _on_rank(vendor, changes, float64, function, args):
    with standing_in(vendor, float64=float64) as calls, ExitStack() as stack:
        for change in changes:
            stack.enter_context(change())
        return function(*args) | {"calls": calls}
