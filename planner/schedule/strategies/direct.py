"""Each rank fetches exactly what its tiles need, once, straight from the owners, in rounds of bounded size."""

from collections.abc import Iterator
from functools import cache

from planner.errors import Problem, ProblemsError
from planner.ir.ranges import Ints, RangeTable, distinct, expand
from planner.ir.steps import KEYS, QUERIES, Attend, Links, RemoteShard, ShardSpec, Step, Tiles, Transfer
from planner.schedule.strategies.direct_rounds import in_rounds
from planner.schedule.strategies.local_overlap import split_for_overlap
from planner.schedule.strategies.pass_q import split_pass_q
from planner.schedule.strategies.placed_layer import Layer

_MOST_ROUNDS = 8192


def direct(layer: Layer) -> list[Step]:
    by_queries, by_keys = split_pass_q(layer)
    rounds: list[tuple[Transfer, Attend]] = []
    own, work = by_queries.own_tiles, by_queries.work
    share = int(layer.key_table.sizes().max())
    # Queries go first, so that their results travel home behind the other rounds.
    if by_keys is not None:
        own, work = own.joined(by_keys.own_tiles.flipped()), work.joined(by_keys.work)
        group = int(layer.queries.heads.max()) // int(layer.keys.heads.max())
        limit = layer.buffer_tokens or max(int(layer.query_table.sizes().max()), share // group)
        for number, (held, links) in enumerate(_fetches(by_keys, limit, "queries"), 1):
            fetch = Transfer(f"fetch queries {number}", "fetch", QUERIES, layer.queries, held, links)
            rounds.append((fetch, Attend(f"attend queries {number}", held, layer.keys, _flipped(by_keys.tiles(held)))))
    for number, (held, links) in enumerate(_fetches(by_queries, layer.buffer_tokens or share, "keys"), 1):
        fetch = Transfer(f"fetch {number}", "fetch", KEYS, layer.keys, held, links)
        rounds.append((fetch, by_queries.attend(f"attend {number}", held)))

    steps: list[Step] = []
    for stage, tiles in enumerate(split_for_overlap(own, work, layer.ranks, len(rounds))):
        steps += [fetch for fetch, _ in rounds[stage : stage + 1]]
        steps += [attend for _, attend in rounds[max(stage - 1, 0) : stage]]
        if tiles is not None:
            steps.append(Attend(f"attend own {stage}" if stage else "attend 0", layer.queries, layer.keys, tiles))
    return steps


def _flipped(tiles: Tiles) -> Tiles:
    return lambda rank: tiles(rank).flipped()


def _fetches(layer: Layer, limit: int, noun: str) -> Iterator[tuple[ShardSpec, Links]]:
    """What the ranks fetch of `layer.keys` in each round, and from whom."""
    missing, ranks = layer.needs - layer.key_table, layer.ranks
    sizes = missing.sizes()
    count = -(-int(sizes.max()) // limit)
    if count > _MOST_ROUNDS:
        text = f"is {limit}, so a rank would fetch its {noun} in {count:,} rounds."
        mend = f"Use at least {-(-int(sizes.max()) // _MOST_ROUNDS):,}."
        raise ProblemsError(Problem(("topology", "buffer_tokens"), f"{text} {mend}"))
    wanted = missing
    if count > 1:
        wanted = in_rounds(layer.work.restrict_to_keys(missing), layer.member_of, count, limit)
    for index in range(count):
        table = wanted.part(index * ranks, (index + 1) * ranks)
        links = _from_owners(layer, table)
        yield (
            ShardSpec(f"{noun} of round {index + 1}", table.take, layer.keys.heads, RemoteShard(layer.keys, links)),
            links,
        )


def _from_owners(layer: Layer, wanted: RangeTable) -> Links:
    @cache
    def links(rank: int | None) -> tuple[Ints, Ints]:
        starts, members = layer.owners
        which, piece = expand(starts.searchsorted(wanted.start, "right") - 1, starts.searchsorted(wanted.stop))
        receiver = wanted.row[which]
        sender = layer.rings[layer.ring_of[receiver], members[piece]]
        pairs = sender * layer.ranks + receiver
        pairs = distinct(pairs if rank is None else pairs[(sender == rank) | (receiver == rank)])
        return pairs // layer.ranks, pairs % layer.ranks

    return links
