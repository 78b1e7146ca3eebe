"""What changes the scores of a tile: scale, softcap, bias, general masks and dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

Index = tuple[slice, slice, slice, slice]
"""The rows, heads, queries and keys of a tile, by global position."""

AddGradient = Callable[[Tensor], object]
"""It takes the gradient of a tile's scores, and adds what follows from it to the totals of a bias."""


def cut(tensor: Tensor, index: Index) -> Tensor:
    """A view of a 4-D tensor. Dims of size 1 stay, and broadcast."""
    for dim, (part, size) in enumerate(zip(index, tensor.shape, strict=True)):
        start, stop, _ = part.indices(size)
        # A slice of everything would still cost autograd a copy.
        if size > 1 and stop - start < size:
            tensor = tensor.narrow(dim, start, stop - start)
    return tensor


class Bias(Protocol):
    """An additive bias. It is a function of `tensors`, which get its gradient."""

    @property
    def tensors(self) -> tuple[Tensor, ...]: ...

    def tile(self, index: Index) -> Tensor:
        """4-D, with dims of size 1 where it broadcasts."""

    def with_gradient(self, index: Index, totals: list[Tensor | None]) -> tuple[Tensor, AddGradient | None]:
        """The tile, for backward. totals: the gradient so far of each of `tensors` that needs one."""


@dataclass(frozen=True)
class DenseBias:
    tensors: tuple[Tensor, ...]

    def tile(self, index: Index) -> Tensor:
        return cut(self.tensors[0], index)

    def with_gradient(self, index: Index, totals: list[Tensor | None]) -> tuple[Tensor, AddGradient | None]:
        if totals[0] is None:
            return self.tile(index), None
        part = cut(totals[0], index)
        return self.tile(index), lambda dscores: part.add_(dscores.sum_to_size(part.shape))


@dataclass(frozen=True)
class ModuleBias:
    """A module from (query positions, key positions) to a tile, run on the parameters that forward saw."""

    module: nn.Module
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    device: torch.device

    def whole(self, queries: slice, keys: slice, tensors: tuple[Tensor, ...]) -> Tensor:
        """The module's result for every row and head."""
        positions = tuple(torch.arange(part.start, part.stop, device=self.device) for part in (queries, keys))
        result: Tensor = torch.func.functional_call(self.module, dict(zip(self.names, tensors, strict=True)), positions)
        return result

    def tile(self, index: Index, tensors: tuple[Tensor, ...] | None = None) -> Tensor:
        whole = self.whole(index[2], index[3], tensors or self.tensors)
        return cut(whole[(None,) * (4 - whole.ndim)], (index[0], index[1], slice(None), slice(None)))

    def with_gradient(self, index: Index, totals: list[Tensor | None]) -> tuple[Tensor, AddGradient | None]:
        pairs = zip(self.tensors, totals, strict=True)
        leaves = tuple(tensor.detach().requires_grad_(total is not None) for tensor, total in pairs)
        with torch.enable_grad():
            tile = self.tile(index, leaves)
        wanted = [(leaf, total) for leaf, total in zip(leaves, totals, strict=True) if total is not None]

        def add(dscores: Tensor) -> None:
            dtile = dscores.sum_to_size(tile.shape).to(tile.dtype)
            parts = torch.autograd.grad(tile, [leaf for leaf, _ in wanted], dtile, allow_unused=True)
            for (_, total), part in zip(wanted, parts, strict=True):
                if part is not None:
                    total += part

        return tile.detach(), add if wanted and tile.requires_grad else None


@dataclass(frozen=True)
class ScoreMod:
    """softcap * tanh(scale * q.k / softcap) + bias, where the masks allow.

    mask: holds in every tile. planned_mask: the plan's own general mask, which only partial tiles need.
    seed: with the names of the step and the rank, it decides the dropout.
    """

    scale: float
    softcap: float | None = None
    bias: Bias | None = None
    bias_is_learned: bool = False
    mask: Tensor | None = None
    planned_mask: Tensor | None = None
    dropout: float = 0.0
    seed: int = 0

    def visible(self, index: Index, *, partial: bool) -> Tensor | None:
        """What the general masks leave of a tile, or None for all of it."""
        masks = [cut(m, index) for m in (self.mask, self.planned_mask if partial else None) if m is not None]
        return masks[0] & masks[1] if len(masks) == 2 else next(iter(masks), None)
