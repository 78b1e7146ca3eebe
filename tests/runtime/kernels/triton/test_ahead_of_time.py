"""The kernels compile for real GPUs, with the arguments of real launches, and fit their memory and registers."""

import re
import subprocess
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import planner
from runtime.kernels.triton import config

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from benchmarks.lone_rank import lone_rank  # noqa: E402
from tests.support.meta_device import KERNELS, launches  # noqa: E402

pytestmark = pytest.mark.cuda

# The most that one block may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
TOKENS = 9000


def compiled_kernels(capability, candidate, *, head_dim=128, value_dim=None, options=None, cross=False, only=KERNELS):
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

    def alone(traits, real=config.candidates):
        return [real(traits)[candidate % len(real(traits))]]

    with launches(divmod(capability, 10)) as found, patch.object(config, "candidates", alone):
        run()
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", gpu):
        ours = [launch for launch in found if launch.name in only]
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
IN_THE_SWEEP = ((90, "128", 1), (90, "128", 2), (80, "64, with every feature", 0))
ATTENTION = ("forward_kernel", "dq_kernel", "dkv_kernel")


def swept_if(condition, *case):
    return pytest.param(*case, marks=pytest.mark.sweep if condition else pytest.mark.slow)


@pytest.mark.parametrize(
    ("capability", "variant", "candidate"),
    [swept_if(case in IN_THE_SWEEP, *case) for case in product(SHARED_MEMORY, VARIANTS, range(4))],
)
def test_every_launch_compiles_and_fits(capability, variant, candidate):
    kernels = compiled_kernels(capability, candidate, **VARIANTS[variant])
    assert {"forward_kernel", "dkv_kernel", "statistics_kernel", "copy_kernel"} <= dict(kernels).keys()
    five_products = "dq_kernel" not in dict(kernels)
    for name, kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], name
        has_atomics = bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]))
        assert has_atomics == (five_products and name == "dkv_kernel"), "an atomic sum differs from run to run"
        if name in ("copy_kernel", "add_kernel"):
            assert "ld.global.v4" in kernel.asm["ptx"], f"{name} does not move 16 bytes at a time"
        if (capability, candidate) == (90, 1) and name in ATTENTION:
            assert "cp.async.bulk.tensor" in kernel.asm["ptx"], f"{name} does not use the tensor memory accelerator"


def inner_loops(kernel, folder):
    """The instructions of each innermost loop that has a matrix product."""
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", folder / "kernel.cubin"], text=True)
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    # Waits on a barrier lie after the last EXIT, and jump back without being loops.
    end = max(at for at, text in code.items() if "EXIT" in text)
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.*0x(\w+)", text)) and at < end]
    bodies = {jump: " ".join(text for at, text in code.items() if jump[0] <= at <= jump[1]) for jump in jumps}
    loops = [jump for jump, body in bodies.items() if "MMA" in body]
    return [bodies[a] for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]


@pytest.mark.parametrize(
    ("capability", "head_dim", "softcap"),
    [
        swept_if(case[2] is None or case[:2] == (90, 128), *case)
        for case in product((80, 90), (64, 128, 256), (None, 50))
    ],
)
def test_the_first_candidate_spills_nothing_in_its_loops(capability, head_dim, softcap, tmp_path):
    kernels = dict(compiled_kernels(capability, 0, head_dim=head_dim, options={"softcap": softcap}, only=ATTENTION))
    for name in ATTENTION:
        loops = inner_loops(kernels[name], tmp_path)
        assert len(loops) == 2, f"{name} has a loop for masked steps and one for the others"
        for loop in loops:
            assert not re.search(r"\b(LDL|STL)\b", loop), f"{name} spills"
            assert ("HGMMA" in loop, "HMMA" in loop) == (capability == 90, capability == 80), name
