"""One rank's pieces of a sequence, and what all mixers do with them. Tensors are [batch, tokens, ...]."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from planner.backend import Compiled, Ints, RangeTable, expand, ints, pieces_of
from runtime.comm.collectives import Route, move
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import check_local_tokens

T = TypeVar("T")


class _Routings(dict[Hashable, Any]):
    """The index tables of one binding, which all its layers share."""


class _Compared(set[Hashable]):
    """The kinds of call whose arguments the ranks have compared."""


class Path(NamedTuple):
    """A piece in one row, with `length` local tokens from `first` on, and all that comes before it.

    pieces, tokens: those of the path, ending with its own. real: for each token, whether it is no padding.
    width: the length of its document, with its ancestors.
    """

    row: int
    first: int
    length: int
    pieces: Ints
    tokens: Ints
    real: NDArray[np.bool_]
    width: int

    @property
    def seen(self) -> Ints:
        """How many real tokens of the path each of its own sees. Padding sees none."""
        return ints(self.real.cumsum() * self.real)[-self.length :]


class RankPieces:
    """own: the numbers of the rank's pieces. first, length: where each lies in its tensors, with the rows joined."""

    def __init__(self, compiled: Compiled, sequence: str, *, by_padding: bool = False) -> None:
        self.compiled, self.sequence, self.group = compiled, sequence, parallel_dims_of(compiled).cp
        self.all, self.rank = pieces_of(compiled, sequence, by_padding), self.group.index
        self.own = np.flatnonzero(self.all.rank == self.rank)
        self.first = self.local(self.all.tokens, self.all.tree.start[self.own])
        self.length = (self.all.tree.stop - self.all.tree.start)[self.own]

    def local(self, table: RangeTable, positions: Ints) -> Ints:
        """The index of each position in the rank's row of a table."""
        return table.local(np.full(len(positions), self.rank), ints(positions))

    def joined(self, x: Tensor) -> Tensor:
        """The rows end to end, where their documents differ."""
        return x if self.all.rows == 1 else x.flatten(0, 1)[None]

    def paths(self, batch: int) -> Iterator["Path"]:
        """One for each of the rank's pieces in each row."""
        shape, tree, (descendant, ancestor) = self.compiled.shape(self.sequence), self.all.tree, self.all.ancestors
        tokens = int(self.length.sum()) // self.all.rows
        real = np.stack([row.real_tokens() for row in shape.rows])
        for piece, first, length in zip(self.own, self.first.tolist(), self.length.tolist(), strict=True):
            chain = np.append(np.sort(ancestor[descendant == piece]), piece)
            path = expand(tree.start[chain], tree.stop[chain])[1]
            positions = path % shape.length
            for row in range(batch) if self.all.rows == 1 else [int(path[0]) // shape.length]:
                ends = np.cumsum(shape.rows[row % len(real)].documents)
                width = len(path) + int(ends[ends.searchsorted(positions[-1], "right")] - positions[-1]) - 1
                yield Path(row, first % tokens, length, chain, path, real[row % len(real), positions], width)

    def fetch(self, route: Route, x: Tensor) -> Tensor:
        moved = move(route, self.group, x.flatten(2)[:, :, None])
        return moved.view(*moved.shape[:2], *x.shape[2:])


def routing(make: Callable[..., T], compiled: Compiled, sequence: str, *arguments: Hashable) -> T:
    """`make(pieces, *arguments)`, worked out on the host once for a binding."""
    kept = compiled.binding_state.get(_Routings)
    key = (make, sequence, parallel_dims_of(compiled).cp, *arguments)
    if key not in kept:
        with torch.inference_mode(False):
            kept[key] = make(RankPieces(compiled, sequence), *arguments)
    return cast(T, kept[key])


def check_call(compiled: Compiled, sequence: str, what: str, tensors: dict[str, Any], dim: int = 1) -> None:
    """The tensors hold this rank's tokens along `dim`. At the first call of its kind, every rank raises if one does."""

    def check() -> None:
        for label, x in tensors.items():
            if not isinstance(x, Tensor) or x.ndim < 3:
                found = f"has shape {list(x.shape)}" if isinstance(x, Tensor) else f"is {type(x).__name__}"
                raise ValueError(
                    f"{label} {found}. Pass a tensor with a batch dim, a dim of tokens and at least one more."
                )
            if compiled.batch_size not in (None, len(x)):
                raise ValueError(f"The plan is bound to {compiled.batch_size} rows, but {label} has {len(x)}.")
            check_local_tokens(compiled, sequence, label, x.shape[dim])

    compared = compiled.plan_state.get(_Compared)
    if (what, sequence) in compared:
        check()
        return
    with agreement(parallel_dims_of(compiled), with_replicas=False, within_cp=True) as agreed:
        check()
        agreed.facts |= {"the layer": what, "the documents": compiled.shapes}
        for label, x in tensors.items():
            agreed.facts[label] = (x.dtype, x.movedim(dim, 0).shape[1:])
    compared.add((what, sequence))


def after(x: Tensor, *others: Tensor | None) -> Tensor:
    """`x`, with a backward that also reaches the others. A rank must return gradients even for what it did not use."""
    tied: Tensor = _After.apply(x, *others)
    return tied


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor | None) -> Tensor:
        ctx.count = len(others)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
