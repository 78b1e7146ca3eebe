"""The strategies. Each lists the fetches and attend steps of a layer, in the order in which they start.

Returning results, the merge and the whole backward pass are derived from that list.
"""

from collections.abc import Callable

from planner.ir.steps import Step
from planner.schedule.strategies.allgather import allgather
from planner.schedule.strategies.direct import direct
from planner.schedule.strategies.placed_layer import Layer
from planner.schedule.strategies.ring import ring

# Ulysses is the exchange over all ranks, which leaves a ring of one.
STRATEGIES: dict[str, Callable[[Layer], list[Step]]] = {
    "ulysses": ring,
    "ring": ring,
    "hybrid": ring,
    "allgather": allgather,
    "direct": direct,
}


def exchange_degree(strategy: str, *, cp: int, ulysses: int) -> int:
    """The number of consecutive ranks that trade tokens for heads before the strategy runs."""
    return {"ulysses": cp, "ring": 1}.get(strategy, ulysses)
