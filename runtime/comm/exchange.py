"""One rank's part in a transfer step, on tensors that are [batch, tokens, heads, dim]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from planner.backend import Ints, Messages, ShardSpec, Transfer, expand, ints
from runtime.base.online_softmax import Partial
from runtime.base.upload import upload
from runtime.comm.transport import Group, Message

Finish = Callable[[Sequence[Tensor]], None]


@dataclass(frozen=True, eq=False)
class Leg:
    """The part of a local tensor that one message carries."""

    peer: int
    tokens: slice | Ints
    count: int
    heads: slice
    _indices: dict[torch.device, Tensor] = field(default_factory=dict)

    def read(self, tensor: Tensor) -> Tensor:
        """A view where the tokens are one run, and a copy otherwise."""
        if isinstance(self.tokens, slice):
            return tensor[:, self.tokens, self.heads]
        return tensor[:, :, self.heads].index_select(1, self._index(tensor.device))

    def write(self, tensor: Tensor, part: Tensor) -> None:
        tokens = self.tokens if isinstance(self.tokens, slice) else self._index(tensor.device)
        tensor[:, tokens, self.heads] = part.to(tensor.dtype)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        if isinstance(self.tokens, slice):
            self.read(tensor).add_(part)
        else:
            self.write(tensor, self.read(tensor).add_(part))

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = upload(cast(Ints, self.tokens), device)
        return self._indices[device]


def local_size(shard_spec: ShardSpec, rank: int) -> tuple[int, int]:
    """The tokens and heads that a rank holds."""
    first, last = shard_spec.heads[rank].tolist()
    return int(shard_spec.tokens(ints([rank])).sizes()[0]), last - first


class Exchange:
    def __init__(self, step: Transfer, rank: int) -> None:
        sends, receives = step.messages(rank)
        self.step, self._rank = step, rank
        self._sends = _legs(sends, sends.receiver, step.source, rank)
        self._receives = _legs(receives, receives.sender, step.target, rank)

    def start(
        self, group: Group, sources: Sequence[Tensor], dtypes: Sequence[torch.dtype], fresh: Sequence[Tensor] = ()
    ) -> Finish:
        """Post the messages in `dtypes`, and return the function that awaits them and writes the targets.

        fresh: the targets of a copy, so that messages can land in them directly.
        """
        sends: list[Message] = []
        own: list[Tensor] = []
        for leg in self._sends:
            parts = [leg.read(source) for source in sources]
            if leg.peer == self._rank:
                own = parts
            else:
                sends += [(leg.peer, part.to(dtype).contiguous()) for part, dtype in zip(parts, dtypes, strict=True)]
        receives: list[Message] = []
        arrivals: list[tuple[Leg, list[Tensor]]] = []
        for leg in self._receives:
            if leg.peer == self._rank:
                arrivals.append((leg, own))
                continue
            parts = _in_place(leg, fresh, dtypes)
            if not parts:
                size = (len(sources[0]), leg.count, leg.heads.stop - leg.heads.start)
                parts = [s.new_empty(*size, s.shape[3], dtype=d) for s, d in zip(sources, dtypes, strict=True)]
                arrivals.append((leg, parts))
            receives += [(leg.peer, part) for part in parts]
        wait = group.post(self.step.name, sends, receives, sources[0].device)

        def finish(targets: Sequence[Tensor]) -> None:
            wait()
            for leg, parts in arrivals:
                self._combine(leg, targets, parts)

        return finish

    def _combine(self, leg: Leg, targets: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        if self.step.combine == "merge":
            merged = Partial(*map(leg.read, targets))
            merged.merge(*parts)
            parts = merged
        for target, part in zip(targets, parts, strict=True):
            (leg.add if self.step.combine == "add" else leg.write)(target, part)


def _in_place(leg: Leg, targets: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """The views in which a message can land, or nothing if it needs buffers of its own."""
    views = [leg.read(target) for target in targets] if isinstance(leg.tokens, slice) else []
    return views if all(v.is_contiguous() and v.dtype == d for v, d in zip(views, dtypes, strict=False)) else []


def _legs(messages: Messages, peers: Ints, shard_spec: ShardSpec, rank: int) -> list[Leg]:
    tokens = messages.tokens
    start = shard_spec.tokens(ints([rank])).local(tokens.row * 0, tokens.start)
    stop = start + tokens.stop - tokens.start
    edges = tokens.row.searchsorted(range(len(peers) + 1)).tolist()
    heads = (messages.heads - shard_spec.heads[rank, 0]).tolist()
    legs = []
    for index, (peer, count) in enumerate(zip(peers.tolist(), tokens.sizes().tolist(), strict=True)):
        own = slice(edges[index], edges[index + 1])
        first, last = int(start[own][0]), int(stop[own][-1])
        where = slice(first, last) if last - first == count else expand(start[own], stop[own])[1]
        legs.append(Leg(peer, where, count, slice(*heads[index])))
    return legs
