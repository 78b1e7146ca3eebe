"""The real Triton program on CPU ranks, under Triton's interpreter. `preload` switches that on."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from runtime import kernels as registry
from runtime.kernels.device import large_tiles
from runtime.kernels.triton import config
from tests.support.vendors import dense
from tests.support.vendors.large_tiles import flash3_modules, flash4_modules, register_cudnn

needs_interpreter = pytest.mark.skipif(
    not find_spec("triton") or torch.cuda.device_count() > 0, reason="needs Triton, and a machine without a GPU"
)
# Small blocks, so that small problems have several of them, and steps that need no mask.
_SMALL = (config.Config(32, 16, 4, 1), config.Config(16, 16, 4, 1))
_LIBRARIES = {
    "cuda-cudnn": (large_tiles.CudnnKernel(smallest=8, block=8), dict),
    "cuda-flash3": (large_tiles.Flash3Kernel(smallest=8), flash3_modules),
    "cuda-flash4": (large_tiles.Flash4Kernel(smallest=8), flash4_modules),
}


@contextmanager
def interpreted(library=None, *, small_blocks=True):
    """Yield the calls of the library for large tiles. Both also take float64, so that results can be held to 1e-9."""
    import_module("runtime.attn.lowering.triton_ops")
    register_cudnn()
    wider, (kernel, modules) = (torch.float32, torch.float64), _LIBRARIES.get(library, (None, dict))
    with ExitStack() as stack:
        for change in (
            patch.multiple(registry, TRITON_DEVICES=("cpu",), LARGE_TILE_KERNELS=(replace(kernel),) if kernel else ()),
            patch.object(config, "DTYPES", (torch.float16, *wider)),
            patch.object(config, "configs", (lambda traits: _SMALL) if small_blocks else config.configs),
            patch.object(large_tiles, "DTYPES", wider),
            patch.object(dense, "EXTRA_DTYPES", wider),
            patch("torch.cuda.get_device_capability", lambda device: (9, 0)),
            patch("torch.backends.cudnn.is_available", lambda: True),
        ):
            stack.enter_context(change)
        for name, module in modules().items():
            sys.modules[name] = module
            stack.callback(sys.modules.pop, name)
        yield stack.enter_context(patch.object(dense, "CALLS", []))


@dataclass(frozen=True)
class Interpreted:
    """A pool whose ranks run the Triton program."""

    pool: object
    library: str | None = None
    small_blocks: bool = True

    def run(self, function, *args):
        return self.pool.run(_on_rank, self.library, self.small_blocks, function, args)


def _on_rank(library, small_blocks, function, args):
    with interpreted(library, small_blocks=small_blocks) as calls:
        return function(*args) | {"calls": calls}
