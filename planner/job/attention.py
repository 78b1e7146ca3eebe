"""What one attention layer costs the fullest rank, from the attention cost model."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.auto.estimate import Estimate
from planner.binding.bound_plan import BoundPlan
from planner.binding.mixers import mixer_steps, pieces_of
from planner.cost.machine import Floats, machine_of, pair_flops
from planner.cost.mixers import price_mixer
from planner.cost.prediction import predict
from planner.cost.timeline import Timeline
from planner.ir.bands import ALL_ROWS
from planner.ir.steps import ShardSpec
from planner.schedule.strategies.ulysses import exchange
from planner.spec.resolve import Heads
from planner.spec.schema import ITEM_BYTES

MOST_WALKED_RANKS = 128
"""Simulating a ring takes time with the square of its ranks. Beyond this cp, `auto`'s quick estimate serves."""
# That estimate leaves out some buffers, which are up to 13% of a simulated peak.
_UNCOUNTED_BUFFERS = 1.15
# torch's CPU kernel keeps a block of 256 x 512 scores and their gradients, in float32.
_CPU_WORK_SPACE = 1 << 20


@dataclass(frozen=True)
class AttentionCost:
    """In seconds and bytes. replay: a recomputation under `keep_attention`. kept: what that keeps.

    saved: for backward. peak: with it. saves_output: the tensor that it returns is among the saved ones.
    flops: of the visible pairs in forward, on all ranks.
    """

    forward: float
    backward: float
    replay: float
    saved: float
    kept: float
    peak: float
    saves_output: bool
    flops: float


class _Bytes(NamedTuple):
    """On each rank. kv: k and v together."""

    q: Floats
    kv: Floats
    out: Floats
    lse: Floats


def attention_cost(bound: BoundPlan, name: str, rounds: int) -> AttentionCost:
    return bound.derived(_attention_cost, name, rounds)


def sparse_cost(bound: BoundPlan, name: str) -> AttentionCost:
    """Of a mixer of the kind `sparse_attention`. It saves the absorbed queries, its choice and the fetched latents."""
    mixer, price = bound.spec.mixers[name], price_mixer(bound, machine_of(bound), name)
    pieces, item = pieces_of(bound, str(mixer.sequence)), ITEM_BYTES[bound.spec.dtype]
    rows, width = bound.batch_rows() // pieces.rows, (mixer.latent_dim or 0) + (mixer.rope_dim or 0)
    fetched = rows * float(mixer_steps(bound, name)[-1].transfer.target.table().sizes().max()) * width
    tokens = rows * float(pieces.tokens.sizes().max())
    absorbed = tokens * (mixer.heads or 0) * width * item
    saved = 2 * absorbed + 4 * tokens * (mixer.top_k or 0) + fetched * item
    peak = saved + 2 * absorbed + fetched * (4 + item)
    return AttentionCost(price.seconds / 3, price.seconds * 2 / 3, 0, saved, 0, peak, False, price.flops.sum() / 3)


def _attention_cost(bound: BoundPlan, name: str, rounds: int) -> AttentionCost:
    sizes, exchanged = bound.heads(name), bound.degree(name) > 1
    groups = Counter(sizes.in_rounds(rounds))
    seconds = sum(count * bound.derived(_one_round, name, group)[0] for group, count in groups.items())
    inner = {group: _bytes(bound, name, group, bound.degree(name)) for group in groups}
    kept = sum(count * (inner[group].out + inner[group].lse) for group, count in groups.items())
    saved = kept + sum(count * (inner[group].q + inner[group].kv) for group, count in groups.items())
    largest = next(iter(groups))
    peak = bound.derived(_one_round, name, largest)[1]
    if groups.total() > 1:
        q, kv, out, _ = _bytes(bound, name, sizes, 1)
        # Without an exchange the rounds save views of the caller's tensors.
        saved = saved if exchanged else q + kv + kept
        # Forward joins the outputs while the caller holds its operands. Backward collects the rounds' gradients.
        joining = saved + (q + kv + out) * exchanged + out
        collected = (q + kv) * (1 - 1 / groups.total()) * (not exchanged)
        peak = np.maximum(joining, saved + out + collected + peak - sum(inner[largest]))
    peak = peak + _CPU_WORK_SPACE * (not machine_of(bound).host_runs_ahead)
    mask = bound.mask_bands(name)
    pairs = float((mask.pairs() * np.where(mask.row == ALL_ROWS, float(bound.batch_rows(name)), 1.0)).sum())
    flops = pairs * sizes.heads * bound.spec.topology.tp * pair_flops(sizes, backward=False)
    forward, backward, replay = np.asarray(seconds).tolist()
    saved_bytes, kept_bytes, peak_bytes = (float(np.max(each)) for each in (saved, kept, peak))
    saves_output = not exchanged and groups.total() == 1
    return AttentionCost(forward, backward, replay, saved_bytes, kept_bytes, peak_bytes, saves_output, flops)


def _one_round(bound: BoundPlan, name: str, group: Heads) -> tuple[Floats, Floats]:
    """The seconds of forward, backward and a replay, and each rank's peak."""
    topology, layer = bound.spec.topology, bound.spec.attention[name]
    if group != bound.heads(name):
        heads = {"heads": group.heads * topology.tp, "kv_heads": group.kv_heads * topology.tp}
        spec = bound.spec.model_copy(update={"attention": {name: layer.model_copy(update=heads)}})
        bound = BoundPlan(spec, bound.origin, bound.shapes, {}, bound.layouts())
    if topology.cp <= MOST_WALKED_RANKS:
        found = predict(bound, name)
        replay = Timeline(bound.schedule(name).replay, found.costs)
        return np.array([found.forward.seconds, found.backward.seconds, replay.seconds]), found.memory
    price = Estimate(machine_of(bound), bound, name, bound.degree(name)).price(str(layer.strategy))
    flops = np.array([pair_flops(group, backward=False), pair_flops(group, backward=True), 0])
    return price.seconds * flops / flops.sum(), np.full(topology.cp, price.memory * _UNCOUNTED_BUFFERS)


def _bytes(bound: BoundPlan, name: str, sizes: Heads, degree: int) -> _Bytes:
    """Within an all-to-all of this degree."""
    layer, item = exchange(bound.layer(name, sizes), degree)[1], ITEM_BYTES[bound.spec.dtype]

    def cells(shards: ShardSpec) -> Floats:
        heads = shards.heads[:, 1] - shards.heads[:, 0]
        return shards.table().sizes().astype(np.float64) * heads * bound.batch_rows(name)

    queries, keys = cells(layer.queries), cells(layer.keys)
    kv = keys * (sizes.head_dim + sizes.value_dim) * item
    return _Bytes(queries * sizes.head_dim * item, kv, queries * sizes.value_dim * item, queries * max(item, 4))
