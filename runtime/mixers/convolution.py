"""A causal convolution on shards.

It runs on the rank's tokens as they lie, which is right but for the first tokens of each piece. A second, small call
computes those again behind their halo.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from planner import Plan
from planner.backend import NOWHERE, Compiled, compiled_of, halo_of
from runtime.base.torch_internals import not_traced
from runtime.base.upload import upload
from runtime.comm.collectives import Route
from runtime.mixers.rank_pieces import RankPieces, check_call, routing


@not_traced
def causal_conv(
    plan: Plan, conv: Callable[[Tensor], Tensor], x: Tensor, *, width: int, dim: int = -1, sequence: str | None = None
) -> Tensor:
    """Run a causal convolution over the whole sequence, from this rank's tokens to its tokens of the result.

    Each document starts from zeros, and in a tree from its ancestors. Collective over the CP group, forward and
    backward. A rank sends only the few tokens that come right before another rank's.

    Args:
        plan: A plan that is bound to the batch.
        conv: From a tensor laid out like `x` to one with as many tokens, with zeros before the first. Each result
            may depend on the last `width` tokens alone. It is called twice, so it must not draw random numbers.
        x: [batch, ...], with this rank's tokens along `dim`. For a `Conv1d`, [batch, channels, local tokens].
        width: The tokens that a result sees, its own included: (kernel size - 1) x dilation + 1.
        dim: The dim of the tokens.
        sequence: The sequence, where the spec has several.

    Returns:
        This rank's tokens of `conv` on the whole sequence.

    Raises:
        ValueError: An argument does not fit the plan, or `conv` returns another number of tokens.

    Example:
        >>> conv1d = nn.Conv1d(64, 64, 4, padding=3, groups=64)
        >>> y = runtime.causal_conv(plan, lambda x: conv1d(x)[..., :-3], x, width=4)
    """
    compiled = compiled_of(plan)
    sequence = compiled.sequence_name(sequence)
    if not isinstance(width, int) or isinstance(width, bool) or width < 1:
        raise ValueError(f"width is {width!r}. Pass the tokens that a result sees, at least 1.")
    if isinstance(x, Tensor) and not (isinstance(dim, int) and -x.ndim < dim < x.ndim and dim):
        raise ValueError(f"dim is {dim!r}, but x has shape {list(x.shape)} and its dim 0 is the batch.")
    check_call(compiled, sequence, f"a convolution of width {width}", {"x": x}, dim)

    def run(tokens: Tensor) -> Tensor:
        count = tokens.shape[1]
        given = tokens if count else tokens.new_zeros(len(tokens), 1, *tokens.shape[2:])
        result = conv(given.movedim(1, dim))
        if result.ndim != x.ndim or result.shape[dim] != max(count, 1):
            raise ValueError(f"conv returned shape {list(result.shape)} for {max(count, 1)} tokens in dim {dim}.")
        return result.movedim(dim, 1) if count else result.movedim(dim, 1)[:, :0]

    tokens = x.movedim(dim, 1)
    if width == 1:
        return run(tokens).movedim(1, dim)
    halo = routing(_Halo, compiled, sequence, width, x.device)
    return halo.mended(run(tokens), run(halo.windows(tokens))).movedim(1, dim)


def last_tokens(compiled: Compiled, sequence: str, x: Tensor, count: int) -> Tensor:
    """Up to `count` tokens from the end of the sequence, on every rank. x: [batch, local tokens, ...]."""
    pieces, route = routing(_tail, compiled, sequence, count)
    return pieces.fetch(route, x)


def _tail(pieces: RankPieces, count: int) -> tuple[RankPieces, Route]:
    return pieces, Route(pieces.all.tail(count), pieces.rank)


class _Halo:
    """A window is a piece's halo and then as many of its own first tokens, with zeros for what does not exist."""

    def __init__(self, pieces: RankPieces, width: int, device: torch.device) -> None:
        before, fetch = halo_of(pieces.compiled, pieces.sequence, width)
        self._pieces, self._route, reach = pieces, Route(fetch, pieces.rank), width - 1
        edges, fetched = (side.table().positions(pieces.rank) for side in (fetch.source, fetch.target))
        self._tokens = max(int(pieces.length.sum()) // pieces.all.rows, 1)
        # A document that starts a local row has its zeros already.
        wrong = (before[pieces.own, -1] != NOWHERE) | (pieces.first % self._tokens > 0)
        own, offsets = pieces.own[wrong], np.arange(reach)
        exists = offsets < pieces.length[wrong, None]
        windows = np.hstack([before[own], np.where(exists, pieces.all.tree.start[own, None] + offsets, NOWHERE)])
        pool = np.concatenate([edges, fetched, [NOWHERE]])
        order = np.argsort(pool)
        tables = (
            pieces.local(pieces.all.tokens, edges),
            order[pool[order].searchsorted(np.append(windows, NOWHERE))],
            np.flatnonzero(np.hstack([np.zeros_like(exists), exists])),
            (pieces.first[wrong, None] + offsets)[exists],
        )
        self._edges, self._windows, self._mended, self._targets = (upload(table, device) for table in tables)

    def windows(self, x: Tensor) -> Tensor:
        edges = x[self._at(self._edges)]
        edges = edges if self._pieces.all.rows == 1 else edges[None]
        pool = torch.cat([edges, self._pieces.fetch(self._route, edges)], 1)
        return F.pad(pool, (0, 0) * (x.ndim - 2) + (0, 1)).index_select(1, self._windows)

    def mended(self, result: Tensor, of_windows: Tensor) -> Tensor:
        right = of_windows.index_select(1, self._mended)
        if self._pieces.all.rows == 1:
            return result.index_copy(1, self._targets, right)
        return result.index_put((self._targets // self._tokens, self._targets % self._tokens), right[0])

    def _at(self, index: Tensor) -> tuple[Tensor | slice, Tensor]:
        return (slice(None), index) if self._pieces.all.rows == 1 else (index // self._tokens, index % self._tokens)
