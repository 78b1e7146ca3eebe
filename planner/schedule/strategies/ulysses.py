"""The exchange of token shards for head shards, which any other strategy can run inside."""

from dataclasses import replace

import numpy as np

from planner.ir.ranges import Ints, split_points
from planner.ir.steps import KEYS, QUERIES, ShardSpec, Transfer, everyone
from planner.schedule.strategies.placed_layer import Layer


def exchange(layer: Layer, degree: int) -> tuple[list[Transfer], Layer, list[Transfer]]:
    """The steps into an exchange among `degree` consecutive ranks, the layer within it, and the steps out."""
    if degree == 1:
        return [], layer, []
    groups = np.arange(layer.ranks).reshape(-1, degree)
    heads, kv_heads = int(layer.queries.heads[0, 1]), int(layer.keys.heads[0, 1])
    query_heads, key_heads = head_shards(heads, kv_heads, degree)
    queries = by_heads(layer.queries, query_heads)
    keys = by_heads(layer.keys, key_heads)
    links = everyone(groups)
    enter = [
        Transfer("all-to-all q", "all-to-all", QUERIES, layer.queries, queries, links),
        Transfer("all-to-all kv", "all-to-all", KEYS, layer.keys, keys, links),
    ]
    leave = Transfer("all-to-all out", "all-to-all", ("out",), queries, layer.queries, links)
    rings = layer.rings.reshape(len(layer.rings), -1, degree).swapaxes(1, 2).reshape(len(layer.rings) * degree, -1)
    return enter, replace(layer, queries=queries, keys=keys, rings=rings), [leave]


def head_shards(heads: int, kv_heads: int, degree: int) -> tuple[Ints, Ints]:
    """The query heads of each member, and the KV heads that those read: both [degree, 2]."""
    points = split_points(heads, degree)
    first, last = points[:-1], points[1:]
    group = heads // kv_heads
    kv_last = np.where(first < last, -(-last // group), first // group)
    return np.stack([first, last], axis=1), np.stack([first // group, kv_last], axis=1)


def by_heads(shards: ShardSpec, heads: Ints) -> ShardSpec:
    """Each member of a group of `len(heads)` consecutive ranks holds the group's tokens, for its own heads."""
    ranks, degree = len(shards.heads), len(heads)
    joined = shards.table().joined(np.arange(ranks) // degree, ranks // degree)
    return ShardSpec(
        f"{shards.name} by head", lambda ranks: joined.take(ranks // degree), np.tile(heads, (ranks // degree, 1))
    )
