"""What the attention kernels accept, and their block sizes."""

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
    """block: the tokens that a program owns. step: those of the other side that it visits at a time."""

    block: int
    step: int
    warps: int
    stages: int


# By the shared memory of a GPU and the padded head dim: forward, backward. These fit that memory, and keep the
# accumulators in registers. They follow FlashAttention's and flex_attention's choices, and have not been tuned.
_CONFIGS = {
    "227 KB": {
        64: (Config(128, 128, 8, 3), Config(128, 64, 8, 3)),
        128: (Config(128, 64, 8, 3), Config(128, 64, 8, 2)),
        256: (Config(128, 32, 8, 3), Config(64, 32, 8, 2)),
    },
    "163 KB": {
        64: (Config(128, 64, 4, 3), Config(128, 32, 8, 3)),
        128: (Config(128, 64, 8, 3), Config(128, 32, 8, 2)),
        256: (Config(64, 32, 4, 2), Config(64, 32, 8, 2)),
    },
    "99 KB": {
        64: (Config(128, 64, 4, 3), Config(64, 32, 4, 2)),
        128: (Config(128, 32, 8, 2), Config(64, 32, 4, 2)),
        256: (Config(64, 32, 4, 1), Config(32, 32, 4, 1)),
    },
}
_SHARED_MEMORY = {(8, 0): "163 KB", (9, 0): "227 KB", (10, 0): "227 KB", (10, 3): "227 KB"}


def padded(width: int) -> int:
    """Triton's blocks are powers of two, and its products need 16 columns."""
    return max(1 << (width - 1).bit_length(), 16)


def configs(traits: Traits) -> tuple[Config, Config]:
    """For forward and for backward."""
    widest = max(padded(traits.head_dim), padded(traits.value_dim), 64)
    return _CONFIGS[_SHARED_MEMORY.get(traits.capability, "99 KB")][widest]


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
