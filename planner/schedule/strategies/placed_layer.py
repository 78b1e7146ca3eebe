"""What a strategy is given: one attention layer, placed on the ranks."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import Ints, RangeTable, distinct, expand, ints
from planner.ir.steps import Attend, Links, ShardSpec, Tiles, links_among
from planner.schedule.strategies.local_overlap import halves


@dataclass(frozen=True, eq=False)
class Layer:
    """mask: the visible pairs, by global position.
    rings: [groups, members]. The ranks of a group hold the same heads and, between them, every key that they see.
    inner_ring, buffer_tokens: as in the spec. node: how many consecutive CP ranks share a node, where that is known.
    relay_nodes: the node of each rank, where `direct` may send a key to a node once and pass it on there.
    latent: latents travel in place of the keys and values, and are far smaller than any query.
    """

    mask: Bands
    queries: ShardSpec
    keys: ShardSpec
    rings: Ints
    inner_ring: int | None = None
    buffer_tokens: int | None = None
    node: int | None = None
    latent: bool = False
    relay_nodes: Ints | None = None
    _work_of: dict[int, Bands] = field(default_factory=dict, init=False)

    @property
    def ranks(self) -> int:
        return self.rings.size

    @cached_property
    def query_table(self) -> RangeTable:
        return self.queries.table()

    @cached_property
    def key_table(self) -> RangeTable:
        return self.keys.table()

    @cached_property
    def work(self) -> Bands:
        """The mask cut to the queries of each rank that holds a head."""
        bands = self.mask.restrict_to_queries(self.query_table)
        return bands.select((self.queries.heads[:, 0] < self.queries.heads[:, 1])[bands.rank])

    @cached_property
    def needs(self) -> RangeTable:
        """The keys that each rank's queries see."""
        return self.work.keys(self.ranks)

    @cached_property
    def missing(self) -> RangeTable:
        """The keys that each rank needs and does not hold."""
        return self.needs - self.key_table

    @cached_property
    def own_tiles(self) -> Bands:
        """The work of each rank on the keys that it holds."""
        return self.work.restrict_to_keys(self.key_table)

    @cached_property
    def ring_of(self) -> Ints:
        """The group of each rank."""
        return ints(np.argsort(self.rings.ravel()) // self.rings.shape[1])

    @cached_property
    def member_of(self) -> Ints:
        """The place of each rank in its group."""
        return ints(np.argsort(self.rings.ravel()) % self.rings.shape[1])

    @cached_property
    def owners(self) -> tuple[Ints, Ints]:
        """Where each range of keys starts, in ascending order, and the member of a group that holds it."""
        held = self.key_table
        starts, first = np.unique(held.start, return_index=True)
        return starts, self.member_of[held.row[first]]

    def links_from_owners(self, wanted: RangeTable) -> Links:
        """From the owner of each key to the ranks that want it."""

        @cache
        def pairs() -> tuple[Ints, Ints]:
            starts, members = self.owners
            which, piece = expand(starts.searchsorted(wanted.start, "right") - 1, starts.searchsorted(wanted.stop))
            receiver = wanted.row[which]
            sender = self.rings[self.ring_of[receiver], members[piece]]
            return np.divmod(distinct(sender * self.ranks + receiver), self.ranks)

        return lambda rank: links_among(*pairs(), rank)

    def flipped(self) -> "Layer":
        """With queries and keys in each other's place."""
        return replace(self, mask=self.mask.flipped(), queries=self.keys, keys=self.queries)

    def tiles(self, keys: ShardSpec) -> Tiles:
        """The tiles in which each rank's own queries meet all that they see of `keys`."""

        @cache
        def tiles(rank: int | None) -> Bands:
            if rank is None:
                return self.work.restrict_to_keys(keys.table())
            if rank not in self._work_of:
                self._work_of[rank] = self.work.select(self.work.rank == rank)
            own = self._work_of[rank]
            which, k0, k1 = keys.tokens(ints([rank])).cut(own.rank * 0, own.k0, own.k1)
            return own.select(which)._replace(k0=k0, k1=k1).tight()

        return tiles

    def attend(self, name: str, keys: ShardSpec) -> Attend:
        return Attend(name, self.queries, keys, self.tiles(keys))

    def attend_own(self) -> list[Attend]:
        """The steps on a rank's own keys, for a strategy that goes on to fetch others."""
        early, late = halves(self.own_tiles, self.ranks)
        steps = [Attend("attend 0", self.queries, self.keys, early)]
        return steps if late is None else [*steps, Attend("attend own", self.queries, self.keys, late, deferred=True)]
