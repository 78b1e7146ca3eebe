"""Each rank gathers all the remote keys that it sees in one step, hidden behind its own tiles."""

from planner.ir.steps import KEYS, RemoteShard, ShardSpec, Step, Transfer, shifted
from planner.schedule.strategies.placed_layer import Layer


def allgather(layer: Layer) -> list[Step]:
    missing = layer.needs - layer.key_table
    if not missing.sizes().any():
        return [layer.attend("attend 0", layer.keys)]
    others = shifted(layer.rings, range(1, layer.rings.shape[1]))
    remote = ShardSpec("remote keys", missing.take, layer.keys.heads, RemoteShard(layer.keys, others))
    gather = Transfer("all-gather", "all-gather", KEYS, layer.keys, remote, others)
    return [gather, *layer.attend_own(), layer.attend("attend 1", remote)]
