"""Sparse attention with an indexer, as in DeepSeek-V3.2: each query attends to the top k of all earlier tokens.

Thousands of queries together choose nearly every key, so a rank fetches the index keys and latents of all tokens that
it may see, and the plan does not depend on the data. Both steps work on blocks of queries, so memory is linear.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from planner.backend import Compiled, Ints
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import first_order_only
from runtime.base.upload import upload
from runtime.comm.collectives import Route
from runtime.mixers.rank_pieces import RankPieces, after, check_call, routing

# The numbers that a block of queries may hold at once.
_BLOCK_ON_CPU, _BLOCK_ON_DEVICE = 1 << 22, 1 << 27

Score = Callable[[int, slice, Tensor], Tensor]
"""From a row, some of its local queries and [1, keys, dim] to the indexer's scores, [1, queries, keys]."""


def select_tokens(compiled: Compiled, sequence: str, keys: Tensor, score: Score, *, top_k: int, heads: int) -> Tensor:
    """The positions that each local query attends to, [batch, local tokens, top_k], with -1 for none.

    keys: the indexer's, [batch, local tokens, dim]. heads: how many scores `score` holds for each pair.
    """
    check_call(compiled, sequence, "an indexer", {"the index keys": keys})
    paths = routing(_Paths, compiled, sequence, len(keys), keys.device)
    chosen = keys.new_full((*keys.shape[:2], top_k), -1, dtype=torch.int32)
    return choose(chosen, paths.by_piece, paths.fetch(paths.index_keys, keys), score, heads)


def choose(chosen: Tensor, by_piece: list["Candidates"], keys: Tensor, score: Score, heads: int) -> Tensor:
    """Fill `chosen` with each query's best keys, of those that were fetched.

    A query's scores are ranked in a row as long as its document, as on one device, so that ties fall alike.
    """
    for piece in by_piece:
        own = keys[piece.row % len(keys)].index_select(0, piece.keys)[None]
        for block in query_blocks(len(piece.seen), piece.width * heads, keys.device):
            count = int(piece.seen[block].max())
            if not count:
                continue
            queries = slice(piece.first + block.start, piece.first + block.stop)
            scores = F.pad(score(piece.row, queries, own[:, :count])[0], (0, piece.width - count))
            hidden = torch.arange(piece.width, device=keys.device) >= piece.seen_on_device[block, None]
            best, columns = scores.masked_fill_(hidden, -torch.inf).topk(min(chosen.shape[2], piece.width))
            positions = piece.positions[columns.clamp_(max=count - 1)].masked_fill_(best == -torch.inf, -1)
            chosen[piece.row, queries, : positions.shape[1]] = positions
    return chosen


def sparse_attention(
    compiled: Compiled, sequence: str, q: Tensor, latents: Tensor, up_projection: Tensor, chosen: Tensor, scale: float
) -> Tensor:
    """Attend in the absorbed form, in which no key or value is ever made. The result is [batch, tokens, heads, dim].

    q: [batch, local tokens, heads, head_dim], with the rotary part last. chosen: from `select_tokens`.
    latents: [batch, local tokens, latent_dim + rope_dim]. up_projection: [heads x (key part + value_dim), latent_dim].
    """
    check_call(compiled, sequence, "sparse attention", {"q": q, "the latents": latents})
    paths, latent_dim = routing(_Paths, compiled, sequence, len(q), q.device), up_projection.shape[1]
    rope_dim = latents.shape[2] - latent_dim
    to_keys, to_values = up_projection.unflatten(0, (q.shape[2], -1)).tensor_split([q.shape[3] - rope_dim], 1)
    plain, rotary = q.tensor_split([q.shape[3] - rope_dim], 3)
    absorbed = torch.einsum("bthd,hdl->bthl", plain, to_keys)
    absorbed = torch.cat([absorbed, rotary.to(absorbed.dtype)], 3) * scale
    fetched = paths.fetch(paths.latents, latents.to(absorbed.dtype))
    rows = paths.rows_of(chosen, fetched.shape[1])
    out = _AttendToRows.apply(absorbed.flatten(0, 1), fetched.flatten(0, 1), rows.flatten(0, 1), latent_dim)
    return after(torch.einsum("bthl,hdl->bthd", out.unflatten(0, q.shape[:2]), to_values), fetched)


class _AttendToRows(torch.autograd.Function):
    """q: [queries, heads, width]. table: [keys, width], whose first columns are the values. rows: [queries, top_k]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, table: Tensor, rows: Tensor, value_dim: int) -> Tensor:
        ctx.save_for_backward(q, table, rows)
        out = q.new_empty(*q.shape[:2], value_dim)
        for block in query_blocks(len(q), rows.shape[1] * sum(q.shape[1:]), q.device):
            out[block] = _attend(q[block], table[rows[block].clamp(min=0)], rows[block] < 0, value_dim)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, table, rows = ctx.saved_tensors
        dq, dtable = torch.empty_like(q), torch.zeros_like(table, dtype=accum_dtype(table.dtype))
        for block in query_blocks(len(q), rows.shape[1] * sum(q.shape[1:]), q.device):
            index = rows[block].clamp(min=0)
            with torch.enable_grad():
                queries, keys = (x.detach().requires_grad_() for x in (q[block], table[index]))
                out = _attend(queries, keys, rows[block] < 0, dout.shape[2])
            dq[block], dkeys = torch.autograd.grad(out, (queries, keys), dout[block])
            dtable.index_add_(0, index.flatten(), dkeys.flatten(0, 1).to(dtable.dtype))
        return dq, dtable.to(table.dtype), None, None


def _attend(q: Tensor, keys: Tensor, hidden: Tensor, value_dim: int) -> Tensor:
    scores = (q @ keys.mT).to(accum_dtype(q.dtype))
    weights = scores.masked_fill(hidden[:, None], torch.finfo(scores.dtype).min).softmax(2)
    return weights.masked_fill(hidden[:, None], 0).to(q.dtype) @ keys[..., :value_dim]


def query_blocks(queries: int, each: int, device: torch.device, most: int | None = None) -> Iterator[slice]:
    """each: the numbers that one query holds. most: a limit on the queries of a block."""
    size = max(min((_BLOCK_ON_CPU if device.type == "cpu" else _BLOCK_ON_DEVICE) // each, most or queries), 1)
    return (slice(first, min(first + size, queries)) for first in range(0, queries, size))


class Candidates(NamedTuple):
    """The queries of one piece in one row, from the local token `first` on.

    keys, positions: what they choose from, as rows of the fetched keys and as the numbers that stand for those.
    seen: how many of those each query sees. width: how many its whole document has on one device.
    """

    row: int
    first: int
    keys: Tensor
    positions: Tensor
    seen: Ints
    seen_on_device: Tensor
    width: int


class _Paths:
    def __init__(self, pieces: RankPieces, batch: int, device: torch.device) -> None:
        steps = [pieces.all.paths(f"fetch {name}s", name) for name in ("index key", "latent")]
        self._pieces, (self.index_keys, self.latents) = pieces, (Route(step, pieces.rank) for step in steps)
        shape, held = pieces.compiled.shape(pieces.sequence), steps[0].target.table().positions(pieces.rank)
        self._held, self._length, self.by_piece = upload(held, device), shape.length, []
        for path in pieces.paths(batch):
            real, seen = path.tokens[path.real], path.seen
            keys, places = upload(held.searchsorted(real), device), upload(real % shape.length, device)
            self.by_piece.append(Candidates(path.row, path.first, keys, places, seen, upload(seen, device), path.width))

    def fetch(self, route: Route, x: Tensor) -> Tensor:
        return self._pieces.fetch(route, self._pieces.joined(x))

    def rows_of(self, chosen: Tensor, held: int) -> Tensor:
        """From positions in a row to rows of the fetched tensor, with its batch dim flattened."""
        row, joined = torch.arange(len(chosen), device=chosen.device)[:, None, None], self._pieces.all.rows > 1
        places = torch.searchsorted(self._held, chosen + row * (self._length * joined)) + row * (held * (not joined))
        return places.masked_fill(chosen < 0, -1).int()
