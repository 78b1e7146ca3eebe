"""FlashAttention 2, 3 and 4. They take any window, and a new shape costs them nothing.

Only their private functions accept a merged log-sum-exp in backward. tests/support/vendors/signatures.py records them.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor

from runtime.kernels.base import Traits
from runtime.kernels.device.cuda_flash import longest_sequences, widest_head
from runtime.kernels.device.windows import CAUSAL
from runtime.kernels.libraries.base import Library, LibraryCall
from runtime.kernels.score_mod import ScoreMod

# Where transformers gets FlashAttention 3 from, through the `kernels` package.
_HUB_REPOS = ("kernels-community--flash-attn3", "kernels-community--vllm-flash-attn3")
# FlashAttention 3 keeps every SM until it is done, so NCCL would have to wait for it. Assumed, not measured.
_SMS_FOR_NCCL = 8


@dataclass(frozen=True)
class Flash2(Library):
    """The copy inside torch."""

    name = "cuda-flash2"

    @classmethod
    def find(cls, traits: Traits) -> "Flash2 | None":
        fits = traits.head_dim == traits.value_dim <= widest_head(traits)
        return cls() if fits and not traits.softcap else None

    @property
    def version(self) -> str:
        return f"torch {torch.__version__}"

    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        arguments, keywords = self._options(call, scores)
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*tensors, *arguments, False, **keywords)
        return out, lse

    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        arguments, keywords = self._options(call, scores)
        unused_seed = torch.empty(2, dtype=torch.uint64, device=tensors[0].device)
        gradients: Sequence[Tensor] = torch.ops.aten._flash_attention_backward(
            *tensors, *arguments, unused_seed, unused_seed[0], **keywords
        )
        return gradients

    def _options(self, call: LibraryCall, scores: ScoreMod) -> tuple[tuple[Any, ...], dict[str, Any]]:
        longest = longest_sequences(call.queries, call.keys, call.window)
        return (*call.cu_seqlens, *longest, 0.0, call.window == CAUSAL), {"scale": scores.scale, **_window(call, None)}


@dataclass(frozen=True)
class _Separate(Library):
    """A FlashAttention that is installed beside torch."""

    module: ModuleType

    @property
    def version(self) -> str:
        """Its builds often share a version number."""
        path = Path(str(self.module.__file__))
        return f"{path}, written at {int(path.stat().st_mtime)}"


class Flash3(_Separate):
    name = "cuda-flash3"

    @classmethod
    def find(cls, traits: Traits) -> "Flash3 | None":
        if traits.capability[0] != 9 or not _has_head_dims(traits):
            return None
        module = _working(import_module, "flash_attn_interface", "_flash_attn_backward")
        for snapshot in _hub_snapshots():
            module = module or _working(_load_snapshot, snapshot, "_flash_attn_backward")
        return cls(module) if module else None

    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        out, lse, *_ = self._call(self.module._flash_attn_forward, tensors, call, scores)
        return out, lse

    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        dq, dk, dv = map(torch.empty_like, tensors[1:4])
        self._call(self.module._flash_attn_backward, tensors, call, scores, dq=dq, dk=dk, dv=dv)
        return dq, dk, dv

    def _call(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod, **more: Any
    ) -> Any:
        """Older builds take the window as a pair, and have no defaults. Newer ones are torch custom ops."""
        parameters = inspect.signature(getattr(function, "_init_fn", function)).parameters
        rest = list(parameters.values())[len(tensors) :]
        keywords: dict[str, Any] = {each.name: None for each in rest if each.default is each.empty}
        keywords |= _options(call, scores) | more | {"sm_margin": _SMS_FOR_NCCL * call.overlaps}
        keywords["is_causal" if "is_causal" in parameters else "causal"] = call.window == CAUSAL
        window = _window(call, -1)
        keywords |= {"window_size": tuple(window.values())} if "window_size" in parameters else window
        return function(*tensors, **keywords)


class Flash4(_Separate):
    name = "cuda-flash4"

    @classmethod
    def find(cls, traits: Traits) -> "Flash4 | None":
        if traits.capability[0] not in (9, 10) or not _has_head_dims(traits):
            return None
        module = _working(import_module, "flash_attn.cute.interface", "_flash_attn_bwd")
        return cls(module) if module else None

    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        options = _options(call, scores) | _window(call, None)
        out, lse, *_ = self.module._flash_attn_fwd(*tensors, causal=call.window == CAUSAL, return_lse=True, **options)
        return out, lse

    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        dout, q, k, v, out, lse = tensors
        options = _options(call, scores) | _window(call, None)
        dq, dk, dv, *_ = self.module._flash_attn_bwd(q, k, v, out, dout, lse, causal=call.window == CAUSAL, **options)
        return dq, dk, dv


def _has_head_dims(traits: Traits) -> bool:
    widest = 256 if traits.capability[0] == 9 else 128
    return (traits.head_dim, traits.value_dim) == (192, 128) or traits.head_dim == traits.value_dim <= widest


def _working(load: Callable[[Any], ModuleType], source: str | Path, function: str) -> ModuleType | None:
    try:
        module = load(source)
    except Exception:  # A build for another torch or CUDA fails in many ways, and counts as none.
        return None
    return module if hasattr(module, function) else None


def _hub_snapshots() -> list[Path]:
    """What the `kernels` package has downloaded, newest first. Its own `get_kernel` would go online."""
    cache = Path(os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE)
    found = (cache.glob(f"*--{repo}/snapshots/*") for repo in _HUB_REPOS)
    return [path for paths in found for path in sorted(paths, key=os.path.getmtime, reverse=True)]


def _load_snapshot(snapshot: Path) -> ModuleType:
    package = import_module("kernels").get_local_kernel(snapshot)
    return import_module(f"{package.__name__}.flash_attn_interface")


def _options(call: LibraryCall, scores: ScoreMod) -> dict[str, Any]:
    lengths = (*call.cu_seqlens, *longest_sequences(call.queries, call.keys, call.window))
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, lengths, strict=True), softmax_scale=scores.scale, softcap=scores.softcap or 0.0)


def _window(call: LibraryCall, no_limit: int | None) -> dict[str, int | None]:
    left, right = (no_limit if side is None or call.window == CAUSAL else side for side in call.window)
    return {"window_size_left": left, "window_size_right": right}
