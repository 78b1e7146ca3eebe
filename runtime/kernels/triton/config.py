"""What the attention kernels accept, and the block sizes among which a device picks."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

from runtime.kernels.base import Traits

NAME = "cuda-triton"
DTYPES = (torch.float16, torch.bfloat16)
_WIDEST = 256
# tanh is computed from one exponential, with an error of about 1e-7 times the cap.
_LARGEST_SOFTCAP = 1024


class Config(NamedTuple):
    """block: the tokens that a program owns. step: those of the other side that it visits at a time.

    descriptors: load through tensor descriptors, which Hopper's tensor memory accelerator serves.
    """

    block: int
    step: int
    warps: int
    stages: int
    descriptors: bool = False

    def __str__(self) -> str:
        return f"{self.block}x{self.step}, {self.warps} warps, {self.stages} stages" + ", TMA" * self.descriptors


class Configs(NamedTuple):
    """One candidate. Without `dq`, the kernel for dK and dV adds to dQ too: five products, in no fixed order."""

    forward: Config
    dkv: Config
    dq: Config | None

    @property
    def name(self) -> str:
        return NAME

    def __str__(self) -> str:
        return f"{NAME} (forward {self.forward}; dK/dV {self.dkv}; dQ {self.dq or 'by atomic sums'})"


# By the shared memory of a GPU and the padded head dim. All fit that memory. On sm_80 and sm_90 the inner loops of
# the first spill no register, which tests/runtime/kernels/triton/test_ahead_of_time.py holds.
_CANDIDATES = {
    "227 KB": {
        64: (
            Configs(Config(128, 64, 4, 3), Config(128, 64, 8, 3), Config(128, 64, 8, 3)),
            Configs(Config(128, 128, 8, 3, True), Config(128, 64, 8, 3, True), Config(128, 128, 8, 3, True)),
            Configs(Config(64, 64, 4, 3), Config(128, 64, 8, 2, True), None),
            Configs(Config(128, 64, 4, 3, True), Config(64, 32, 4, 3), Config(64, 32, 4, 3)),
        ),
        128: (
            Configs(Config(128, 64, 8, 3), Config(128, 32, 8, 3), Config(128, 64, 8, 2)),
            Configs(Config(128, 128, 8, 3, True), Config(128, 64, 8, 3, True), Config(128, 64, 8, 3, True)),
            Configs(Config(128, 64, 8, 3, True), Config(64, 64, 8, 2, True), None),
            Configs(Config(64, 64, 4, 3), Config(64, 32, 4, 3), Config(64, 32, 4, 3)),
        ),
        256: (
            Configs(Config(128, 32, 8, 3), Config(64, 32, 8, 2), Config(128, 32, 8, 2)),
            Configs(Config(128, 64, 8, 2, True), Config(64, 32, 8, 2, True), Config(128, 32, 8, 2, True)),
            Configs(Config(64, 32, 4, 2), Config(64, 32, 8, 2, True), None),
        ),
    },
    "163 KB": {
        64: (
            Configs(Config(128, 64, 4, 3), Config(128, 32, 8, 3), Config(128, 32, 8, 3)),
            Configs(Config(128, 64, 8, 3), Config(128, 32, 8, 2), None),
            Configs(Config(64, 64, 4, 3), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
        ),
        128: (
            Configs(Config(128, 64, 8, 3), Config(128, 16, 8, 3), Config(128, 32, 8, 2)),
            Configs(Config(128, 32, 4, 3), Config(64, 32, 8, 2), None),
            Configs(Config(64, 64, 4, 3), Config(128, 32, 8, 2), Config(64, 32, 4, 2)),
        ),
        256: (
            Configs(Config(64, 32, 4, 2), Config(32, 32, 8, 2), Config(64, 32, 8, 2)),
            Configs(Config(128, 32, 8, 2), Config(64, 32, 8, 2), Config(64, 32, 8, 2)),
        ),
    },
    "99 KB": {
        64: (
            Configs(Config(128, 64, 4, 3), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
            Configs(Config(64, 64, 4, 3), Config(128, 32, 8, 2), None),
        ),
        128: (
            Configs(Config(128, 32, 8, 2), Config(64, 32, 8, 2), Config(64, 32, 4, 2)),
            Configs(Config(64, 32, 4, 2), Config(64, 32, 8, 2), None),
        ),
        256: (Configs(Config(64, 32, 4, 1), Config(32, 32, 4, 1), Config(32, 32, 4, 1)),),
    },
}
_SHARED_MEMORY = {(8, 0): "163 KB", (9, 0): "227 KB", (10, 0): "227 KB", (10, 3): "227 KB"}


def padded(width: int) -> int:
    """Triton's blocks are powers of two, and its products need 16 columns."""
    return max(1 << (width - 1).bit_length(), 16)


def candidates(traits: Traits) -> list[Configs]:
    """Deterministic mode takes the first that is right."""
    widest = max(padded(traits.head_dim), padded(traits.value_dim), 64)
    found = list(_CANDIDATES[_SHARED_MEMORY.get(traits.capability, "99 KB")][widest])
    if traits.head_dim % 8 or traits.value_dim % 8:  # A descriptor's strides are multiples of 16 bytes.
        found = [each for each in found if not any(config and config.descriptors for config in each)]
    if (traits.mask or traits.planned_mask) and widest == 128:  # The mask's tiles need shared memory too.
        found = [each for each in found if each.forward.step < 128]
    return [each for each in found if each.dq or not traits.deterministic]


def refusal(traits: Traits) -> str | None:
    """Why the kernels cannot take a layer, or None if they can."""
    if traits.dtype not in DTYPES:
        return f"it has no {traits.dtype}"
    if traits.bias:
        return "it has no bias"
    if max(traits.head_dim, traits.value_dim) > _WIDEST:
        return f"its head dim is at most {_WIDEST}"
    if traits.softcap > _LARGEST_SOFTCAP:
        return f"its softcap is at most {_LARGEST_SOFTCAP}"
    if torch.version.hip or traits.capability < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None if find_spec("triton") else "Triton is not installed"
