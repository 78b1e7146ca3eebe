"""Ascend's fusion attention. Whoever has NPU tensors has loaded torch_npu, which registers `torch.ops.npu`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.backend import expand
from runtime.base.torch_internals import op_has_argument
from runtime.base.upload import upload
from runtime.kernels.base import Call, Tile, Traits
from runtime.kernels.device.base import DeviceKernel, Merged, Operands
from runtime.kernels.device.launches import Limits, Pack
from runtime.kernels.device.windows import CAUSAL, FULL, Window

_NO_MASK, _EXPLICIT, _BOTTOM_RIGHT, _BAND = 0, 1, 3, 4
_BIAS_AFTER_SCALE = 0
# The backward op refuses a TND band that is one key wide, so such a tile gets an explicit mask.
_LIMITS = Limits(sequences=1000, tokens=1_000_000, takes=lambda window, tile: window != Window(0, 0))
# The plain forward op takes heads of up to 768, but the backward and v2 ops do not.
_WIDEST_HEAD, _MOST_HEADS = 512, 256
# The op repeats each softmax statistic this many times.
_COPIES = 8


class NpuKernel(DeviceKernel):
    """Sinks never reach the op: it would count them in every call, and the executor counts them once."""

    name = "npu"
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        if traits.dtype not in self.dtypes:
            return f"it has no {traits.dtype}"
        if max(traits.head_dim, traits.value_dim) > _WIDEST_HEAD or traits.heads > _MOST_HEADS:
            return f"it takes at most {_MOST_HEADS} heads of dim {_WIDEST_HEAD}"
        lacks = {"softcap": traits.softcap, "gradient for a bias": traits.bias_is_learned}
        return next((f"it has no {feature}" for feature, used in lacks.items() if used), None)

    def limits(self, call: Call) -> Limits:
        return _LIMITS

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        return max(head_dim, value_dim), value_dim

    def attend(self, operands: Operands) -> tuple[Tensor, Tensor, Any]:
        launch, heads, keywords = operands.launch, operands.q.shape[2], _keywords(operands)
        op = torch.ops.npu.npu_fusion_attention_v2 if "pse" in keywords else torch.ops.npu.npu_fusion_attention
        if operands.dropout and "pse" in keywords and op_has_argument(op, "seed"):
            # On Ascend 950 the v2 op does not draw from the generator: every call would drop the same weights.
            keywords["seed"] = operands.seed
        tensors = _in_layout(operands, operands.q, operands.k, operands.v)
        out, row_max, row_sum, _, seed, offset, numels = op(*tensors, scale=operands.scale, **keywords)
        lse, random_state = row_max[..., 0] + row_sum[..., 0].log(), {"seed": seed, "offset": offset, "numels": numels}
        if isinstance(launch, Pack):
            return out[None], lse.flatten()[_statistics_order(launch, heads, lse.device)[0]][None], random_state
        return out, lse.mT, random_state

    def attend_backward(self, operands: Operands, merged: Merged, random_state: Any) -> Sequence[Tensor]:
        launch, heads, keywords = operands.launch, operands.q.shape[2], _keywords(operands)
        ops = torch.ops.npu
        op = ops.npu_fusion_attention_grad_v2 if "pse" in keywords else ops.npu_fusion_attention_grad
        *tensors, out = _in_layout(operands, operands.q, operands.k, operands.v, merged.dout, merged.out)
        lse = merged.lse.mT
        if isinstance(launch, Pack):
            lse = merged.lse.flatten()[_statistics_order(launch, heads, lse.device)[1]]
        # The op's weights are exp(score - max) / sum.
        row_max = lse[..., None].expand(*lse.shape, _COPIES).contiguous()
        statistics = {"softmax_max": row_max, "softmax_sum": torch.ones_like(row_max), "attention_in": out}
        parts = op(*tensors, scale_value=operands.scale, **statistics, **random_state, **keywords)
        return [part[None] if isinstance(launch, Pack) else part for part in parts[:3]]


def _in_layout(operands: Operands, *tensors: Tensor) -> list[Tensor]:
    """TND for a pack. Otherwise BSND, which our tensors are already: CANN would copy a transposed view."""
    return [tensor[0] if isinstance(operands.launch, Pack) else tensor for tensor in tensors]


def _keywords(operands: Operands) -> dict[str, Any]:
    """What forward and backward have in common."""
    launch, overlay, (batch, queries, heads, _) = operands.launch, operands.overlay, operands.q.shape
    keywords: dict[str, Any] = {"head_num": heads, "input_layout": "BSND", "keep_prob": 1 - operands.dropout}
    keys = operands.k.shape[1]
    if isinstance(launch, Pack):
        ends = {
            "actual_seq_qlen": launch.queries.cu_seqlens[1:].tolist(),
            "actual_seq_kvlen": launch.keys.cu_seqlens[1:].tolist(),
        }
        keywords |= {"input_layout": "TND", **ends}
        queries, keys = launch.queries.max_seqlen, launch.keys.max_seqlen
    if overlay is not None:
        # A mask for each head must also be one for each row.
        hidden = overlay.hidden.expand(batch, -1, -1, -1) if overlay.hidden.shape[1] > 1 else overlay.hidden
        keywords |= {"sparse_mode": _EXPLICIT, "atten_mask": hidden.contiguous()}
        if overlay.bias is not None:
            # Only the v2 ops can add a bias after the scale, so that it need not be divided and rounded again.
            keywords |= {"pse": overlay.bias.expand(-1, heads, -1, -1).contiguous(), "pse_type": _BIAS_AFTER_SCALE}
        return keywords
    if launch.window == FULL:
        return keywords | {"sparse_mode": _NO_MASK}
    keywords["atten_mask"] = _compressed_mask(operands.q.device)
    if launch.window == CAUSAL:
        return keywords | {"sparse_mode": _BOTTOM_RIGHT}
    left, right = launch.window
    reach = {"pre_tockens": keys if left is None else left, "next_tockens": queries if right is None else right}
    return keywords | {"sparse_mode": _BAND, **reach}


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """The one mask of every causal and band call, whatever its size. True hides."""
    return upload(~np.tri(2048, dtype=bool), device)


def _statistics_order(pack: Pack, heads: int, device: torch.device) -> list[Tensor]:
    """TND statistics are [tokens, heads] in shape only: each sequence is stored as [heads, its tokens].

    The two tables of [tokens, heads] gather from that order, and into it.
    """
    if heads not in pack.tables:
        lengths = pack.queries.lengths
        sequence, offset = expand(np.zeros_like(lengths), lengths)
        first_head = pack.queries.cu_seqlens[sequence] * heads + offset
        stored = first_head[:, None] + lengths[sequence, None] * np.arange(heads)
        inverse = np.empty(stored.size, dtype=np.int64)
        inverse[stored.ravel()] = np.arange(stored.size)
        pack.tables[heads] = [upload(stored, device), upload(inverse.reshape(stored.shape), device)]
    return list(pack.tables[heads])
