"""Send a key to each node once, and pass it on there to the other ranks that read it.

The ranks of a node that read the same keys each relay an equal part of them. So no more keys are sent than without
relays, and the owner of a document's first tokens does not have to serve all of that document's ranks. Gradients go
back the same way, and are summed at the relay.

    owner ---- between nodes ----> relay ---- inside the node ----> the other readers
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from planner.ir.ranges import Ints, RangeTable, distinct, expand
from planner.ir.steps import KEYS, RemoteShard, ShardSpec, Transfer, links_among
from planner.schedule.strategies.direct_rounds import MOST_ROUNDS
from planner.schedule.strategies.placed_layer import Layer

_NODE = 1 << 32
# Relays add a hop, so they must spare this share of the keys that cross between nodes.
_LEAST_SAVING = 1 / 3
# A round costs the host twice the messages, so by default it has this many times a rank's own keys.
_SHARES_IN_A_ROUND = 3
# Each part of a stretch becomes a tile, which should fill a device.
_FEWEST_KEYS = 1024


class _Stretches(NamedTuple):
    """Runs of keys that the same ranks of one node lack. Those are `readers[first : first + seats]`."""

    start: Ints
    size: Ints
    first: Ints
    seats: Ints
    readers: Ints


def relayed_fetches(layer: Layer) -> list[tuple[Transfer, ...]]:
    """The two hops of each round. There are none where relays do not pay, or where the buffer is too small for them."""
    nodes, ranks, heads = layer.relay_nodes, layer.ranks, layer.keys.heads
    if nodes is None or not _relays_pay(layer, nodes):
        return []
    limit = layer.buffer_tokens or _SHARES_IN_A_ROUND * int(layer.key_table.sizes().max())
    stretches, fewest = _stretches(layer.missing, nodes), -(-int(layer.missing.sizes().max()) // limit)
    # The rounds are only about equal.
    for rounds in (fewest, fewest + 1, 2 * fewest + 1):
        if rounds <= MOST_ROUNDS:
            relayed, wanted = _in_rounds(stretches, ranks, rounds, min(_FEWEST_KEYS, -(-limit // 8)))
            if wanted.sizes().max() <= limit:
                break
    else:
        return []
    in_node = partial(links_among, *expand(nodes.searchsorted(nodes), nodes.searchsorted(nodes, "right")))
    hops: list[tuple[Transfer, ...]] = []
    for number in range(1, rounds + 1):
        at_relays, at_readers = (table.part((number - 1) * ranks, number * ranks) for table in (relayed, wanted))
        to_relays = layer.links_from_owners(at_relays)
        relays = ShardSpec(f"relayed keys of round {number}", at_relays.take, heads, RemoteShard(layer.keys, to_relays))
        held = ShardSpec(f"keys of round {number}", at_readers.take, heads, RemoteShard(relays, in_node))
        first = Transfer(f"relay {number}", "fetch", KEYS, layer.keys, relays, to_relays)
        hops.append((first, Transfer(f"fetch {number}", "fetch", KEYS, relays, held, in_node)))
    return hops


def _relays_pay(layer: Layer, nodes: Ints) -> bool:
    if not nodes.any():
        return False
    in_node = layer.key_table.joined(nodes, layer.ranks)
    to_ranks = layer.missing - in_node.take(nodes)
    to_nodes = to_ranks.joined(nodes, layer.ranks)
    return bool(to_nodes.sizes().sum() < (1 - _LEAST_SAVING) * to_ranks.sizes().sum())


def _stretches(missing: RangeTable, nodes: Ints) -> _Stretches:
    base = nodes[missing.row] * _NODE
    points = distinct(np.concatenate([base + missing.start, base + missing.stop]))
    which, stretch = expand(points.searchsorted(base + missing.start), points.searchsorted(base + missing.stop))
    readers, count = missing.row[which[np.argsort(stretch, kind="stable")]], np.bincount(stretch)
    read = count.nonzero()[0]
    first = count.cumsum() - count
    return _Stretches(points[read] % _NODE, points[read + 1] - points[read], first[read], count[read], readers)


def _in_rounds(stretches: _Stretches, ranks: int, rounds: int, fewest_keys: int) -> tuple[RangeTable, RangeTable]:
    """The keys that each rank relays, and all that it gets. Row `round * ranks + rank` has those of a round.

    A stretch is spread over the rounds, so that each rank has about as much work in each.
    """
    start, size, first, seats, readers = stretches
    parts = np.clip(size // fewest_keys, 1, rounds)
    stretch, index = expand(np.zeros_like(parts), parts)
    low, high = _part(start[stretch], size[stretch], index, parts[stretch])
    part, seat = expand(np.zeros_like(stretch), seats[stretch])
    stretch, low, high = stretch[part], low[part], high[part]
    row = part % rounds * ranks + readers[first[stretch] + seat]
    relayed = RangeTable.of(rounds * ranks, row, *_part(low, high - low, seat, seats[stretch]))
    return relayed, RangeTable.of(rounds * ranks, row, low, high)


def _part(start: Ints, size: Ints, index: Ints, parts: Ints) -> tuple[Ints, Ints]:
    """Where one of the equal parts of a range starts and stops."""
    return start + size * index // parts, start + size * (index + 1) // parts
