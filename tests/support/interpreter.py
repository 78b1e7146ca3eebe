"""The real Triton program on CPU ranks, under Triton's interpreter. `preload` switches that on."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from runtime import kernels as registry
from runtime.attn.selection import timing
from runtime.kernels import libraries
from runtime.kernels.libraries import cudnn
from runtime.kernels.triton import config
from runtime.kernels.triton.config import Config, Configs
from tests.support import rates
from tests.support.bounds import bounds_checked
from tests.support.vendors import cuda, dense, signatures
from tests.support.vendors.libraries import flash3_modules, flash4_modules, register_cudnn

needs_interpreter = pytest.mark.skipif(
    not find_spec("triton") or torch.cuda.device_count() > 0, reason="needs Triton, and a machine without a GPU"
)
# Small blocks, so that small problems have several of them, and steps that need no mask.
SMALL = {
    "pointers": Configs(Config(32, 16, 4, 1), Config(16, 16, 4, 1), Config(32, 16, 4, 1)),
    "descriptors": Configs(Config(32, 16, 4, 1, True), Config(16, 16, 4, 1, True), Config(16, 16, 4, 1, True)),
    "five products": Configs(Config(16, 16, 4, 1), Config(32, 16, 4, 1), None),
}
# With these sides the nominal rates give a library the tiles from a side of about 8.
_SMALL_KINDS = dict(zip(timing.KINDS, (12, 7, 2), strict=True))
# The name that each has in `kernels_used`, and the modules that it needs.
LIBRARIES = {
    "cuDNN": ("cuda-cudnn", dict),
    "cuDNN of torch 2.14": ("cuda-cudnn-varlen", dict),
    "FlashAttention 2": ("cuda-flash2", dict),
    "FlashAttention 3": ("cuda-flash3", flash3_modules),
    "vLLM's FlashAttention 3": ("cuda-flash3", lambda: flash3_modules(signatures.VLLM_FLASH3)),
    "FlashAttention 4": ("cuda-flash4", flash4_modules),
}


@contextmanager
def interpreted(library=None, *, blocks="pointers"):
    """Yield the calls of the library. It and our kernels also take float64, so that results can be held to 1e-9.

    blocks: a key of `SMALL`, or the index of a real candidate.
    """
    import_module("runtime.attn.lowering.triton_ops")
    register_cudnn()
    cuda.register()
    wider, (name, modules) = (torch.float32, torch.float64), LIBRARIES.get(library, (None, dict))

    def ours(traits, real=config.candidates):
        return [SMALL[blocks] if blocks in SMALL else real(traits)[blocks]]

    def theirs(traits, real=libraries.candidates):
        return [cudnn.Cudnn(block=8) if each == cudnn.Cudnn() else each for each in real(traits) if each.name == name]

    with ExitStack() as stack:
        for change in (
            patch.object(registry, "TRITON_DEVICES", ("cpu",)),
            patch.multiple(config, DTYPES=(torch.float16, *wider), candidates=ours),
            patch.object(libraries, "candidates", theirs),
            patch.object(libraries.base, "DTYPES", wider),
            patch.object(cudnn, "is_at_least", lambda package, release: True),
            patch.dict(timing.KINDS, _SMALL_KINDS),
            patch.dict(rates.NOMINAL, {"cuda-flash2": rates.NOMINAL["cuda-flash3"]}),
            patch.object(dense, "EXTRA_DTYPES", wider),
            patch("torch.cuda.get_device_capability", lambda device: (9, 0)),
            patch.multiple("torch.backends.cudnn", is_available=lambda: True, version=lambda: 91800),
            bounds_checked(),
        ):
            stack.enter_context(change)
        for module_name, module in modules().items():
            sys.modules[module_name] = module
            stack.callback(sys.modules.pop, module_name)
        yield stack.enter_context(patch.object(dense, "CALLS", []))


@dataclass(frozen=True)
class Interpreted:
    """A pool whose ranks run the Triton program."""

    pool: object
    library: str | None = None
    blocks: str | int = "pointers"

    def run(self, function, *args):
        return self.pool.run(_on_rank, self.library, self.blocks, function, args)


def _on_rank(library, blocks, function, args):
    with interpreted(library, blocks=blocks) as calls:
        return function(*args) | {"calls": calls}
