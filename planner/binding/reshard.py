"""Transfers of whole tensors that the runtime offers outside an attention layer."""

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.ir.ranges import Ints, RangeTable, distinct, overlapping
from planner.ir.steps import Links, ShardSpec, Transfer, everyone
from planner.schedule.strategies.ulysses import by_heads, head_shards


def gather_step(bound: BoundPlan, sequence: str) -> Transfer:
    """From the layout of a sequence to all its tokens on every rank."""
    shards, length = bound.shards("shards", sequence, 1), bound.shape(sequence).length
    whole = ShardSpec("whole", lambda ranks: RangeTable.whole(len(ranks), length), shards.heads)
    return Transfer(f"gather {sequence}", "gather", ("x",), shards, whole, everyone(_all_ranks(bound)))


def all_to_all_step(bound: BoundPlan, sequence: str, *, heads: int, query_heads: int) -> Transfer:
    """From the layout of a sequence to all its tokens, for the heads that a rank's query heads read."""
    shards = bound.shards("shards", sequence, heads)
    target = by_heads(shards, head_shards(query_heads, heads, bound.spec.topology.cp)[1])
    return Transfer(f"all-to-all {sequence}", "all-to-all", ("x",), shards, target, everyone(_all_ranks(bound)))


def _all_ranks(bound: BoundPlan) -> np.ndarray:
    return np.arange(bound.spec.topology.cp)[None]


def token_transfer(name: str, kind: str, source: RangeTable, target: RangeTable) -> Transfer:
    """From one layout of some tokens to another."""
    heads = np.tile([0, 1], (source.rows, 1))
    ends = ShardSpec(f"before {name}", source.take, heads), ShardSpec(f"after {name}", target.take, heads)
    return Transfer(name, kind, ("x",), *ends, _where_they_meet(source, target))


def _where_they_meet(source: RangeTable, target: RangeTable) -> Links:
    ours, theirs = overlapping(source.start, source.stop, target.start, target.stop)
    sender, receiver = np.divmod(distinct(source.row[ours] * source.rows + target.row[theirs]), source.rows)

    def links(rank: int | None) -> tuple[Ints, Ints]:
        own = slice(None) if rank is None else (sender == rank) | (receiver == rank)
        return sender[own], receiver[own]

    return links
