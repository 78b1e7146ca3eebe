"""The steps that a plan is made of. Each is the same for all ranks, and gives any rank's row on demand."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import Ints, RangeTable, ints

Tokens = Callable[[Ints], RangeTable]
"""Given ranks, a table whose row i has the tokens of `ranks[i]`."""

Links = Callable[[int | None], tuple[Ints, Ints]]
"""The (sender, receiver) pairs that one rank is part of, or all of them for None. No pair repeats."""

Tiles = Callable[[int | None], Bands]
"""The tiles of one rank, or of all ranks for None."""


@dataclass(frozen=True, eq=False)
class ShardSpec:
    """Which tokens and heads each rank holds of some tensors, which are [batch, tokens, heads, dim].

    heads: [ranks, 2], the range of heads on each rank.
    remote: set where the tokens are a passing copy of other ranks' tokens.
    """

    name: str
    tokens: Tokens
    heads: Ints
    remote: "RemoteShard | None" = None
    _common: dict[tuple["ShardSpec", bytes, bytes], RangeTable] = field(default_factory=dict, init=False, repr=False)

    def in_common(self, ranks: Ints, other: "ShardSpec", other_ranks: Ints) -> RangeTable:
        """The tokens that each of `ranks` shares with its peer in `other`. A fetch and its return ask the same."""
        if other.remote is not None and other.remote.owner is self:
            return other.in_common(other_ranks, self, ranks)
        key = (other, ranks.tobytes(), other_ranks.tobytes())
        if key not in self._common:
            self._common[key] = self.tokens(ranks) & other.tokens(other_ranks)
        return self._common[key]

    def table(self) -> RangeTable:
        return self.tokens(np.arange(len(self.heads)))


@dataclass(frozen=True, eq=False)
class RemoteShard:
    """Whose tokens a rank has fetched. Results and gradients go back there.

    owner: where the tokens belong, or the relays that passed them on, which are remote themselves.
    links: from each owner to each rank that fetches, whichever way the tokens travel.
    used: the tokens that a rank computes with, where it only passes others on.
    """

    owner: ShardSpec
    links: Links
    used: Tokens | None = None


class Value(NamedTuple):
    """One tensor under one shard spec: `k`, `v`, `q`, `out`, `lse`, the unmerged `part`, or a gradient such as `dk`."""

    tensor: str
    shard_spec: ShardSpec


def values(tensors: tuple[str, ...], shard_spec: ShardSpec) -> list[Value]:
    return [Value(tensor, shard_spec) for tensor in tensors]


class Messages(NamedTuple):
    """A table of messages. Row i of `tokens` and of `heads` is what `sender[i]` gives `receiver[i]`."""

    sender: Ints
    receiver: Ints
    tokens: RangeTable
    heads: Ints

    def cells(self) -> Ints:
        """The (token, head) pairs in each message."""
        return self.tokens.sizes() * (self.heads[:, 1] - self.heads[:, 0])

    def select(self, which: Ints) -> "Messages":
        return Messages(self.sender[which], self.receiver[which], self.tokens.take(which), self.heads[which])


@dataclass(frozen=True, eq=False)
class Transfer:
    """Along each link, the sender gives what it has in `source` and the receiver wants in `target`.

    combine: `copy` fills the target, `add` sums into it, `merge` joins partial results by log-sum-exp.
    only: a limit on the tokens that each sender gives.
    """

    name: str
    kind: str
    tensors: tuple[str, ...]
    source: ShardSpec
    target: ShardSpec
    links: Links
    combine: Literal["copy", "add", "merge"] = "copy"
    only: Tokens | None = None

    @cached_property
    def reads(self) -> list[Value]:
        return values(self.tensors, self.source)

    @cached_property
    def writes(self) -> list[Value]:
        return values(self.tensors, self.target)

    @cached_property
    def is_collective(self) -> bool:
        """An all-to-all among all CP ranks is one call. Any other transfer is a batch of sends and receives."""
        ranks = len(self.source.heads)
        return self.kind == "all-to-all" and ranks > 1 and np.count_nonzero(self.links(0)[0] == 0) == ranks

    def messages(self, rank: int | None = None) -> tuple[Messages, Messages]:
        """The sends and the receives that one rank posts, or that all do. A send to oneself is a copy."""
        if rank is None:
            return self._all_messages, self._all_messages
        table = self._along(*self.links(rank))
        real = table.cells() > 0
        sends, receives = ((real & (end == rank)).nonzero()[0] for end in (table.sender, table.receiver))
        return table.select(sends), table.select(receives)

    @cached_property
    def _all_messages(self) -> Messages:
        """The verifier and each figure read the same table."""
        table = self._along(*self.links(None))
        real = table.cells() > 0
        return table if real.all() else table.select(real.nonzero()[0])

    def _along(self, sender: Ints, receiver: Ints) -> Messages:
        ours, theirs = self.source.heads.take(sender, axis=0), self.target.heads.take(receiver, axis=0)
        heads = np.minimum(ours, theirs)
        heads[:, 0] = np.maximum(ours[:, 0], theirs[:, 0])
        if self.only is None:
            return Messages(sender, receiver, self.source.in_common(sender, self.target, receiver), heads)
        return Messages(sender, receiver, self.only(sender) & self.target.tokens(receiver), heads)

    def adjoint(self, name: str, tensors: tuple[str, ...], combine: Literal["copy", "add"]) -> "Transfer":
        """The same messages, the other way."""
        return Transfer(name, self.kind, tensors, self.target, self.source, reverse(self.links), combine)


@dataclass(frozen=True, eq=False)
class Attend:
    """Run the kernel on some tiles, and add the result to what the queries have gathered so far.

    deferred: backward keeps the step for its very end, to hide the last return of gradients.
    """

    name: str
    queries: ShardSpec
    keys: ShardSpec
    tiles: Tiles
    backward: bool = False
    deferred: bool = False
    kind = "attend"

    @cached_property
    def reads(self) -> list[Value]:
        return values(BACKWARD_QUERIES if self.backward else QUERIES, self.queries) + values(KEYS, self.keys)

    @cached_property
    def writes(self) -> list[Value]:
        if self.backward:
            return values(("dq",), self.queries) + values(("dk", "dv"), self.keys)
        return values(PARTIAL, self.queries)


@dataclass(frozen=True, eq=False)
class Merge:
    """Close the softmax over all tiles: count the sinks once, and round to the dtype of the queries."""

    name: str
    queries: ShardSpec
    kind = "merge"

    @cached_property
    def reads(self) -> list[Value]:
        return values(PARTIAL, self.queries)

    @cached_property
    def writes(self) -> list[Value]:
        return values(("out", "lse"), self.queries)


@dataclass(frozen=True, eq=False)
class Expand:
    """Latent attention: make keys and values of some latents, or in backward make their gradients of those."""

    name: str
    latents: ShardSpec
    keys: ShardSpec
    backward: bool = False
    kind = "expand"

    @cached_property
    def reads(self) -> list[Value]:
        return values(LATENTS, self.latents) + values(("dk", "dv") * self.backward, self.keys)

    @cached_property
    def writes(self) -> list[Value]:
        return values(LATENT_GRADIENTS, self.latents) if self.backward else values(KEYS, self.keys)


Step = Transfer | Attend | Merge | Expand

QUERIES = ("q",)
KEYS = ("k", "v")
LATENTS = ("latent", "rope")
LATENT_GRADIENTS = ("dlatent", "drope")
PARTIAL = ("part", "part_lse")
BACKWARD_QUERIES = ("q", "out", "lse", "dout")


def shifted(groups: Ints, shifts: range | list[int]) -> Links:
    """Within each row of `groups`, link member i to member i + shift, for each of some distinct shifts."""
    size = groups.shape[1]

    def links(rank: int | None) -> tuple[Ints, Ints]:
        steps = ints(shifts)
        if rank is None:
            receivers = groups[:, (np.arange(size)[:, None] + steps) % size]
            return np.repeat(groups.ravel(), len(steps)), receivers.ravel()
        group, member = np.argwhere(groups == rank)[0]
        receivers = groups[group, (member + steps) % size]
        senders = groups[group, (member - steps[steps % size != 0]) % size]
        own = np.full(len(receivers) + len(senders), rank)
        return np.concatenate([own[: len(receivers)], senders]), np.concatenate([receivers, own[len(receivers) :]])

    return links


def everyone(groups: Ints) -> Links:
    """Link each member of a group to each member, itself included."""
    return shifted(groups, range(groups.shape[1]))


def links_among(sender: Ints, receiver: Ints, rank: int | None) -> tuple[Ints, Ints]:
    """Of a list of links, those that `Links` gives for a rank."""
    own = slice(None) if rank is None else (sender == rank) | (receiver == rank)
    return sender[own], receiver[own]


def reverse(links: Links) -> Links:
    return lambda rank: links(rank)[::-1]
