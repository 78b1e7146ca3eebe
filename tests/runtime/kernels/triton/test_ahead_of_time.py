"""The kernels compile for real GPUs, with the arguments of real launches, and fit their shared memory."""

from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import planner

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.lone_rank import lone_rank  # noqa: E402
from tests.support.meta_device import KERNELS, launches  # noqa: E402

pytestmark = pytest.mark.cuda

# The most that one block may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
TOKENS = 9000


def compiled_kernels(capability, *, head_dim=128, value_dim=None, options=None, cross=False):
    layer = {"heads": 8, "kv_heads": 2, "head_dim": head_dim, "value_dim": value_dim, "sequence": "text"}
    sequences = {"text": {"documents": [TOKENS - 300, 200, 100], "layout": "zigzag"}}
    if cross:
        sequences, layer = (
            {"text": {"documents": [3, 3, 3]}, "keys": sequences["text"]},
            layer | {"kv_sequence": "keys"},
        )
    spec = {"topology": {"cp": 2, "strategy": "direct"}, "sequences": sequences, "attention": {"decoder": layer}}
    noise = torch.empty(1, 1, dtype=torch.bfloat16, device="meta")
    run = lone_rank(planner.compile(spec), 1, noise, **options or {})
    with launches(divmod(capability, 10)) as found:
        run()
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", gpu):
        ours = [launch for launch in found if launch.name in KERNELS]
        return [(each.name, each.kernel.warmup(*each.arguments, grid=(1,), **each.keywords)) for each in ours]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


FEATURES = {"softcap": 50.0, "dropout": 0.1, "sinks": meta(8), "mask": meta(TOKENS, TOKENS, dtype=torch.bool)}
VARIANTS = {
    "128": {},
    "256": {"head_dim": 256},
    "64, with every feature": {"head_dim": 64, "options": FEATURES},
    "192 and 128": {"head_dim": 192, "value_dim": 128},
    "128, with every feature": {"options": FEATURES},
    "256, with every feature": {"head_dim": 256, "options": FEATURES},
    "80, queries travel": {"head_dim": 80, "cross": True},
}
# Each takes up to a minute to compile.
IN_THE_SWEEP = ((90, "128"), (80, "64, with every feature"))


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        pytest.param(*case, marks=pytest.mark.sweep if case in IN_THE_SWEEP else pytest.mark.slow)
        for case in product(SHARED_MEMORY, VARIANTS)
    ],
)
def test_every_launch_compiles_and_fits(capability, variant):
    kernels = compiled_kernels(capability, **VARIANTS[variant])
    assert {"forward_kernel", "backward_kernel", "statistics_kernel", "copy_kernel"} <= dict(kernels).keys()
    for name, kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], name
        assert "atom." not in kernel.asm["ptx"], "an atomic sum would differ from run to run"
        if name in ("copy_kernel", "add_kernel"):
            assert "ld.global.v4" in kernel.asm["ptx"], f"{name} does not move 16 bytes at a time"
