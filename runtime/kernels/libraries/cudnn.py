"""cuDNN's attention, through torch's ops. It takes rectangles, and causal tiles that start on their diagonal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from planner.backend import LARGE_BLOCK
from runtime.base.versions import is_at_least
from runtime.kernels.base import Tile, Traits
from runtime.kernels.device.windows import CAUSAL, FULL, Window
from runtime.kernels.libraries.base import Calls, Library, LibraryCall, Room
from runtime.kernels.score_mod import ScoreMod

_VARLEN_CUDNN = 91800
# The variable-length op refuses a longest sequence below this. Any upper bound will do for it.
_SHORTEST_LONGEST = 129


@dataclass(frozen=True)
class Cudnn(Library):
    """One call for each tile. block: the smallest of the sizes that always have a plan."""

    block: int = LARGE_BLOCK
    name = "cuda-cudnn"

    @classmethod
    def find(cls, traits: Traits) -> "Cudnn | None":
        return cls() if _accepts(traits) else None

    @property
    def version(self) -> str:
        return str(torch.backends.cudnn.version())

    def cut(self, tiles: list[Tile], room: Room) -> tuple[Calls, list[Tile]]:
        taken, left = [], [tile for tile in tiles if Window.of(tile).left is not None]
        for piece in (piece for tile in tiles if Window.of(tile).left is None for piece in _at_the_diagonal(tile)):
            if piece.side >= room.smallest and room.budget is not None and room.budget.admits(piece):
                taken.append(piece)
                continue
            q1, k1 = (b - (b - a) % self.block for a, b in (piece[:2], piece[2:4]))
            taken += self._powers_of_two(piece, q1, k1)
            left += piece.within(q1, piece.q1, piece.k0, piece.k1) + piece.within(piece.q0, q1, k1, piece.k1)
        return [(Window.of(tile), [tile]) for tile in taken], left

    def _powers_of_two(self, tile: Tile, q1: int, k1: int) -> Iterator[Tile]:
        """A tile up to (q1, k1), as rectangles and causal squares whose sides are `block` times a power of two."""
        key_cuts = _binary_cuts(tile.k0, k1, self.block)
        diagonal = 0 if tile.is_rectangle else k1 - tile.k0
        query_cuts = _binary_cuts(tile.q0, tile.q0 + diagonal, self.block)
        for queries in query_cuts + _binary_cuts(tile.q0 + diagonal, q1, self.block):
            for keys in key_cuts:
                yield from tile.within(*queries, *keys)

    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_as_one_row, tensors), None, True, 0.0, call.window.right is not None, False, scale=scores.scale
        )
        return out[0].transpose(0, 1), lse.view(out.shape[1:3])

    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        q, k, lse = tensors[1], tensors[2], tensors[5]
        unused_seed = torch.empty((), dtype=torch.int64, device=q.device)
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *(*map(_as_one_row, tensors[:5]), lse[None, :, :, None], unused_seed, unused_seed, None, None, None),
            *(len(q), len(k), 0.0, call.window.right is not None),
            scale=scores.scale,
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]


@dataclass(frozen=True)
class VarlenCudnn(Library):
    """Before torch 2.14 this op builds a plan for each call."""

    name = "cuda-cudnn-varlen"

    @classmethod
    def find(cls, traits: Traits) -> "VarlenCudnn | None":
        if not (_accepts(traits) and is_at_least("torch", "2.14") and traits.capability[0] in (9, 10)):
            return None
        return cls() if int(cls().version) >= _VARLEN_CUDNN else None

    @property
    def version(self) -> str:
        return Cudnn().version

    def takes(self, window: Window, tile: Tile) -> bool:
        return window == FULL or (window == CAUSAL and tile.q1 - tile.q0 == tile.k1 - tile.k0)

    def forward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        out, lse, *_ = torch.ops.aten._cudnn_attention_forward(
            *(*tensors, None, *call.cu_seqlens, *_longest(call), True, 0.0, call.window == CAUSAL, False),
            scale=scores.scale,
        )
        return out, lse

    def backward(self, tensors: Sequence[Tensor], call: LibraryCall, scores: ScoreMod) -> Sequence[Tensor]:
        unused_seed = torch.empty((), dtype=torch.int64, device=tensors[0].device)
        gradients: Sequence[Tensor] = torch.ops.aten._cudnn_attention_backward(
            *(*tensors, unused_seed, unused_seed, None, *call.cu_seqlens, *_longest(call), 0.0, call.window == CAUSAL),
            scale=scores.scale,
        )
        return gradients


def _accepts(traits: Traits) -> bool:
    if traits.softcap or traits.head_dim != traits.value_dim or traits.head_dim > 128:
        return False
    return bool(torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled())


def _longest(call: LibraryCall) -> tuple[int, int]:
    return max(call.queries.max_seqlen, _SHORTEST_LONGEST), max(call.keys.max_seqlen, _SHORTEST_LONGEST)


def _as_one_row(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, dim]. cuDNN's cache of plans ignores some strides, so they follow from the shape alone."""
    tokens, heads, width = tensor.shape
    return tensor.as_strided((1, heads, tokens, width), (tokens * heads * width, width, heads * width, 1))


def _at_the_diagonal(tile: Tile) -> list[Tile]:
    """The diagonal starts at the last key that the first query sees."""
    corner = tile.k1 if tile.is_rectangle else tile.q0 - tile.min_offset
    return tile.within(tile.q0, tile.q1, tile.k0, corner) + tile.within(tile.q0, tile.q1, corner, tile.k1)


def _binary_cuts(start: int, stop: int, block: int) -> list[tuple[int, int]]:
    cuts = []
    while start < stop:
        size = block << (((stop - start) // block).bit_length() - 1)
        cuts.append((start, start + size))
        start += size
    return cuts
