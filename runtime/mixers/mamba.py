"""Mamba 1's selective scan. Its decay differs for each number of the state, so ranks trade tokens for channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner import Plan
from planner.backend import Compiled, Ints, Row, expand, tree_of
from runtime.base.upload import upload
from runtime.comm.sharding import gather, to_head_shards, to_token_shards
from runtime.mixers.rank_pieces import RankPieces, check_call, routing


def selective_scan(
    compiled: Compiled,
    sequence: str,
    scan: Callable[..., Any],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    *,
    return_last_state: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """As mamba_ssm's `selective_scan_fn`. x, dt, z: [batch, channels, local tokens]. B, C: [batch, state, tokens]."""
    check_call(compiled, sequence, "a selective scan", {"x": x, "dt": dt, "B": B, "C": C}, dim=2)
    plan, paths, channels = Plan(compiled), routing(_Paths, compiled, sequence, x.device), x.shape[1]
    group, dtype = paths.pieces.group, x.dtype
    if channels < group.size:
        raise ValueError(f"A selective scan of {channels} channels cannot be split over {group.size} ranks.")
    stacked = torch.stack([each.to(dtype) for each in (x, dt, z) if each is not None], 3)
    by_channel = to_head_shards(plan, stacked, 2, 1, sequence=sequence).unbind(3)
    shared = gather(plan, torch.cat([B, C], 1), 2, sequence=sequence).chunk(2, 1)
    A, D, delta_bias = (p if p is None else p.tensor_split(group.size)[group.index] for p in (A, D, delta_bias))  # type: ignore[assignment]
    rows, state = [], None
    for row, own in enumerate(paths.by_row):
        chosen, outs = slice(row, row + 1) if len(paths.by_row) > 1 else slice(None), []
        for path in own.tokens:
            B, C, x, dt, *gate = (each[chosen].index_select(2, path) for each in (*shared, *by_channel))
            options |= {"D": D, "z": gate[0] if gate else None, "delta_bias": delta_bias}
            out, state = scan(x, dt, A, B, C, return_last_state=True, **options)
            outs.append(out)
        rows.append(torch.cat(outs, 2).index_select(2, own.places))
    out = to_token_shards(plan, torch.cat(rows).to(dtype), 2, 1, heads=channels, sequence=sequence)
    if not return_last_state or state is None:
        return out
    whole = state.new_zeros(len(state), channels, state.shape[2])
    whole.tensor_split(group.size, 1)[group.index].copy_(state.detach())
    return out, group.all_reduce(whole)


class _RowPaths(NamedTuple):
    """tokens: those of each path from a root to a leaf. places: where each token of the row first comes among them."""

    tokens: list[Tensor]
    places: Tensor


class _Paths:
    def __init__(self, pieces: RankPieces, device: torch.device) -> None:
        self.pieces, self.by_row = pieces, []
        for row in pieces.compiled.shape(pieces.sequence).rows[: pieces.all.rows]:
            paths = _paths(row)
            places = np.unique(np.concatenate(paths), return_index=True)[1]
            self.by_row.append(_RowPaths([upload(path, device) for path in paths], upload(places, device)))


def _paths(row: Row) -> list[Ints]:
    """A document needs a path of its own if it is a leaf, or if padding follows it that its children pass by."""
    ends, stops = np.cumsum(row.documents), tree_of(row).stop
    starts, parents, paths = ends - row.documents, row.parents or (-1,) * len(ends), []
    for document in sorted(set(range(len(ends))) - {p for p in parents if p >= 0 and stops[p] == ends[p]}):
        chain = [document]
        while parents[chain[0]] >= 0:
            chain.insert(0, parents[chain[0]])
        paths.append(expand(starts[chain], np.append(stops[chain[:-1]], ends[document]))[1])
    return paths
