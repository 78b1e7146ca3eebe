"""The predicted time, traffic and memory of one kind of attention."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner.binding.bound_plan import Compiled
from planner.cost.counts import Figures
from planner.cost.machine import Floats
from planner.cost.memory import peak_bytes
from planner.cost.step_costs import Loads
from planner.cost.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Prediction:
    """One layer of a kind of attention, forward and backward. memory: each rank's peak, in bytes."""

    loads: Loads
    forward: Timeline
    backward: Timeline
    memory: Floats

    @property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds

    @property
    def exposed(self) -> float:
        return self.forward.exposed + self.backward.exposed

    @cached_property
    def sent(self) -> Floats:
        """The bytes that each rank sends."""
        flights = (*self.forward.flights, *self.backward.flights)
        return sum((self.loads.traffic(step).sent for step in flights), np.zeros_like(self.memory))


def predict(compiled: Compiled, name: str) -> Prediction:
    def make() -> Prediction:
        loads = Loads(Figures.of(compiled, name), compiled.root.machine)
        passes = (compiled.schedule(name).forward, compiled.schedule(name).backward)
        memory = np.maximum(*(peak_bytes(plan, loads) for plan in passes))
        return Prediction(loads, Timeline(passes[0], loads), Timeline(passes[1], loads), memory)

    return compiled.memo(("prediction", name), make)
