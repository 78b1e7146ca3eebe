"""One line for a step, over all ranks."""

from typing import NamedTuple

import numpy as np

from planner.cost.counts import LayerStats
from planner.explain.formatting import counted, format_bytes, format_number
from planner.ir.ranges import total_by
from planner.ir.steps import Attend, Expand, ShardSpec, Step, Transfer


class StepLine(NamedTuple):
    """shape: the largest that a rank holds of the step's result. cost: the most that a rank sends or computes."""

    name: str
    what: str
    shape: str
    cost: str


def step_line(stats: LayerStats, step: Step) -> StepLine:
    if isinstance(step, Transfer):
        what = f"{', '.join(step.tensors)} {_peers(step, stats.ranks)}"
        cost = format_bytes(stats.step_bytes(step).max())
        return StepLine(step.name, what, _shape(stats, step.target, step.tensors[0]), cost)
    if isinstance(step, Attend):
        ranks = stats.tiles(step).rank
        tiles = int(total_by(ranks, np.ones_like(ranks), stats.ranks).max())
        remote = [shard_spec.name for shard_spec in (step.queries, step.keys) if shard_spec.remote]
        what = f"{counted(tiles, 'tile')} on {' and '.join(remote) or 'own keys'}"
        cost = f"{format_number(max(stats.step_pairs(step)))} pairs"
        return StepLine(step.name, what, _shape(stats, step.queries, "q"), cost)
    if isinstance(step, Expand):
        return StepLine(step.name, "keys and values, from the latents", _shape(stats, step.keys, "k"), "")
    return StepLine(step.name, "partial results, by log-sum-exp", _shape(stats, step.queries, "out"), "")


def _peers(step: Transfer, ranks: int) -> str:
    sends = step.messages()[0]
    away = sends.sender != sends.receiver
    senders, hops = sends.sender[away], (sends.receiver - sends.sender)[away] % ranks
    if not len(hops):
        return "stay in place"
    if hops.min() == hops.max():
        return f"to rank + {hops[0]}"
    return f"to {counted(int(np.bincount(senders).max()), 'rank')}"


def _shape(stats: LayerStats, shard_spec: ShardSpec, tensor: str) -> str:
    tokens, heads = shard_spec.table().sizes().max(), np.diff(shard_spec.heads).max()
    return f"[{stats.rows}, {heads}, {tokens}, {stats.sizes.width(tensor)}]"
