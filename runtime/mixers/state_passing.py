"""A linear recurrence on shards. Any run of tokens is affine in the state that enters it.

So each piece runs from a zero state, and gives its map from that state to the one that leaves it. A rank fetches the
maps of the earlier pieces of its documents, folds them in order, and adds what the entering state does to its outputs.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from planner.backend import NOWHERE, Compiled, Ints, states_of
from runtime.base.upload import upload
from runtime.comm.collectives import Route
from runtime.mixers.rank_pieces import RankPieces, after, routing

# Scans work in chunks of about this many tokens. Pieces share a call if that pads none by more than a third.
_CHUNK, _LEAST_SHARE = 64, 0.75


class Scanned(NamedTuple):
    """out: from a zero state. maps: [pieces, ...]. entering: from the entering states to what they add to `out`."""

    out: Tensor
    maps: Tensor
    entering: Callable[[Tensor], Tensor]


class Recurrence(Protocol):
    """Tensors have a row for each piece. A piece's map is a tensor of `map_shape` and `dtype`."""

    map_shape: tuple[int, ...]
    dtype: torch.dtype

    def scan(self, tensors: Sequence[Tensor], real: Tensor | None, *, continues: bool) -> Scanned:
        """real: [pieces, tokens], False at the padding, which must leave the state as it is."""

    def leaving(self, maps: Tensor, entering: Tensor | None) -> Tensor:
        """The states that leave some pieces. None is a zero state."""

    def no_tokens(self, tensors: Sequence[Tensor]) -> Tensor:
        """The output of a rank that holds none."""


def check_scan_options(
    compiled: Compiled, sequence: str, options: dict[str, Any], refused: Sequence[str], *, final: bool
) -> None:
    """Take out the options that say nothing, and refuse those that a split scan cannot honour."""
    for name in ("initial_state", "initial_states", "cu_seqlens", "seq_idx", *refused):
        if (value := options.pop(name, None)) is not None and value is not False:
            raise ValueError(f"A split scan cannot take {name}. It starts each of the plan's documents from zeros.")
    if final and compiled.shape(sequence).packed:
        raise ValueError("A row of several documents has no one final state. Give each document a row of its own.")


def pass_states(
    compiled: Compiled, sequence: str, recurrence: Recurrence, tensors: Sequence[Tensor], *, final: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The output, and with `final` the state after the last token. tensors: each is [batch, local tokens, ...]."""
    routes = routing(_Routes, compiled, sequence, final, tensors[0].device)
    pieces, size = routes.pieces, tensors[0].shape[:2]
    batch = size[0] // pieces.all.rows
    columns = [routes.by_call(pieces.joined(x)) for x in tensors]
    results = []
    for call, *own in zip(routes.calls, *columns, strict=False):
        real = None if call.real is None else call.real.repeat(batch, 1)
        results.append(recurrence.scan(own, real, continues=call.parents is not None))
    with torch.autocast(tensors[0].device.type, enabled=False):
        none = tensors[0].new_empty(batch, 0, *recurrence.map_shape, dtype=recurrence.dtype)
        maps = torch.cat([none, *(result.maps.unflatten(0, (batch, -1)) for result in results)], 1)
        own_maps = after(maps.index_select(1, routes.given), *tensors)
        fetched = pieces.fetch(routes.route, own_maps)
        states = routes.fold(recurrence, torch.cat([own_maps, fetched], 1))
        outs = []
        for call, (out, _, entering) in zip(routes.calls, results, strict=True):
            if call.parents is not None:
                out = (out + entering(states.index_select(1, call.parents).flatten(0, 1))).to(out.dtype)
            outs.append(out.unflatten(0, (batch, -1)).flatten(1, 2))
    whole = routes.in_order(outs).reshape(*size, *outs[0].shape[2:]) if outs else recurrence.no_tokens(tensors)
    return after(whole, fetched), states[:, routes.last] if final else None


class _Call(NamedTuple):
    """Pieces that run in one call, padded to one length. parents: their entering states, among the folded ones."""

    pieces: int
    length: int
    real: Tensor | None
    parents: Tensor | None


class _Routes:
    """given: the pieces whose maps the rank gives, among those of its calls. last: the row's last state, if folded."""

    def __init__(self, pieces: RankPieces, final: bool, device: torch.device) -> None:
        self.pieces = pieces
        number, wanted, fetch = states_of(pieces.compiled, pieces.sequence, final)
        self.route, parent = Route(fetch, pieces.rank), pieces.all.tree.parent
        givers = np.flatnonzero(number != NOWHERE)
        pool = givers[np.concatenate([side.table().positions(pieces.rank) for side in (fetch.source, fetch.target)])]
        folded = givers[wanted.positions(pieces.rank)]
        folded = folded[np.argsort(pieces.all.level[folded], kind="stable")]
        self._to_fold = upload(_places(pool, folded), device)
        levels = np.split(folded, np.flatnonzero(np.diff(pieces.all.level[folded])) + 1)
        self._level_sizes = [*map(len, levels)]
        self._parents = [upload(_places(above, parent[own]), device) for above, own in pairwise(levels)]
        self.last = int(np.argmax(folded == len(parent) - 1)) if final else 0

        groups = _similar_lengths(pieces.length, parent[pieces.own] != NOWHERE)
        self.calls, tokens, is_real = [], [np.arange(0)], [np.zeros(0, bool)]
        for group in groups:
            lengths, parents = pieces.length[group, None], parent[pieces.own[group]]
            offsets = np.arange(lengths.max())
            real = offsets < lengths
            tokens.append((pieces.first[group, None] + np.minimum(offsets, lengths - 1)).ravel())
            is_real.append(real.ravel())
            entering = None if parents[0] == NOWHERE else upload(_places(folded, parents), device)
            self.calls.append(_Call(len(group), len(offsets), None if real.all() else upload(real, device), entering))
        in_calls = pieces.own[np.concatenate([np.arange(0), *groups])]
        self.given = upload(_places(in_calls, pool[: len(fetch.source.table().positions(pieces.rank))]), device)
        index, kept = np.concatenate(tokens), np.flatnonzero(np.concatenate(is_real))
        self._order: tuple[Tensor, Tensor] | None = None
        if not np.array_equal(index, np.arange(len(index))):
            self._order = upload(index, device), upload(kept[np.argsort(index[kept])], device)

    def by_call(self, x: Tensor) -> list[Tensor]:
        """[batch x pieces, length, ...] for each call."""
        x = x if self._order is None else x.index_select(1, self._order[0])
        parts = x.split([call.pieces * call.length for call in self.calls], 1) if len(self.calls) > 1 else [x]
        return [part.reshape(-1, call.length, *x.shape[2:]) for call, part in zip(self.calls, parts, strict=False)]

    def in_order(self, outs: list[Tensor]) -> Tensor:
        joined = torch.cat(outs, 1) if len(outs) > 1 else outs[0]
        return joined if self._order is None else joined.index_select(1, self._order[1])

    def fold(self, recurrence: Recurrence, pool: Tensor) -> Tensor:
        """The state that leaves each wanted piece. All pieces at one depth of their documents go together."""
        roots, *levels = pool.index_select(1, self._to_fold).split(self._level_sizes, 1)
        states = [recurrence.leaving(roots, None)]
        for maps, parents in zip(levels, self._parents, strict=True):
            states.append(recurrence.leaving(maps, states[-1].index_select(1, parents)))
        return torch.cat(states, 1)


def _places(listed: Ints, wanted: Ints) -> Ints:
    order = np.argsort(listed)
    places: Ints = order[listed[order].searchsorted(wanted)]
    return places


def _similar_lengths(lengths: Ints, continues: np.ndarray) -> list[Ints]:
    """Groups of pieces. Those that start a document need less work, and are kept apart."""
    chunks, groups = -(-lengths // _CHUNK), list[list[int]]()
    for piece in np.lexsort((-lengths, continues)).tolist():
        longest = groups[-1][0] if groups else None
        if longest is None or continues[longest] != continues[piece] or chunks[piece] < _LEAST_SHARE * chunks[longest]:
            groups.append([])
        groups[-1].append(piece)
    return [np.sort(group) for group in sorted(groups, key=min)]
