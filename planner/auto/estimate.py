"""An optimistic cost estimate of each strategy on one layout, from totals alone. It tells what is worth simulating."""

from typing import NamedTuple

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.cost.machine import Floats, Machine, Work
from planner.ir.ranges import Ints, RangeTable, ints
from planner.schedule.strategies.placed_layer import Layer
from planner.schedule.strategies.ulysses import exchange


class Price(NamedTuple):
    """One layer, forward and backward. sent, memory: the most bytes on a rank. work: the most pairs over the mean."""

    seconds: float
    sent: float
    memory: float
    work: float
    rounds: int


class Estimate:
    def __init__(self, machine: Machine, trial: BoundPlan, name: str, degree: int) -> None:
        self._machine = machine
        self._sizes = sizes = trial.heads(name)
        self._buffer, self._degree, rows = trial.spec.topology.buffer_tokens, degree, trial.batch_rows(name)
        self._layer = layer = exchange(trial.layer(name, sizes), degree)[1]
        heads, kv_heads = (held.heads[:, 1] - held.heads[:, 0] for held in (layer.queries, layer.keys))
        self._work = machine.work(layer.work, heads, kv_heads, rows=rows, packed=trial.is_packed(name))
        self._compute = self._kernel(self._work)
        self._own = layer.key_table
        self._remote = layer.needs - self._own
        # Elements of one key's k and v, and of all of a rank's q.
        self._key: Floats = kv_heads.astype(np.float64) * rows * (sizes.head_dim + sizes.value_dim)
        self._sent_key = self._key
        if sizes.latent_dim and degree == 1:
            self._sent_key = np.full(len(heads), float(rows * (sizes.latent_dim + sizes.rope_dim)))
        self._query_cells = layer.query_table.sizes() * heads * float(rows)
        in_node = self._own.joined(machine.node, int(machine.node[-1]) + 1).take(machine.node)
        self._far = (self._remote - in_node).sizes()

    def price(self, strategy: str) -> Price:
        machine, own, remote, far = self._machine, self._own.sizes(), self._remote.sizes(), self._far
        if not remote.any():
            rounds, carried, held = 0, remote, remote
        elif strategy == "allgather":
            rounds, carried, held = 1, remote, remote
        elif strategy == "direct":
            buffer = self._buffer or int(own.max())
            rounds, carried, held = -(-int(remote.max()) // buffer), remote, np.minimum(remote, buffer)
        else:
            hops = _hops(self._layer, self._remote)
            rounds, held = int(hops.max()), np.minimum(remote, own.max())
            passing = int(((self._remote.stop - self._remote.start) * hops).mean() * len(hops) / len(own))
            carried = np.maximum(remote, min(passing, rounds * int(own.max()) // 2))
            far = carried * bool(far.any())
        fetch = self._wire(self._sent_key * (carried - far), self._sent_key * far)
        back = self._wire(self._sent_key * (remote - self._far), self._sent_key * self._far)
        # Each round adds its results to the sums of about half of the queries, in a call of its own.
        none = np.zeros(len(own))
        each_round = self._kernel(Work(none + 1, none, none, none, self._query_cells / 2, *[none] * 5))
        wire, host = 2 * fetch + back, (3 + 5 * rounds) * machine.host_seconds(launches=1)
        busy = self._compute + rounds * each_round + wire * (1 - machine.links[0].overlap)
        busy = np.maximum(busy, host) if machine.host_runs_ahead else busy + host
        # Only the rank's own keys can hide the first fetch, and nothing hides the last gradients on their way back.
        hidden = self._compute * own / np.maximum(own + remote, 1)
        bare = np.maximum(2 * fetch / max(rounds, 1) - hidden, 0) + back / max(rounds, 1)
        exchanged, exchange_seconds = self._exchange()
        pairs = self._work.pairs
        return Price(
            seconds=float(np.maximum(busy + bare, wire).max()) + exchange_seconds,
            sent=float(((2 * carried + remote) * self._sent_key + exchanged).max()) * machine.item,
            memory=self._memory(self._key * own, self._key * held, rounds),
            work=float(pairs.max() * len(pairs) / max(sum(pairs.tolist()), 1)),
            rounds=rounds,
        )

    def _kernel(self, work: Work) -> Floats:
        forward, backward = (self._machine.kernel_seconds(work, self._sizes, backward=b) for b in (False, True))
        return forward + backward

    def _wire(self, inside: Floats, between: Floats, *, batched: bool = True) -> Floats:
        """The seconds to carry these elements."""
        near, far = self._machine.links
        slower: Floats = np.maximum(inside / near.rate(batched), between / far.rate(batched))
        return slower * (self._machine.item / 1e9)

    def _exchange(self) -> tuple[Floats, float]:
        """The elements that a rank sends in the six all-to-alls, and their seconds."""
        machine, degree, sizes = self._machine, self._degree, self._sizes
        whole = 2 * (self._query_cells * (sizes.head_dim + sizes.value_dim) + self._own.sizes() * self._key)
        if degree == 1:
            return whole * 0, 0.0
        near = int((machine.node[:degree] == 0).sum())
        seconds = self._wire(whole * (near - 1) / degree, whole * (degree - near) / degree, batched=False)
        seconds = seconds + machine.copy_seconds(2 * whole * machine.item)
        host = machine.host_seconds(messages=1 if degree == len(machine.node) else 2 * (degree - 1))
        seconds = seconds + 6 * (machine.links[0].latency_us * 1e-6 + host * (not machine.host_runs_ahead))
        return whole * (degree - 1) / degree, float(seconds.max())

    def _memory(self, keys: Floats, fetched: Floats, rounds: int) -> float:
        """Backward holds more than forward."""
        item, accum_item, sizes = self._machine.item, self._machine.accum_item, self._sizes
        q, out = self._query_cells * sizes.head_dim, self._query_cells * sizes.value_dim
        own = (
            q * (2 * item + accum_item)
            + out * item * (2 + (self._degree > 1))
            + keys * (item + accum_item + item * (rounds == 0))
        )
        return float((own + fetched * (accum_item + item * (2 if rounds < 2 else 5))).max())


def _hops(layer: Layer, remote: RangeTable) -> Ints:
    """For each remote range, how far round the ring the farther of its two ends has to come."""
    members, (starts, holders) = layer.rings.shape[1], layer.owners
    place = np.argsort(layer.rings.ravel()) % members
    owners = holders[starts.searchsorted(np.stack([remote.start, remote.stop - 1]), "right") - 1]
    return ints(((place[remote.row] - owners) % members).max(axis=0))
