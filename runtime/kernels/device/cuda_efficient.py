"""torch's memory-efficient attention for CUDA: float32, biases, general masks, wide heads and older GPUs."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from planner.backend import expand
from runtime.base.online_softmax import accum_dtype
from runtime.base.upload import upload
from runtime.kernels.base import Call, Tile, Traits
from runtime.kernels.device.base import DeviceKernel, Merged, Operands, rounded_up
from runtime.kernels.device.cuda_flash import MOST_SEQUENCES
from runtime.kernels.device.launches import Limits, Pack
from runtime.kernels.device.windows import CAUSAL, FULL, Window

_NO_MASK, _BOTTOM_RIGHT = 0, 2
_LSE_ALIGNMENT = 32
_BIAS_ALIGNMENT = 16


class EfficientKernel(DeviceKernel):
    name = "cuda-efficient"
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        if traits.dtype not in self.dtypes:
            return f"it has no {traits.dtype}"
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        if traits.dtype == torch.bfloat16 and traits.capability < (8, 0):
            return "it needs compute capability 8.0 or later for bfloat16"
        return "it has no softcap" if traits.softcap else None

    def limits(self, call: Call) -> Limits:
        if not call.scores.dropout:
            return Limits(MOST_SEQUENCES, takes=_takes, pads=True)
        # The op numbers its draws in 32 bits, which overflow differently in forward and backward.
        # Nor is its dropout known to repeat in the variable-length backward.
        return Limits(1, tokens=isqrt((2**31 - 1) // (len(call.q) * call.q.shape[2])), takes=_takes)

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return rounded_up(head_dim, 8), rounded_up(value_dim, 8)

    def attend(self, operands: Operands) -> tuple[Tensor, Tensor, Any]:
        launch, (mask_type, keywords) = operands.launch, _options(operands)
        out, lse, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            *_inputs(operands), *_sizes(operands), operands.dropout, mask_type, True, **keywords
        )
        if isinstance(launch, Pack):
            sequence, place, _ = _lse_tables(launch, lse.device)
            return out, lse[sequence, :, place][None], (seed, offset)
        return out, lse.mT[:, : out.shape[1]], (seed, offset)

    def attend_backward(self, operands: Operands, merged: Merged, random_state: Any) -> Sequence[Tensor]:
        launch, (mask_type, keywords), queries = operands.launch, _options(operands), operands.q.shape[1]
        if isinstance(launch, Pack):
            lse = F.pad(merged.lse[0], (0, 0, 0, 1), value=torch.inf)[_lse_tables(launch, merged.lse.device)[2]]
        else:
            lse = F.pad(merged.lse, (0, 0, 0, rounded_up(queries, _LSE_ALIGNMENT) - queries), value=torch.inf)
        dq, dk, dv, dbias = torch.ops.aten._efficient_attention_backward(
            *(merged.dout.contiguous(), *_inputs(operands), merged.out.contiguous(), *_sizes(operands)),
            *(lse.mT.clone(memory_format=torch.contiguous_format), operands.dropout, *random_state),
            *(mask_type, merged.wants_dbias),
            **keywords,
        )
        if (kv_heads := operands.k.shape[2]) < dk.shape[2]:
            dk, dv = (t.unflatten(2, (kv_heads, -1)).sum(3, dtype=accum_dtype(t.dtype)) for t in (dk, dv))
        return dq, dk, dv, dbias


def _takes(window: Window, tile: Tile) -> bool:
    # Forward counts a window from the bottom right, but backward from the top left. They agree only on a square.
    return window in (FULL, CAUSAL) or (window.right == 0 and tile.q1 - tile.q0 == tile.k1 - tile.k0)


def _options(operands: Operands) -> tuple[int, dict[str, Any]]:
    left, right = operands.launch.window
    keywords = {"scale": operands.scale, "window_size": None if left is None else left + 1}
    return _NO_MASK if right is None else _BOTTOM_RIGHT, keywords


def _sizes(operands: Operands) -> tuple[Tensor | None, Tensor | None, int, int]:
    if isinstance(pack := operands.launch, Pack):
        return (
            pack.queries.device_cu_seqlens,
            pack.keys.device_cu_seqlens,
            pack.queries.max_seqlen,
            pack.keys.max_seqlen,
        )
    return None, None, operands.q.shape[1], operands.k.shape[1]


def _inputs(operands: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k and v with as many heads, and one additive bias."""
    q, k, v, overlay = operands.q, operands.k, operands.v, operands.overlay
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (t.repeat_interleave(group, dim=2) for t in (k, v))
    if overlay is None:
        return q, k, v, None
    *leading, keys = overlay.hidden.shape
    bias = q.new_zeros(*leading, rounded_up(keys, _BIAS_ALIGNMENT))[..., :keys]
    if overlay.bias is not None:
        bias.copy_(overlay.bias)
    return q, k, v, bias.masked_fill_(overlay.hidden, -torch.inf).expand(len(q), q.shape[2], -1, -1)


def _lse_tables(pack: Pack, device: torch.device) -> list[Tensor]:
    """The op's log-sum-exp is [sequences, heads, places].

    The tables give each token's sequence and place, and each place's token, or one past the last for padding.
    """
    if not pack.tables:
        lengths = pack.queries.lengths
        sequence, place = expand(np.zeros_like(lengths), lengths)
        token = np.full((len(lengths), rounded_up(pack.queries.max_seqlen, _LSE_ALIGNMENT)), len(place))
        token[sequence, place] = np.arange(len(place))
        pack.tables.update(enumerate(upload(table, device) for table in (sequence, place, token)))
    return list(pack.tables.values())
