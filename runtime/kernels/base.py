"""What a kernel is given, and what it must do. All tensors are [batch, tokens, heads, dim]."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
import torch.nn.attention
from torch import Tensor

from planner.backend import ALL_ROWS
from runtime.kernels.accumulators import Accumulator, PartialResult
from runtime.kernels.score_mod import Index, ScoreMod

T = TypeVar("T")

# Older releases of torch cannot reroute their flash op.
_flash_impl: Callable[[], str | None] = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)


class Tile(NamedTuple):
    """The pairs of [q0, q1) x [k0, k1) with min_offset <= q - k <= max_offset, in local indices.

    A tile is tight: each of its queries sees a key, unless a general mask or a bias hides it.
    Tiles of one step share no pair, but they may share queries and keys.
    q_shift, k_shift: add them to get global positions.
    """

    q0: int
    q1: int
    k0: int
    k1: int
    min_offset: int
    max_offset: int
    row: int
    partial: int
    q_shift: int
    k_shift: int

    @property
    def rows(self) -> slice:
        return slice(None) if self.row == ALL_ROWS else slice(self.row, self.row + 1)

    @property
    def queries(self) -> tuple[slice, slice]:
        """Indexes a tensor of queries."""
        return self.rows, slice(self.q0, self.q1)

    @property
    def keys(self) -> tuple[slice, slice]:
        """Indexes a tensor of keys."""
        return self.rows, slice(self.k0, self.k1)

    @property
    def side(self) -> int:
        """The shortest of its height, its width and its window. It says how much work the tile has for each token."""
        return min(self.q1 - self.q0, self.k1 - self.k0, self.max_offset - self.min_offset + 1)

    @property
    def pairs(self) -> int:
        """A tight tile is its rectangle less two corners."""
        above, below = self.min_offset - (self.q0 - self.k1 + 1), self.q1 - 1 - self.k0 - self.max_offset
        return (self.q1 - self.q0) * (self.k1 - self.k0) - above * (above + 1) // 2 - below * (below + 1) // 2

    @property
    def is_rectangle(self) -> bool:
        return self.min_offset <= self.q0 - self.k1 + 1 and self.max_offset >= self.q1 - 1 - self.k0

    def within(self, q0: int, q1: int, k0: int, k1: int) -> "list[Tile]":
        """The tight tile of the pairs inside a rectangle, or nothing."""
        k0, k1 = max(k0, self.k0), min(k1, self.k1)
        q0, q1 = max(q0, self.q0, k0 + self.min_offset), min(q1, self.q1, k1 + self.max_offset)
        k0, k1 = max(k0, q0 - self.max_offset), min(k1, q1 - self.min_offset)
        if q0 >= q1 or k0 >= k1:
            return []
        return [Tile(q0, q1, k0, k1, max(self.min_offset, q0 - k1 + 1), min(self.max_offset, q1 - 1 - k0), *self[6:])]

    def blocks(self, queries: int, keys: int) -> "list[Tile]":
        """The tile in pieces of at most this size."""
        strips = [s for q in range(self.q0, self.q1, queries) for s in self.within(q, q + queries, self.k0, self.k1)]
        return [b for s in strips for k in range(s.k0, s.k1, keys) for b in s.within(s.q0, s.q1, k, k + keys)]

    def band(self, device: torch.device) -> Tensor:
        """[queries, keys], True between the two diagonals."""
        inside = torch.ones(self.q1 - self.q0, self.k1 - self.k0, dtype=torch.bool, device=device)
        return inside.tril_(self.q0 - self.k0 - self.min_offset).triu_(self.q0 - self.k0 - self.max_offset)


@dataclass(frozen=True, eq=False)
class Tiles:
    """The tiles that one kernel takes in one step. Every layer of a type, and every pass, reuses them."""

    tiles: list[Tile]
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep how a kernel has cut or packed these tiles."""
        if key not in self._memo:
            with torch.inference_mode(False):
                self._memo[key] = make()
        return cast(T, self._memo[key])


@dataclass(frozen=True)
class Traits:
    """All that the choice of a kernel may depend on, besides the tile.

    softcap: 0 for none. mask, planned_mask: a general mask given to the call, or to `bind`.
    deterministic, flash_impl: torch's switches, which a program may flip between calls.
    """

    device: torch.device
    dtype: torch.dtype
    heads: int
    head_dim: int
    value_dim: int
    softcap: float
    dropout: bool
    mask: bool
    planned_mask: bool
    bias: bool
    bias_is_learned: bool
    sinks: bool
    deterministic: bool
    flash_impl: str | None

    @classmethod
    def of(cls, q: Tensor, v: Tensor, scores: ScoreMod, sinks: Tensor | None = None) -> "Traits":
        return cls(
            *(q.device, q.dtype, q.shape[2], q.shape[3], v.shape[3], scores.softcap or 0.0, scores.dropout > 0),
            *(scores.mask is not None, scores.planned_mask is not None, scores.bias is not None),
            *(scores.bias_is_learned, sinks is not None, torch.are_deterministic_algorithms_enabled()),
            _flash_impl(),
        )

    @classmethod
    def plain(cls, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int | None = None) -> "Traits":
        """A layer without softcap, dropout, bias, sinks or general mask."""
        q, v = (torch.empty(0, 0, 1, dim, device=device, dtype=dtype) for dim in (head_dim, value_dim or head_dim))
        return cls.of(q, v, ScoreMod(scale=1.0))

    @cached_property
    def capability(self) -> tuple[int, int]:
        """The generation of a CUDA device."""
        return torch.cuda.get_device_capability(self.device)


@dataclass(frozen=True, eq=False)
class Call:
    """The operands of some tiles. The last dims have stride 1, and the heads are a multiple of the KV heads.

    heads: which of the layer's query heads `q` holds.
    seed: for dropout. It is the same in forward and backward, and differs from that of any other call.
    state: a kernel's own notes from forward, which it gets back in backward.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scores: ScoreMod
    heads: slice
    seed: int
    state: dict[Hashable, Any]

    def index(self, tile: Tile) -> Index:
        """Where a tile lies in a bias or a general mask."""
        queries = slice(tile.q0 + tile.q_shift, tile.q1 + tile.q_shift)
        return tile.rows, self.heads, queries, slice(tile.k0 + tile.k_shift, tile.k1 + tile.k_shift)

    def additive(self, tile: Tile, dtype: torch.dtype) -> Tensor | None:
        """A tile's bias, with -inf where a general mask hides a pair: 4-D, or None if it has neither."""
        index = self.index(tile)
        visible = self.scores.visible(index, partial=bool(tile.partial))
        bias = None if self.scores.bias is None else self.scores.bias.tile(index).to(dtype)
        if visible is None:
            return bias
        return torch.where(visible, self.q.new_zeros((), dtype=dtype) if bias is None else bias, -torch.inf)


@dataclass(frozen=True, eq=False)
class Gradients:
    """The inputs and the running sums of a backward call.

    out, lse: merged over all keys and sinks. lse is [..., 1], and EMPTY_LSE for a query that saw nothing.
    dq, dk, dv: float32 or wider. dbias: for each of the bias's tensors, where it needs one.
    """

    out: Tensor
    lse: Tensor
    dout: Tensor
    dq: Accumulator
    dk: Accumulator
    dv: Accumulator
    dbias: list[Tensor | None]


class Kernel(Protocol):
    name: str

    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        """Why the kernel cannot take a tile, or None if it can."""

    def forward(self, call: Call, tiles: Tiles, result: PartialResult) -> None:
        """Merge the result of each tile into `result`."""

    def backward(self, call: Call, tiles: Tiles, gradients: Gradients) -> None:
        """Add each tile's part to the sums in `gradients`."""
