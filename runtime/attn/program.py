"""One rank's rows of a schedule, in the indices of its own tensors. Each is worked out once for a binding."""

from collections.abc import Callable, Hashable
from functools import cache
from itertools import pairwise

import numpy as np

from planner.backend import Action, Attend, Compiled, Heads, Pass, ShardSpec, Transfer, actions, ints
from runtime.comm.exchange import Exchange, local_size
from runtime.kernels import assign
from runtime.kernels.base import Kernel, Tile, Tiles, Traits


class Program:
    def __init__(self, compiled: Compiled, name: str, sizes: Heads, rank: int) -> None:
        self.compiled, self.name, self.sizes, self.rank = compiled, name, sizes, rank
        self.schedule = compiled.schedule(name, sizes)
        self.actions: Callable[[Pass], list[Action]] = cache(actions)
        self.exchange: Callable[[Transfer], Exchange] = cache(lambda step: Exchange(step, rank))
        self.size: Callable[[ShardSpec], tuple[int, int]] = cache(lambda shard_spec: local_size(shard_spec, rank))
        self._assigned: dict[Hashable, list[tuple[Kernel, Tiles]]] = {}

    def kernels(self, step: Attend, traits: Traits) -> list[tuple[Kernel, Tiles]]:
        """A step and its backward twin share their tiles, and so their kernels."""
        key = (step.tiles, traits)
        if key not in self._assigned:
            self._assigned[key] = assign(self.compiled, self.name, traits, self.tiles(step))
        return self._assigned[key]

    def tiles(self, step: Attend) -> list[Tile]:
        bands, own = step.tiles(self.rank), ints([self.rank])
        row = np.zeros_like(bands.rank)
        q_shift = bands.q0 - step.queries.tokens(own).local(row, bands.q0)
        k_shift = bands.k0 - step.keys.tokens(own).local(row, bands.k0)
        skew = q_shift - k_shift
        columns = (
            *(bands.q0 - q_shift, bands.q1 - q_shift, bands.k0 - k_shift, bands.k1 - k_shift),
            *(bands.min_offset - skew, bands.max_offset - skew, bands.row, bands.partial, q_shift, k_shift),
        )
        return [Tile(*tile) for tile in sorted(np.stack(columns, axis=1).tolist())]

    def head_runs(self, step: Attend) -> list[tuple[slice, slice, slice]]:
        """Runs of query heads that share their KV heads evenly: global heads, local heads, local KV heads.

        A rank's first and last KV heads may serve fewer of its query heads than those between do.
        """
        first, last = step.queries.heads[self.rank].tolist()
        kv_first, group = int(step.keys.heads[self.rank, 0]), self.sizes.heads // self.sizes.kv_heads
        cuts = {first, last, min(-(-first // group) * group, last), max(last // group * group, first)}
        return [
            (slice(a, b), slice(a - first, b - first), slice(a // group - kv_first, -(-b // group) - kv_first))
            for a, b in pairwise(sorted(cuts))
        ]
