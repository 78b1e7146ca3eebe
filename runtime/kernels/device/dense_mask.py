"""The explicit mask and bias of one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.kernels.base import Call, Tile

# Kernels scale the scores by log2(e), which turns a bias of `finfo.min` into -inf behind our back.
_HIDING_BIAS = -1e30


class DenseMask(NamedTuple):
    """All are 4-D, and their rows and heads may be of size 1.

    hidden: [..., queries, keys]. It hides no whole row, since kernels refuse such rows or disagree about them.
    fully_masked: [..., queries, 1], the queries that really see no key. Their results must be thrown away.
    bias: finite, in the dtype in which the call must run.
    """

    hidden: Tensor
    fully_masked: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, call: Call, tile: Tile) -> "DenseMask":
        index = call.index(tile)
        hidden = ~tile.band(call.q.device)[None, None]
        if (visible := call.scores.visible(index, partial=bool(tile.partial))) is not None:
            hidden = hidden | ~visible
        bias = None
        if call.scores.bias is not None:
            bias = call.scores.bias.tile(index)
            # A kernel takes one dtype for all, and rounding a float32 bias to 8 bits would change the weights.
            bias = bias if bias.dtype == call.q.dtype else bias.to(accum_dtype(call.q.dtype))
            hidden = hidden | (bias < max(_HIDING_BIAS, torch.finfo(bias.dtype).min))
            bias = torch.where(hidden, 0, bias)
        fully_masked = hidden.all(-1, keepdim=True)
        return cls(hidden & ~fully_masked, fully_masked, bias)
