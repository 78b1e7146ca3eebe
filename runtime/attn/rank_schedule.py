"""One rank's rows of a schedule, in the indices of its own tensors."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise

import numpy as np

from planner.backend import Attend, Compiled, Heads, Ints, ShardSpec, Transfer, ints
from runtime.comm.collectives import Route
from runtime.comm.wire import RankTransfer, local_size
from runtime.kernels.base import Tile


class RankSchedule:
    """size: the (tokens, heads) that the rank holds under a shard spec."""

    def __init__(self, compiled: Compiled, name: str, sizes: Heads, rank: int) -> None:
        self.compiled, self.name, self.sizes, self.rank = compiled, name, sizes, rank
        self.schedule = compiled.schedule(name, sizes)
        self.transfer: Callable[[Transfer], RankTransfer] = cache(lambda step: RankTransfer.of(step, rank))
        self.size: Callable[[ShardSpec], tuple[int, int]] = cache(lambda shard_spec: local_size(shard_spec, rank))

    @cached_property
    def heads(self) -> slice:
        """The query heads that the rank attends with."""
        return slice(*self.schedule.inner.queries.heads[self.rank].tolist())

    @cached_property
    def routes_out(self) -> list[Route]:
        """From where attention runs back to the caller's layout."""
        return [Route(step, self.rank) for step in self.schedule.leave]

    def positions(self, shard_spec: ShardSpec) -> Ints:
        """The global position of each local token."""
        return shard_spec.tokens(ints([self.rank])).positions(0)

    def tiles(self, step: Attend) -> list[Tile]:
        bands, rank = step.tiles(self.rank), ints([self.rank])
        row = np.zeros_like(bands.rank)
        q_shift = bands.q0 - step.queries.tokens(rank).local(row, bands.q0)
        k_shift = bands.k0 - step.keys.tokens(rank).local(row, bands.k0)
        skew = q_shift - k_shift
        columns = (
            *(bands.q0 - q_shift, bands.q1 - q_shift, bands.k0 - k_shift, bands.k1 - k_shift),
            *(bands.min_offset - skew, bands.max_offset - skew, bands.row, bands.partial, q_shift, k_shift),
        )
        return [Tile(*tile) for tile in sorted(np.stack(columns, axis=1).tolist())]

    def head_runs(self) -> list[tuple[slice, slice, slice]]:
        """Runs of query heads that share their KV heads evenly: global heads, local heads, local KV heads.

        A rank's first and last KV heads may serve fewer of its query heads than those between do.
        """
        first, last, group = self.heads.start, self.heads.stop, self.sizes.heads // self.sizes.kv_heads
        kv_first = int(self.schedule.inner.keys.heads[self.rank, 0])
        cuts = {first, last, min(-(-first // group) * group, last), max(last // group * group, first)}
        return [
            (slice(a, b), slice(a - first, b - first), slice(a // group - kv_first, -(-b // group) - kv_first))
            for a, b in pairwise(sorted(cuts))
        ]
