"""One line for a step, over all ranks."""

from typing import NamedTuple

import numpy as np

from planner.cost.counts import Figures
from planner.explain.formatting import counted, in_bytes, in_short
from planner.ir.ranges import total_by
from planner.ir.steps import Attend, Holding, Step, Transfer


class StepLine(NamedTuple):
    """shape: the largest that a rank holds of the step's result. cost: the most that a rank sends or computes."""

    name: str
    what: str
    shape: str
    cost: str


def step_line(figures: Figures, step: Step) -> StepLine:
    if isinstance(step, Transfer):
        what = f"{', '.join(step.tensors)} {_peers(step, figures.ranks)}"
        cost = in_bytes(figures.step_bytes(step).max())
        return StepLine(step.name, what, _shape(figures, step.target, step.tensors[0]), cost)
    if isinstance(step, Attend):
        ranks = figures.tiles(step).rank
        tiles = int(total_by(ranks, np.ones_like(ranks), figures.ranks).max())
        borrowed = [holding.name for holding in (step.queries, step.keys) if holding.loan]
        what = f"{counted(tiles, 'tile')} on {' and '.join(borrowed) or 'own keys'}"
        cost = f"{in_short(max(figures.step_pairs(step)))} pairs"
        return StepLine(step.name, what, _shape(figures, step.queries, "q"), cost)
    return StepLine(step.name, "partial results, by log-sum-exp", _shape(figures, step.queries, "out"), "")


def _peers(step: Transfer, ranks: int) -> str:
    sends = step.messages()[0]
    away = sends.sender != sends.receiver
    senders, hops = sends.sender[away], (sends.receiver - sends.sender)[away] % ranks
    if not len(hops):
        return "stay in place"
    if hops.min() == hops.max():
        return f"to rank + {hops[0]}"
    return f"to {counted(int(np.bincount(senders).max()), 'rank')}"


def _shape(figures: Figures, holding: Holding, tensor: str) -> str:
    tokens, heads = holding.table().sizes().max(), np.diff(holding.heads).max()
    return f"[{figures.rows}, {heads}, {tokens}, {figures.sizes.width(tensor)}]"
