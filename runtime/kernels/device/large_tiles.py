"""Library kernels for large tiles, where they are faster than ours: cuDNN, FlashAttention 3 and FlashAttention 4.

A call takes one tile of one row. Its tensors are contiguous [1, tokens, heads, dim], and its lse is [1, heads, tokens].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from planner.backend import LARGE_BLOCK, LARGE_TILE
from runtime.kernels.base import Tile, Traits
from runtime.kernels.device.windows import CAUSAL, Window
from runtime.kernels.score_mod import ScoreMod

DTYPES = (torch.float16, torch.bfloat16)


@dataclass
class ShapeBudget:
    """cuDNN builds a plan for each new shape, in 50 ms to 1 s. A seqplan plan pays for only so many odd shapes."""

    limit: int = 24
    shapes: set[tuple[int, int, Window]] = field(default_factory=set)

    def admits(self, tile: Tile) -> bool:
        shape = (tile.q1 - tile.q0, tile.k1 - tile.k0, Window.of(tile))
        if len(self.shapes) < self.limit:
            self.shapes.add(shape)
        return shape in self.shapes


class LargeTileKernel(Protocol):
    @property
    def name(self) -> str: ...

    def refusal(self, traits: Traits) -> str | None:
        """Why the kernel cannot take a layer, or None if it can."""

    def cut(self, tile: Tile, budget: ShapeBudget | None) -> tuple[list[Tile], list[Tile]]:
        """The pieces of a tile that it takes, and those it leaves. budget: None where shapes will not repeat."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: ScoreMod) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(self, tensors: Sequence[Tensor], window: Window, scores: ScoreMod) -> Sequence[Tensor]:
        """dq, dk and dv, from q, k, v, the merged out and lse, and dout."""


def _common_refusal(traits: Traits) -> str | None:
    if traits.dtype not in DTYPES:
        return f"it has no {traits.dtype}"
    if traits.dropout or traits.mask:
        return f"it has no {'dropout' if traits.dropout else 'general mask'} here"
    if traits.head_dim % 8 or traits.value_dim % 8:
        return "its head dim is a multiple of 8"
    return "it is not deterministic" if traits.deterministic else None


@dataclass(frozen=True)
class CudnnKernel:
    """It takes rectangles, and causal tiles whose diagonal starts at the top left.

    smallest: the shortest side worth a call and a merge. block: the smallest of the sizes that always have a plan.
    """

    smallest: int = LARGE_TILE
    block: int = LARGE_BLOCK
    name: str = "cuda-cudnn"

    def refusal(self, traits: Traits) -> str | None:
        if traits.softcap:
            return "it has no softcap"
        if traits.head_dim != traits.value_dim or traits.head_dim > 128:
            return "its head dims are equal, and at most 128"
        if not (torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()):
            return "torch's cuDNN attention is switched off"
        return _common_refusal(traits)

    def cut(self, tile: Tile, budget: ShapeBudget | None) -> tuple[list[Tile], list[Tile]]:
        if Window.of(tile).left is not None or min(tile.q1 - tile.q0, tile.k1 - tile.k0) < self.smallest:
            return [], [tile]
        # The diagonal starts at the last key that the first query sees.
        corner = tile.k1 if tile.is_rectangle else tile.q0 - tile.min_offset
        taken, left = [], []
        for piece in tile.within(tile.q0, tile.q1, tile.k0, corner) + tile.within(tile.q0, tile.q1, corner, tile.k1):
            large = min(piece.q1 - piece.q0, piece.k1 - piece.k0) >= self.smallest
            if large and budget is not None and budget.admits(piece):
                taken.append(piece)
                continue
            q1, k1 = (b - (b - a) % self.block for a, b in (piece[:2], piece[2:4]))
            taken += self._powers_of_two(piece, q1, k1)
            left += piece.within(q1, piece.q1, piece.k0, piece.k1) + piece.within(piece.q0, q1, k1, piece.k1)
        return taken, left

    def _powers_of_two(self, tile: Tile, q1: int, k1: int) -> Iterator[Tile]:
        """A tile up to (q1, k1), as rectangles and causal squares whose sides are `block` times a power of two."""
        key_cuts = _binary_cuts(tile.k0, k1, self.block)
        diagonal = 0 if tile.is_rectangle else k1 - tile.k0
        query_cuts = _binary_cuts(tile.q0, tile.q0 + diagonal, self.block)
        for queries in query_cuts + _binary_cuts(tile.q0 + diagonal, q1, self.block):
            for keys in key_cuts:
                yield from tile.within(*queries, *keys)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: ScoreMod) -> tuple[Tensor, Tensor]:
        operands = (tensor.transpose(1, 2) for tensor in (q, k, v))
        results = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *operands, None, True, 0.0, window.right is not None, False, scale=scores.scale
        )
        return results[0].transpose(1, 2), results[1].view(1, q.shape[2], q.shape[1])

    def backward(self, tensors: Sequence[Tensor], window: Window, scores: ScoreMod) -> Sequence[Tensor]:
        # cuDNN's cache of plans ignores the strides of out, dout and the lse, so these must never vary.
        q, k, v, out, dout = (tensor.transpose(1, 2) for tensor in (*tensors[:4], tensors[5]))
        unused_seed = torch.empty((), dtype=torch.int64, device=q.device)
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *(dout, q, k, v, out, tensors[4].unsqueeze(3), unused_seed, unused_seed, None, None, None),
            *(q.shape[2], k.shape[2], 0.0, window.right is not None),
            scale=scores.scale,
        )
        return [gradient.transpose(1, 2) for gradient in gradients]


def _binary_cuts(start: int, stop: int, block: int) -> list[tuple[int, int]]:
    cuts = []
    while start < stop:
        size = block << (((stop - start) // block).bit_length() - 1)
        cuts.append((start, start + size))
        start += size
    return cuts


@dataclass(frozen=True)
class _FlashKernel:
    """What FlashAttention 3 and 4 share. They take any window, and a new shape costs them nothing."""

    name: str
    module: str
    generations: tuple[int, ...]
    smallest: int = LARGE_TILE

    def refusal(self, traits: Traits) -> str | None:
        if traits.capability[0] not in self.generations:
            return f"it does not run on compute capability {traits.capability[0]}"
        dims = (traits.head_dim, traits.value_dim)
        if dims != (192, 128) and (dims[0] != dims[1] or dims[0] > (256 if traits.capability[0] == 9 else 128)):
            return f"it has no head dims of {dims}"
        package, _, inside = self.module.partition(".")
        installed = find_spec(package) and (not inside or find_spec(self.module.rpartition(".")[0]))
        return _common_refusal(traits) if installed else "it is not installed"

    def cut(self, tile: Tile, budget: ShapeBudget | None) -> tuple[list[Tile], list[Tile]]:
        # A narrow window has too little work for each token to pay for the merge.
        sides = (tile.q1 - tile.q0, tile.k1 - tile.k0, tile.max_offset - tile.min_offset + 1)
        return ([tile], []) if min(sides) >= self.smallest else ([], [tile])


@dataclass(frozen=True)
class Flash3Kernel(_FlashKernel):
    name: str = "cuda-flash3"
    module: str = "flash_attn_interface"
    generations: tuple[int, ...] = (9,)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: ScoreMod) -> tuple[Tensor, Tensor]:
        attend = import_module(self.module)._flash_attn_forward
        out, lse, *_ = attend(q, k, v, causal=window == CAUSAL, **_flash_options(window, scores, no_limit=-1))
        return out, lse

    def backward(self, tensors: Sequence[Tensor], window: Window, scores: ScoreMod) -> Sequence[Tensor]:
        q, k, v, out, lse, dout = tensors
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        options = _flash_options(window, scores, no_limit=-1) | {"is_causal": window == CAUSAL}
        import_module(self.module)._flash_attn_backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, **options)
        return dq, dk, dv


@dataclass(frozen=True)
class Flash4Kernel(_FlashKernel):
    name: str = "cuda-flash4"
    module: str = "flash_attn.cute.interface"
    generations: tuple[int, ...] = (9, 10)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: ScoreMod) -> tuple[Tensor, Tensor]:
        options = _flash_options(window, scores, no_limit=None) | {"causal": window == CAUSAL}
        out, lse, *_ = import_module(self.module)._flash_attn_fwd(q, k, v, return_lse=True, **options)
        return out, lse

    def backward(self, tensors: Sequence[Tensor], window: Window, scores: ScoreMod) -> Sequence[Tensor]:
        q, k, v, out, lse, dout = tensors
        options = _flash_options(window, scores, no_limit=None) | {"causal": window == CAUSAL}
        dq, dk, dv, *_ = import_module(self.module)._flash_attn_bwd(q, k, v, out, dout, lse, **options)
        return dq, dk, dv


def _flash_options(window: Window, scores: ScoreMod, *, no_limit: int | None) -> dict[str, Any]:
    left, right = (no_limit if side is None or window == CAUSAL else side for side in window)
    softcap = scores.softcap or 0.0
    return {"softmax_scale": scores.scale, "softcap": softcap, "window_size_left": left, "window_size_right": right}
