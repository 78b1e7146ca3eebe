"""The predicted time, traffic and memory of one layer type."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.cost.counts import LayerStats
from planner.cost.machine import Floats, machine_of
from planner.cost.memory import peak_bytes
from planner.cost.step_costs import StepCosts
from planner.cost.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Prediction:
    """One layer of a layer type, forward and backward. memory: each rank's peak, in bytes."""

    costs: StepCosts
    forward: Timeline
    backward: Timeline
    memory: Floats

    @property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds

    @property
    def exposed(self) -> float:
        return self.forward.exposed + self.backward.exposed

    @property
    def host(self) -> float:
        """The seconds that the busiest host spends on the layer. They are part of `seconds`."""
        return float((self.forward.host + self.backward.host).max())

    @cached_property
    def sent(self) -> Floats:
        """The bytes that each rank sends."""
        flights = (*self.forward.flights, *self.backward.flights)
        return sum((self.costs.traffic(step).sent for step in flights), np.zeros_like(self.memory))


def predict(bound: BoundPlan, name: str) -> Prediction:
    return bound.derived(_predict, name)


def _predict(bound: BoundPlan, name: str) -> Prediction:
    costs = StepCosts(LayerStats.of(bound, name), machine_of(bound))
    passes = (bound.schedule(name).forward, bound.schedule(name).backward)
    memory = np.maximum(*(peak_bytes(each, costs) for each in passes))
    return Prediction(costs, Timeline(passes[0], costs), Timeline(passes[1], costs), memory)
