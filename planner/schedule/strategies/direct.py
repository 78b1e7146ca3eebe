"""Each rank fetches exactly what its tiles need, once, in rounds of bounded size, from the owners or from relays."""

from collections.abc import Iterator
from typing import NamedTuple

from planner.errors import Problem, ProblemsError
from planner.ir.bands import Bands
from planner.ir.steps import KEYS, QUERIES, Attend, Links, RemoteShard, ShardSpec, Step, Tiles, Transfer
from planner.schedule.strategies.direct_rounds import MOST_ROUNDS, in_rounds
from planner.schedule.strategies.local_overlap import split_for_overlap
from planner.schedule.strategies.pass_q import split_pass_q
from planner.schedule.strategies.placed_layer import Layer
from planner.schedule.strategies.relays import relayed_fetches

# Relays wait for each other, and some have few tiles of their own. So all keep the stages without a round short.
_STAGES_WITH_RELAYS = 24


class _Round(NamedTuple):
    hops: tuple[Transfer, ...]
    attend: Attend


def direct(layer: Layer) -> list[Step]:
    by_queries, by_keys = split_pass_q(layer)
    rounds: list[_Round] = []
    own, work = by_queries.own_tiles, by_queries.work
    share = int(layer.key_table.sizes().max())
    # Queries go first, so that their results travel home behind the other rounds.
    if by_keys is not None:
        own, work = own.joined(by_keys.own_tiles.flipped()), work.joined(by_keys.work)
        group = int(layer.queries.heads.max()) // int(layer.keys.heads.max())
        limit = layer.buffer_tokens or max(int(layer.query_table.sizes().max()), share // group)
        for number, (held, links) in enumerate(_fetches(by_keys, limit, "queries"), 1):
            fetch = Transfer(f"fetch queries {number}", "fetch", QUERIES, layer.queries, held, links)
            attend = Attend(f"attend queries {number}", held, layer.keys, _flipped(by_keys.tiles(held)))
            rounds.append(_Round((fetch,), attend))
    fetches = relayed_fetches(by_queries) or [
        (Transfer(f"fetch {number}", "fetch", KEYS, layer.keys, held, links),)
        for number, (held, links) in enumerate(_fetches(by_queries, layer.buffer_tokens or share, "keys"), 1)
    ]
    for number, hops in enumerate(fetches, 1):
        rounds.append(_Round(hops, by_queries.attend(f"attend {number}", hops[-1].target)))
    return _overlapped(layer, rounds, own, work)


def _overlapped(layer: Layer, rounds: list[_Round], own: Bands, work: Bands) -> list[Step]:
    """Each stage starts some hops, and then attends to an earlier round and to some of the rank's own keys."""
    lead = max((len(each.hops) for each in rounds), default=1)
    stages: list[list[Step]] = [[] for _ in range(len(rounds) + lead + 1)]
    for index, each in enumerate(rounds):
        for stage, hop in enumerate(each.hops, index):
            stages[stage].append(hop)
    for stage, each in enumerate(rounds, lead):
        stages[stage].append(each.attend)
    count = len(stages) if lead == 1 else max(len(stages), _STAGES_WITH_RELAYS)
    first, *later = split_for_overlap(own, work, layer.ranks, len(rounds), count)
    if first is not None:
        stages[0].append(Attend("attend 0", layer.queries, layer.keys, first))
    for number, tiles in enumerate(later, 1):
        if tiles is not None:
            stages[number + lead - 1].append(Attend(f"attend own {number}", layer.queries, layer.keys, tiles))
    return [step for stage in stages for step in stage]


def _flipped(tiles: Tiles) -> Tiles:
    return lambda rank: tiles(rank).flipped()


def _fetches(layer: Layer, limit: int, noun: str) -> Iterator[tuple[ShardSpec, Links]]:
    """What the ranks fetch of `layer.keys` in each round, and from whom."""
    missing, ranks = layer.missing, layer.ranks
    sizes = missing.sizes()
    count = -(-int(sizes.max()) // limit)
    if count > MOST_ROUNDS:
        text = f"is {limit}, so a rank would fetch its {noun} in {count:,} rounds."
        mend = f"Use at least {-(-int(sizes.max()) // MOST_ROUNDS):,}."
        raise ProblemsError(Problem(("topology", "buffer_tokens"), f"{text} {mend}"))
    wanted = missing
    if count > 1:
        wanted = in_rounds(layer.work.restrict_to_keys(missing), layer.member_of, count, limit)
    for index in range(count):
        table = wanted.part(index * ranks, (index + 1) * ranks)
        links = layer.links_from_owners(table)
        yield (
            ShardSpec(f"{noun} of round {index + 1}", table.take, layer.keys.heads, RemoteShard(layer.keys, links)),
            links,
        )
