"""torch's flash attention for CUDA, in its dense and variable-length forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.kernels.base import Call, Tile, Traits
from runtime.kernels.device.base import DeviceKernel, Merged, Operands, rounded_up
from runtime.kernels.device.launches import Limits, Pack
from runtime.kernels.device.varlen import PackedRanges
from runtime.kernels.device.windows import CAUSAL, FULL, Window

# The sequences are one dim of a CUDA grid.
MOST_SEQUENCES = 65535
# These have the shared memory that backward needs for the widest heads.
_LARGE_GPUS = ((8, 0), (9, 0), (10, 0), (10, 3))


class FlashKernel(DeviceKernel):
    name = "cuda-flash"
    dtypes = (torch.float16, torch.bfloat16)

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        if traits.dtype not in self.dtypes:
            return f"it has no {traits.dtype}"
        if traits.softcap or traits.bias or traits.mask or tile.partial:
            return f"it has no {'softcap' if traits.softcap else 'bias' if traits.bias else 'general mask'}"
        if traits.flash_impl and (traits.dropout or traits.deterministic):
            return f"torch routes it to {traits.flash_impl}, which refuses dropout and some deterministic calls"
        if torch.version.hip or traits.capability < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or later"
        widest = widest_head(traits)
        return f"its head dim is at most {widest}" if max(traits.head_dim, traits.value_dim) > widest else None

    def limits(self, call: Call) -> Limits:
        return Limits(MOST_SEQUENCES)

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        width = rounded_up(max(head_dim, value_dim), 8)
        return width, width

    def attend(self, operands: Operands) -> tuple[Tensor, Tensor, Any]:
        packed = isinstance(operands.launch, Pack)
        tensors = (t[0] if packed else t for t in (operands.q, operands.k, operands.v))
        arguments, keywords = _arguments(operands)
        out, lse, *random_state, _ = torch.ops.aten._flash_attention_forward(*tensors, *arguments, False, **keywords)
        return (out[None], lse.mT[None], random_state) if packed else (out, lse.mT, random_state)

    def attend_backward(self, operands: Operands, merged: Merged, random_state: Any) -> Sequence[Tensor]:
        packed = isinstance(operands.launch, Pack)
        tensors = (merged.dout, operands.q, operands.k, operands.v, merged.out, merged.lse.mT.contiguous())
        arguments, keywords = _arguments(operands)
        parts = torch.ops.aten._flash_attention_backward(
            *(t[0] if packed else t for t in tensors), *arguments, *random_state, **keywords
        )
        return [part[None] if packed else part for part in parts]


def widest_head(traits: Traits) -> int:
    return 256 if traits.capability in _LARGE_GPUS else 192


def longest_sequences(queries: PackedRanges, keys: PackedRanges, window: Window) -> tuple[int, int]:
    """max_seqlen_q and max_seqlen_k, for any FlashAttention."""
    # With one query a sequence it takes a path made for decoding, which lays its log-sum-exp out otherwise.
    most_queries = max(queries.max_seqlen, 2)
    # It caps both sides of a window at the longest keys, which is too little for a tall tile.
    return most_queries, keys.max_seqlen if window in (FULL, CAUSAL) else max(most_queries, keys.max_seqlen)


def _arguments(operands: Operands) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What forward and backward have in common after their tensors."""
    launch, window = operands.launch, operands.launch.window
    keywords: dict[str, Any] = {"scale": operands.scale}
    sizes: tuple[Any, ...] = (None, None, operands.q.shape[1], operands.k.shape[1])
    if isinstance(launch, Pack):
        longest = longest_sequences(launch.queries, launch.keys, window)
        sizes = (launch.queries.device_cu_seqlens, launch.keys.device_cu_seqlens, *longest)
    if window != CAUSAL:
        keywords |= {"window_size_left": window.left, "window_size_right": window.right}
    return (*sizes, operands.dropout, window == CAUSAL), keywords
