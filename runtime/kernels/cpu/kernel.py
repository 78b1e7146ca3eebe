"""torch's fused CPU attention kernel."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from planner.backend import ALL_ROWS
from runtime.base.online_softmax import Partial, accum_dtype
from runtime.kernels.accumulators import PartialResult
from runtime.kernels.base import Call, Gradients, Tile, Tiles, Traits
from runtime.kernels.cpu.band_masks import BandMasks
from runtime.kernels.cpu.flash import flash_backward, flash_forward
from runtime.kernels.cpu.tiling import CallGroup, Piece, runs

# The kernel takes its largest blocks from this many queries on.
_MANY_QUERIES = 768


def widens_below(dtype: torch.dtype) -> float:
    """A piece with fewer queries than this is faster on float32 copies.

    It is five times faster without instructions for the narrow dtype. Vector instructions win only on large pieces.
    """
    native = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    if native is None:
        return 0
    if not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, native)()):
        return math.inf
    return 0 if torch.cpu._is_amx_tile_supported() else _MANY_QUERIES


class CpuKernel:
    name = "cpu"

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        if traits.device.type != "cpu":
            return f"the tensors are on {traits.device.type}"
        lacks = {"softcap": traits.softcap, "dropout": traits.dropout, "gradient for a bias": traits.bias_is_learned}
        return next((f"it has no {feature}" for feature, used in lacks.items() if used), None)

    def forward(self, call: Call, tiles: Tiles, result: PartialResult) -> None:
        operands, lse = _Operands(call), result.lse[()]
        for run in operands.runs(tiles):
            _merge(*_attend(operands, run), *result.out.writable(*run.queries), lse[run.queries])

    def backward(self, call: Call, tiles: Tiles, gradients: Gradients) -> None:
        operands = _Operands(call)
        dk, dv = gradients.dk[()].transpose(1, 2), gradients.dv[()].transpose(1, 2)
        for run in operands.runs(tiles):
            _add(_attend_backward(operands, run, gradients, dk, dv), *gradients.dq.writable(*run.queries))


def _attend(operands: "_Operands", run: CallGroup) -> tuple[list[Tensor], list[Tensor]]:
    """The output and the log-sum-exp of each piece."""
    call, outs, lses = operands.call, [], []
    for piece, q in zip(run.pieces, operands.of_queries(run, call.q), strict=True):
        mask, causal, may_be_empty = operands.mask(piece[0])
        out, lse = flash_forward(q, *operands.of_keys(piece), causal=causal, mask=mask, scale=call.scores.scale)
        # The kernel reports lse = 0 for a row that sees no key.
        if mask is not None and may_be_empty and not lse.all():
            lse = lse.masked_fill(mask.amax(-1) == -torch.inf, -torch.inf)
        outs.append(_trimmed(out, call.v))
        lses.append(lse)
    return outs, lses


def _attend_backward(
    operands: "_Operands", run: CallGroup, gradients: Gradients, dk: Tensor, dv: Tensor
) -> list[Tensor]:
    """Add to dk and dv, and return the dq of each piece."""

    def piece_backward(piece: Piece, lse: Tensor, dout: Tensor, q: Tensor, out: Tensor) -> Tensor:
        mask, causal, _ = operands.mask(piece[0])
        k, v = operands.of_keys(piece)
        parts = flash_backward(dout, q, k, v, out, lse, causal=causal, mask=mask, scale=operands.call.scores.scale)
        widths = [tile.k1 - tile.k0 for tile in piece]
        for total, part in ((dk, parts[1]), (dv, parts[2])):
            for tile, own in zip(piece, part.split_with_sizes(widths, 2) if piece[1:] else [part], strict=True):
                _keys(total, tile).add_(_trimmed(own, total))
        return _trimmed(parts[0], operands.call.q)

    lses = gradients.lse[run.queries][..., 0].transpose(1, 2).split_with_sizes(run.heights, 2)
    of_queries = (operands.of_queries(run, tensor) for tensor in (gradients.dout, operands.call.q, gradients.out))
    return list(map(piece_backward, run.pieces, lses, *of_queries))


class _Operands:
    """The pieces of a call's tensors as the kernel takes them: [batch, heads, tokens, dim]."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._dense = call.scores.bias is not None or call.scores.mask is not None
        self._widens_below, self._width = widens_below(call.q.dtype), max(call.q.shape[-1], call.v.shape[-1])
        self._k, self._v = call.k.transpose(1, 2), call.v.transpose(1, 2)
        # A mask that is narrower than float64 queries gives wrong numbers without an error.
        self._mask_dtype = accum_dtype(call.q.dtype)
        self._bands = BandMasks(self._mask_dtype)

    def runs(self, tiles: Tiles) -> list[CallGroup]:
        dense, half, below = self._dense, self.call.q.dtype != self._mask_dtype, self._widens_below
        return tiles.memo((dense, half, below), lambda: runs(tiles.tiles, dense=dense, half=half, widens_below=below))

    def of_queries(self, run: CallGroup, tensor: Tensor) -> Sequence[Tensor]:
        return self._fitted(tensor[run.queries], run.pieces[0]).transpose(1, 2).split_with_sizes(run.heights, 2)

    def of_keys(self, piece: Piece) -> list[Tensor]:
        return [self._fitted(_cat([_keys(each, tile) for tile in piece], 2), piece) for each in (self._k, self._v)]

    def mask(self, tile: Tile) -> tuple[Tensor | None, bool, bool]:
        """The additive mask, whether the kernel's causal mode stands in for it, and whether it may hide a whole row."""
        additive = self.call.additive(tile, self._mask_dtype) if self._dense or tile.partial else None
        if additive is None:
            if tile.is_rectangle:
                return None, False, False
            causal = tile.min_offset == tile.q0 - tile.k0 and tile.max_offset >= tile.q1 - 1 - tile.k0
            return None if causal else self._bands.of(tile), causal, False
        if not tile.is_rectangle:
            additive = torch.where(tile.band(additive.device), additive, -torch.inf)
        mask = additive.expand(-1, -1, tile.q1 - tile.q0, tile.k1 - tile.k0)
        return mask if mask.stride(-1) == 1 else mask.contiguous(), False, True

    def _fitted(self, tensor: Tensor, piece: Piece) -> Tensor:
        """The kernel wants one head size for keys and values. Zeros change no score and no output."""
        if tensor.shape[-1] < self._width:
            tensor = F.pad(tensor, (0, self._width - tensor.shape[-1])).contiguous()
        return tensor.float() if piece[0].q1 - piece[0].q0 < self._widens_below else tensor


def _keys(tensor: Tensor, tile: Tile) -> Tensor:
    keys = tensor.narrow(2, tile.k0, tile.k1 - tile.k0)
    return keys if tile.row == ALL_ROWS else keys.narrow(0, tile.row, 1)


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    """A lone part is not copied."""
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _joined(parts: list[Tensor]) -> Tensor:
    """The results of a run's pieces, with the tokens before the heads again."""
    return _cat([part.transpose(1, 2) for part in parts], 1)


def _join_into(total: Tensor, parts: list[Tensor]) -> None:
    torch.cat(parts, 2, out=total.transpose(1, 2))


def _merge(outs: list[Tensor], lses: list[Tensor], out: Tensor, blank: bool, lse: Tensor) -> None:
    if blank:
        _join_into(out, outs)
        _join_into(lse[..., 0], lses)
    else:
        Partial(out, lse).merge(_joined(outs), _joined(lses)[..., None])


def _add(parts: list[Tensor], total: Tensor, blank: bool) -> None:
    if blank:
        _join_into(total, parts)
    else:
        total.add_(_joined(parts))


def _trimmed(part: Tensor, like: Tensor) -> Tensor:
    """Without the columns that were added to fit the kernel."""
    return part if part.shape[-1] == like.shape[-1] else part[..., : like.shape[-1]]
