"""Attention in plain torch, one block of scores at a time. It takes every tile, on any device."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.kernels.accumulators import PartialResult
from runtime.kernels.base import Call, Gradients, Tile, Tiles, Traits

_HOST_BLOCK = (128, 1024)
_DEVICE_BLOCK = (512, 2048)
# A sigmoid is three times as fast as tanh on a CPU. It loses the last bits of the cap, so the cap must be small.
_LARGEST_SIGMOID_CAP = 64


class _Strip(NamedTuple):
    """Some queries, and the blocks that share them.

    q: scaled, as [batch, KV heads, rows, dim], with the query heads of a KV head folded into the rows.
    """

    queries: tuple[slice, slice]
    blocks: list[Tile]
    q: Tensor

    def folded(self, tensor: Tensor) -> Tensor:
        """From [batch, heads, queries, n] to the rows of `q`."""
        return tensor.reshape(*self.q.shape[:3], -1)

    def unfolded(self, tensor: Tensor) -> Tensor:
        return tensor.view(len(tensor), -1, self.queries[1].stop - self.queries[1].start, tensor.shape[-1])


class BlockwiseKernel:
    name = "blockwise"

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        return None

    def forward(self, call: Call, tiles: Tiles, result: PartialResult) -> None:
        scorer, bias = _Scorer(call), call.scores.bias
        for strip in scorer.strips(tiles):
            for block in strip.blocks:
                k, v = scorer.keys(block)
                scores, _ = scorer.scores(strip, block, k, None if bias is None else bias.tile(call.index(block)))
                # The clamp keeps a row of -inf from becoming nan. Its weights are then 0, and its lse -inf.
                row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
                weights = _exp_(scores.sub_(row_max))
                total = weights.sum(-1, keepdim=True)
                if scorer.kept is not None:
                    weights *= scorer.kept(weights)
                out = (weights @ v).div_(total.clamp(min=1).mul_(1 - call.scores.dropout))
                parts = (strip.unfolded(part).transpose(1, 2) for part in (out, total.log_().add_(row_max)))
                result.part(*strip.queries).merge(*parts)

    def backward(self, call: Call, tiles: Tiles, gradients: Gradients) -> None:
        scorer, bias = _Scorer(call), call.scores.bias
        for strip in scorer.strips(tiles):
            out, lse, dout = (
                strip.folded(tensor[strip.queries].transpose(1, 2)).to(strip.q.dtype)
                for tensor in (gradients.out, gradients.lse, gradients.dout)
            )
            delta, dout = (out * dout).sum(-1, keepdim=True), dout / (1 - call.scores.dropout)
            dq = torch.zeros_like(strip.q)
            for block in strip.blocks:
                k, v = scorer.keys(block)
                tile, add_dbias = bias.with_gradient(call.index(block), gradients.dbias) if bias else (None, None)
                scores, slope = scorer.scores(strip, block, k, tile, with_slope=True)
                weights, dscores = _exp_(scores.sub_(lse)), dout @ v.mT
                if scorer.kept is None:
                    dropped = weights
                    dscores.sub_(delta).mul_(weights)
                else:
                    dropped = scorer.kept(weights).mul_(weights)
                    dscores.mul_(dropped).addcmul_(weights, delta, value=-1)
                gradients.dv[block.keys].add_((dropped.mT @ dout).transpose(1, 2))
                if add_dbias is not None:
                    add_dbias(strip.unfolded(dscores))
                if slope is not None:
                    dscores *= slope
                dq += dscores @ k
                gradients.dk[block.keys].add_((dscores.mT @ strip.q).transpose(1, 2), alpha=scorer.cap)
            gradients.dq[strip.queries].add_(strip.unfolded(dq).transpose(1, 2), alpha=call.scores.scale)


class _Scorer:
    """It gives the same blocks in the same order in forward and backward, and so the same dropout."""

    def __init__(self, call: Call) -> None:
        self._call, self._dtype = call, accum_dtype(call.q.dtype)
        softcap = call.scores.softcap
        self._by_sigmoid = softcap is not None and softcap <= _LARGEST_SIGMOID_CAP and call.q.is_cpu
        # The queries are divided by this, so that their products are the argument of the sigmoid or of tanh.
        self.cap = 1.0 if softcap is None else softcap / 2 if self._by_sigmoid else softcap
        self.kept = _dropout(call) if call.scores.dropout else None

    def strips(self, tiles: Tiles) -> Iterator[_Strip]:
        call = self._call
        height, width = size = _HOST_BLOCK if call.q.is_cpu else _DEVICE_BLOCK

        def cut() -> list[list[Tile]]:
            strips = (strip for tile in tiles.tiles for strip in tile.blocks(height, tile.k1 - tile.k0))
            # A block keeps all the queries of its strip, even those that see none of its keys.
            return [[s._replace(k0=k, k1=min(k + width, s.k1)) for k in range(s.k0, s.k1, width)] for s in strips]

        for blocks in tiles.memo(size, cut):
            q = call.q[blocks[0].queries].transpose(1, 2).to(self._dtype) * (call.scores.scale / self.cap)
            yield _Strip(blocks[0].queries, blocks, q.reshape(len(q), call.k.shape[2], -1, q.shape[3]))

    def keys(self, block: Tile) -> list[Tensor]:
        return [tensor[block.keys].transpose(1, 2).to(self._dtype) for tensor in (self._call.k, self._call.v)]

    def scores(
        self, strip: _Strip, block: Tile, k: Tensor, bias: Tensor | None, *, with_slope: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The folded scores, and under a softcap their derivative by the uncapped ones."""
        call, scores, slope = self._call, strip.q @ k.mT, None
        if (softcap := call.scores.softcap) is not None:
            minus_one = scores.new_full((), -1)
            scores = (
                torch.add(minus_one, scores.sigmoid_(), alpha=2, out=scores) if self._by_sigmoid else scores.tanh_()
            )
            slope = torch.addcmul(-minus_one, scores, scores, value=-1) if with_slope else None
            scores *= softcap
        by_head = strip.unfolded(scores)
        if bias is not None:
            by_head += bias
        if (visible := call.scores.visible(call.index(block), partial=bool(block.partial))) is not None:
            by_head.masked_fill_(~visible, -torch.inf)
        # Only the first and the last keys of a block can lie outside its band.
        inside = max(block.k0, block.q1 - 1 - block.max_offset), min(block.k1, block.q0 - block.min_offset + 1)
        for k0, k1 in ((block.k0, inside[0]), (inside[1], block.k1)) if inside[0] < inside[1] else [block[2:4]]:
            if k0 < k1:
                hidden = ~block._replace(k0=k0, k1=k1).band(scores.device)
                by_head[..., k0 - block.k0 : k1 - block.k0].masked_fill_(hidden, -torch.inf)
        return scores, slope


def _exp_(tensor: Tensor) -> Tensor:
    return tensor.mul_(math.log2(math.e)).exp2_() if tensor.is_cpu else tensor.exp_()


def _dropout(call: Call) -> Callable[[Tensor], Tensor]:
    """A function that draws 1 for each weight that is kept, and 0 for the others."""
    share = call.scores.dropout
    if not call.q.is_cpu:
        generator = torch.Generator(call.q.device).manual_seed(call.seed)
        return lambda weights: torch.empty_like(weights).bernoulli_(1 - share, generator=generator)
    # numpy draws ten times as fast as torch does on a CPU.
    bits = np.random.SFC64(call.seed)

    def kept(weights: Tensor) -> Tensor:
        draws = bits.random_raw(-(-weights.numel() // 2)).view(np.int32)[: weights.numel()]
        return torch.from_numpy(draws).view_as(weights).to(weights.dtype).ge_((share - 0.5) * 2**32)

    return kept
