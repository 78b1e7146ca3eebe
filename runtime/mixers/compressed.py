"""Compressed attention, as in DeepSeek-V4: a query sees a window of tokens, and pooled tokens for all before it.

A rank pools the groups that end in its tokens, and fetches the pooled tokens of earlier ones. There is one head of
keys, which are also the values. Queries go in blocks that backward computes again, so memory is linear.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.backend import Compiled, expand, groups_of, window_of
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import first_order_only
from runtime.base.upload import upload
from runtime.comm.collectives import Route
from runtime.mixers.rank_pieces import RankPieces, check_call, routing
from runtime.mixers.sparse import Candidates, Score, choose, query_blocks

# A block of queries computes all pairs with the union of their windows, so it is about as long as one window.
_LEAST_BLOCK = 64


class Groups:
    """A rank's groups of tokens. One ends at every `rate` real tokens of a document, and pools the last `width`.

    Tensors with an entry for each group have one row where the rows of the batch differ.
    """

    def __init__(self, pieces: RankPieces, rate: int, width: int, batch: int, device: torch.device) -> None:
        self._pieces = pieces = RankPieces(pieces.compiled, pieces.sequence, by_padding=True)
        first, count, halo, fetch = groups_of(pieces.compiled, pieces.sequence, rate, width)
        self._halo, self._fetch = Route(halo, pieces.rank), Route(fetch, pieces.rank)
        tokens, pooled = (step.target.table().positions(pieces.rank) for step in (halo, fetch))
        members, numbers, self.by_piece = [np.empty((0, width), int)], [np.empty(0, int)], []
        for path in pieces.paths(batch):
            rows = upload(pooled.searchsorted(expand(first[path.pieces], (first + count)[path.pieces])[1]), device)
            seen, in_document = path.seen // rate, -(-path.width // rate)
            self.by_piece.append(Candidates(path.row, path.first, rows, rows, seen, upload(seen, device), in_document))
            if pieces.all.rows > 1 or not path.row:
                numbers.append(np.arange(len(rows) - count[path.pieces[-1]], len(rows)))
                # What a document's first group would take from before it has no weight, so any token serves.
                places = np.maximum((numbers[-1][:, None] + 1) * rate + np.arange(-width, 0), 0)
                members.append(tokens.searchsorted(path.tokens[path.real][places]))
        self._members = upload(np.concatenate(members).ravel(), device).view(-1, width)
        self.numbers = upload(np.concatenate(numbers), device)
        """How many groups come before each in its document."""

    def members(self, x: Tensor) -> Tensor:
        """From [batch, local tokens, dim] to [rows, groups, width, dim]."""
        return self._pieces.fetch(self._halo, self._pieces.joined(x))[:, self._members]

    def visible(self, pooled: Tensor) -> Tensor:
        """From the rank's own pooled tokens, [rows, groups, dim], to all that it may see."""
        return self._pieces.fetch(self._fetch, pooled)


def groups_for(compiled: Compiled, sequence: str, x: Tensor, *, rate: int, width: int) -> Groups:
    """x: any tensor of [batch, local tokens, ...]."""
    check_call(compiled, sequence, "compressed attention", {"its input": x})
    return routing(Groups, compiled, sequence, rate, width, len(x), x.device)


def select_groups(groups: Groups, keys: Tensor, score: Score, *, shape: tuple[int, ...], heads: int) -> Tensor:
    """The pooled tokens that each local query attends to, with -1 for none. shape: [batch, local tokens, top_k].

    keys: the indexer's, for the rank's own groups. heads: how many scores `score` holds for each pair.
    """
    return choose(keys.new_full(shape, -1, dtype=torch.int32), groups.by_piece, groups.visible(keys), score, heads)


class Pooled(NamedTuple):
    """tokens: those of the rank's own groups. chosen: from `select_groups`, or None where a query sees all."""

    groups: Groups
    tokens: Tensor
    chosen: Tensor | None


def compressed_attention(
    compiled: Compiled,
    sequence: str,
    q: Tensor,
    kv: Tensor,
    sinks: Tensor,
    pooled: Pooled | None,
    *,
    window: int,
    scale: float,
) -> Tensor:
    """q and the result: [batch, local tokens, heads, dim]. kv: [batch, local tokens, dim]. sinks: [heads]."""
    check_call(compiled, sequence, "attention to a window", {"q": q, "kv": kv})
    windows = routing(_Windows, compiled, sequence, window, len(q), q.device)
    table = windows.fetch(kv.to(q.dtype))
    layer, chosen = _Layer(windows, None, table.shape[1], scale), q.new_empty(*q.shape[:2], 0, dtype=torch.int32)
    if pooled is not None:
        table = torch.cat([table, pooled.groups.visible(pooled.tokens.to(q.dtype))], 1)
        if pooled.chosen is None:
            layer = layer._replace(all_of=pooled.groups)
        else:
            chosen = pooled.chosen
    out: Tensor = _Attend.apply(q, table, sinks, chosen, layer)
    return out


class _Windows:
    """by_piece: its row, its first local token, and the fetched keys from `size - 1` before that, or -1 for none."""

    def __init__(self, pieces: RankPieces, size: int, batch: int, device: torch.device) -> None:
        self._pieces = pieces = RankPieces(pieces.compiled, pieces.sequence, by_padding=True)
        step = window_of(pieces.compiled, pieces.sequence, size)
        self._route, held = Route(step, pieces.rank), step.target.table().positions(pieces.rank)
        self.size, self.by_piece = size, []
        for path in pieces.paths(batch):
            count = path.length + size - 1
            rows = np.where(path.real[-count:], held.searchsorted(path.tokens[-count:]), -1)
            rows = np.append(np.full(count - len(rows), -1), rows)
            self.by_piece.append((path.row, path.first, upload(rows, device)))

    def fetch(self, x: Tensor) -> Tensor:
        return self._pieces.fetch(self._route, self._pieces.joined(x))


class _Block(NamedTuple):
    """shared: the keys that all its queries are scored against. own: [queries, top_k], the keys of each alone.

    hidden: [queries, shared keys + top_k].
    """

    row: int
    queries: slice
    shared: Tensor
    own: Tensor
    hidden: Tensor


class _Layer(NamedTuple):
    """all_of: the groups, where a query sees all earlier ones. offset: where the pooled tokens begin among the keys."""

    windows: _Windows
    all_of: Groups | None
    offset: int
    scale: float

    def blocks(self, q: Tensor, chosen: Tensor) -> Iterator[_Block]:
        size, most = self.windows.size, max(self.windows.size, _LEAST_BLOCK)
        for index, (row, first, window) in enumerate(self.windows.by_piece):
            pooled = None if self.all_of is None else self.all_of.by_piece[index]
            scores = q.shape[2] * (size + most + (0 if pooled is None else len(pooled.keys)))
            for block in query_blocks(
                len(window) - size + 1, scores + chosen.shape[2] * sum(q.shape[2:]), q.device, most
            ):
                queries, shared = (
                    slice(first + block.start, first + block.stop),
                    window[block.start : block.stop + size - 1],
                )
                band = q.new_ones(block.stop - block.start, len(shared), dtype=torch.bool).triu_().tril_(size - 1)
                hidden, shared = ~band | (shared < 0), shared.clamp(min=0)
                if pooled is not None:
                    count = int(pooled.seen[block].max())
                    later = torch.arange(count, device=q.device) >= pooled.seen_on_device[block, None]
                    hidden, shared = (
                        torch.cat([hidden, later], 1),
                        torch.cat([shared, pooled.keys[:count] + self.offset]),
                    )
                own = chosen[row, queries]
                hidden = torch.cat([hidden, own < 0], 1)
                yield _Block(row, queries, shared, torch.where(own < 0, 0, own + self.offset), hidden)


class _Attend(torch.autograd.Function):
    """table: [rows, keys, dim], the fetched tokens and then the pooled ones."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, table: Tensor, sinks: Tensor, chosen: Tensor, layer: _Layer) -> Tensor:
        ctx.save_for_backward(q, table, sinks, chosen)
        ctx.layer, out = layer, q.new_empty(q.shape)
        for row, queries, shared, own, hidden in layer.blocks(q, chosen):
            keys = table[row % len(table)]
            out[row, queries] = _attend(q[row, queries], keys[shared], keys[own], sinks, hidden, layer.scale)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, table, sinks, chosen = ctx.saved_tensors
        dtable, dsinks = (torch.zeros_like(x, dtype=accum_dtype(x.dtype)) for x in (table, sinks))
        dq = torch.empty_like(q)
        for row, queries, shared, own, hidden in ctx.layer.blocks(q, chosen):
            keys, dkeys = table[row % len(table)], dtable[row % len(table)]
            given = q[row, queries], keys[shared], keys[own], sinks.to(dsinks.dtype)
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in given]
                out = _attend(leaves[0], leaves[1], leaves[2], leaves[3], hidden, ctx.layer.scale)
            dq[row, queries], dshared, down, of_sinks = torch.autograd.grad(out, leaves, dout[row, queries])
            dkeys.index_add_(0, shared, dshared.to(dkeys.dtype))
            dkeys.index_add_(0, own.flatten(), down.flatten(0, 1).to(dkeys.dtype))
            dsinks += of_sinks
        return dq, dtable.to(table.dtype), dsinks.to(sinks.dtype), None, None


def _attend(q: Tensor, shared: Tensor, own: Tensor, sinks: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """One softmax over the keys of both kinds and the sink."""
    scores = torch.cat([q @ shared.mT, q @ own.mT], 2).to(accum_dtype(q.dtype)) * scale
    sink = sinks.to(scores.dtype)[:, None].expand(len(q), -1, 1)
    weights = torch.cat([scores.masked_fill(hidden[:, None], -torch.inf), sink], 2).softmax(2).to(q.dtype)
    of_shared, of_own, _ = weights.split([len(shared), own.shape[1], 1], 2)
    return torch.baddbmm(of_shared @ shared, of_own, own)
