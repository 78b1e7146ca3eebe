"""When each rank runs each action of a pass, and the chain of actions that sets its time."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from planner.cost.machine import Floats, max_by
from planner.cost.step_costs import StepCosts, Traffic
from planner.ir.ranges import Ints
from planner.ir.steps import Step, Transfer
from planner.schedule.actions import actions
from planner.schedule.passes import Pass


class Flight(NamedTuple):
    """A transfer on each rank's links. index_posted: the action that posted it. cause: the rank that it waited for."""

    index_posted: int
    begin: Floats
    end: Floats
    cause: Ints


class Stretch(NamedTuple):
    """A part of the critical path."""

    step: Step
    rank: int
    begin: float
    end: float


class Timeline:
    """All ranks begin together. A rank does one action at a time, and its links carry one transfer at a time.

    clocks: entry i has the time at which each rank begins action i, and the last that at which it ends the pass.
    host: the host's seconds for the whole pass. On an accelerator an action begins once the host has queued it.
    """

    def __init__(self, plan: Pass, costs: StepCosts) -> None:
        self.actions = actions(plan)
        self.clocks = [np.zeros(costs.ranks)]
        self.flights: dict[Transfer, Flight] = {}
        links_free = self.host = self.clocks[0]
        for index, (verb, step, _) in enumerate(self.actions):
            clock = self.clocks[-1]
            if verb != "wait":
                spent = costs.traffic(step).host if isinstance(step, Transfer) else costs.host_seconds(step)
                self.host = self.host + spent
                clock = np.maximum(clock, self.host) if costs.machine.host_runs_ahead else clock + spent
            if not isinstance(step, Transfer):
                clock = clock + costs.seconds(step)
            elif verb == "start":
                traffic = costs.traffic(step)
                clock = clock + traffic.start
                self.flights[step] = _fly(index, traffic, clock, links_free)
                links_free = np.where(traffic.wire > 0, self.flights[step].end, links_free)
                clock = clock + traffic.lost
            else:
                clock = np.maximum(clock, self.flights[step].end) + costs.traffic(step).finish
            self.clocks.append(clock)

    @property
    def seconds(self) -> float:
        return float(self.clocks[-1].max())

    @property
    def exposed(self) -> float:
        """The seconds of the critical path that go to packing, carrying and unpacking messages."""
        return sum(part.end - part.begin for part in self.critical_path if isinstance(part.step, Transfer))

    @cached_property
    def critical_path(self) -> list[Stretch]:
        """Stretches that follow each other without a gap, from the start of the pass to its end."""
        path: list[Stretch] = []
        index, rank, now = len(self.actions) - 1, int(self.clocks[-1].argmax()), self.seconds
        while index >= 0:
            (verb, step, _), where = self.actions[index], rank
            if verb == "wait" and isinstance(step, Transfer):
                flight = self.flights[step]
                if flight.end[rank] > self.clocks[index][rank]:
                    index, rank = flight.index_posted, int(flight.cause[rank])
            begin = float(self.clocks[index][rank])
            if now > begin:
                path.append(Stretch(step, where, begin, now))
            index, now = index - 1, begin
        return path[::-1]


def _fly(index: int, traffic: Traffic, posted: Floats, links_free: Floats) -> Flight:
    """A rank's messages move once all their ends are ready, and arrive no sooner than their senders are done."""
    ready, cause = np.where(traffic.wire > 0, np.maximum(posted, links_free), posted), np.arange(len(posted))
    ends, peers = np.concatenate([traffic.sender, traffic.receiver]), np.concatenate([traffic.receiver, traffic.sender])
    begin, cause = _latest(ends, peers, ready, cause)
    end, cause = _latest(traffic.receiver, traffic.sender, begin + traffic.wire, cause)
    return Flight(index, begin, end, cause)


def _latest(ranks: Ints, peers: Ints, times: Floats, causes: Ints) -> tuple[Floats, Ints]:
    """For each rank, the latest time among its own and its peers', and the cause of that one."""
    theirs = times[peers]
    latest = max_by(ranks, theirs, times)
    later = (theirs == latest[ranks]) & (theirs > times[ranks])
    found = causes.copy()
    found[ranks[later]] = causes[peers[later]]
    return latest, found
