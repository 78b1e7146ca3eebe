"""Keys travel round the ring, one hop a round, and drop off once no later rank needs them.

A double ring is a ring of inner rings. Keys go round an inner ring while a second copy crosses to the next one, so
the slow link is used once a lap. A plain ring is a single inner ring.
"""

from functools import cache, cached_property
from math import gcd

import numpy as np

from planner.ir.ranges import Ints, RangeTable, distinct, expand, ints
from planner.ir.steps import KEYS, Links, RemoteShard, ShardSpec, Step, Transfer
from planner.schedule.strategies.placed_layer import Layer


def ring(layer: Layer) -> list[Step]:
    routes = _routes(layer)
    laps = int(routes.last_lap.max(initial=0)) + 1
    hops = routes.last_hop.max(axis=1, initial=-1).tolist()
    if laps == 1 and hops[0] <= 0:
        return [layer.attend("attend 0", layer.keys)]
    steps: list[Step] = []
    first = layer.keys
    for lap in range(laps):
        held = first
        if lap + 1 < laps:
            first = routes.shard_spec(lap + 1, 0)
            steps.append(Transfer(f"outer ring {lap + 1}", "ring", KEYS, held, first, routes.links(1, 0)))
        for hop in range(hops[lap] + 1):
            number, current = lap * routes.width + hop, held
            if hop < hops[lap]:
                held = routes.shard_spec(lap, hop + 1)
                steps.append(Transfer(f"ring {number + 1}", "ring", KEYS, current, held, routes.links(0, 1)))
            steps += [layer.attend(f"attend {number}", current)] if number else layer.attend_own()
    return steps


def _routes(layer: Layer) -> "_Routes":
    """Inner rings are as the spec says. Otherwise they fill a node, if keys travel far enough for that to pay."""
    groups, members = layer.rings.shape
    if layer.inner_ring is not None:
        width = gcd(layer.inner_ring, members)
        return _Routes(layer, width if width > 1 else members)
    plain = _Routes(layer, members)
    width = layer.node // groups if layer.node and layer.node % groups == 0 else 1
    return _Routes(layer, width) if 1 < width <= plain.last_hop.max(initial=0) else plain


class _Routes:
    """The keys, cut into pieces that are needed as a whole, and how far each piece travels.

    last_hop: [laps, pieces], the last hop of each lap to need the piece, or -1.
    """

    def __init__(self, layer: Layer, width: int) -> None:
        self.layer, self.width = layer, width
        self._grid = layer.rings.reshape(len(layer.rings), -1, self.width)
        self._group, self._ring, self._seat = np.unravel_index(np.argsort(self._grid.ravel()), self._grid.shape)
        held, needs = layer.key_table, layer.needs
        points = distinct(np.concatenate([held.start, held.stop, needs.start, needs.stop]))
        which, index = expand(points.searchsorted(held.start), points.searchsorted(held.stop))
        self._owner, self._start, self._stop = held.row[which], points[index], points[index + 1]
        self._first = self._owner.searchsorted(np.arange(layer.ranks + 1))
        self.last_hop = np.stack([self._last_hops(lap) for lap in range(self._grid.shape[1])])

    @cached_property
    def last_lap(self) -> Ints:
        return ints(((self.last_hop >= 0) * np.arange(len(self.last_hop))[:, None]).max(axis=0))

    def ahead(self, ranks: Ints, laps: int, hops: int) -> Ints:
        rings = self._grid.shape[1]
        return self._grid[
            self._group[ranks], (self._ring[ranks] + laps) % rings, (self._seat[ranks] + hops) % self.width
        ]

    def links(self, laps: int, hops: int) -> Links:
        def links(rank: int | None) -> tuple[Ints, Ints]:
            if rank is None:
                senders = np.arange(self.layer.ranks)
            else:
                senders = np.append(rank, self.ahead(ints([rank]), -laps, -hops))
            return senders, self.ahead(senders, laps, hops)

        return links

    def shard_spec(self, lap: int, hop: int) -> ShardSpec:
        """What each rank has after some hops between inner rings and then some within one."""
        layer = self.layer

        def carried(ranks: Ints) -> RangeTable:
            owners = self.ahead(ranks, -lap, -hop)
            row, piece = expand(self._first[owners], self._first[owners + 1])
            moving = self.last_hop[lap, piece] >= hop if hop else self.last_lap[piece] >= lap
            return RangeTable.of(len(ranks), row[moving], self._start[piece[moving]], self._stop[piece[moving]])

        whole = cache(lambda: carried(np.arange(layer.ranks)))

        def tokens(ranks: Ints) -> RangeTable:
            return whole().take(ranks) if 2 * len(ranks) > layer.ranks else carried(ranks)

        remote = RemoteShard(layer.keys, self.links(lap, hop), lambda ranks: tokens(ranks) & layer.needs.take(ranks))
        return ShardSpec(f"keys from {lap * self.width + hop} back", tokens, layer.keys.heads, remote)

    def _last_hops(self, lap: int) -> Ints:
        last_hop = np.full(len(self._owner), -1)
        unsettled = np.arange(len(self._owner))
        for hop in range(self.width - 1, -1, -1):
            readers = self.ahead(self._owner[unsettled], lap, hop)
            needed = self.layer.needs.holds(readers, self._start[unsettled], self._stop[unsettled])
            last_hop[unsettled[needed]] = hop
            unsettled = unsettled[~needed]
        return last_hop
