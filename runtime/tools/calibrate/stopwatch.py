"""Time something on all ranks at once, as in a training step. Every rank gets the same reading."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch

from runtime.comm.transport import Group


@dataclass(frozen=True)
class Stopwatch:
    group: Group
    device: torch.device
    repeats: int

    def __call__(self, actions: Sequence[Callable[[], object]], repeats: int | None = None) -> list[float]:
        """The median seconds of each action on the slowest rank, after one run to warm up.

        The actions take turns, so that a machine whose speed drifts treats them alike.
        """
        readings = [[self._once(action) for action in actions] for _ in range(1 + (repeats or self.repeats))]
        return [median(own) for own in zip(*readings[1:], strict=True)]

    def _once(self, action: Callable[[], object]) -> float:
        self._drain()
        self.group.all_gather([0])
        start = time.perf_counter_ns()
        action()
        self._drain()
        return max(row[0] for row in self.group.all_gather([time.perf_counter_ns() - start])) / 1e9

    def _drain(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
