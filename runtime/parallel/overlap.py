"""Average gradients while backward still runs, in the order in which the last backward made them.

NCCL and HCCL hang unless all ranks launch on all communicators in one order. So each bucket has its turn among the
CP group's transfers, and leaves then on every rank: as soon as it is ready, and before the next transfer at the latest.

Order and turns are a prediction, which all ranks share. A backward that departs from it gets the same numbers later:

- A rank that lacks a gradient when its bucket must leave sends zeros, and that gradient is averaged again at the end.
- What is added to a gradient that has been sent gathers in a new tensor, and the sum is averaged again at the end.
- A parameter that was ever used by only some ranks, or written twice, is left to the end from then on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base.torch_internals import gradient_hooks, write_count
from runtime.comm.dtensor import is_dtensor, own_part
from runtime.comm.mesh import ParallelDims
from runtime.parallel import buckets
from runtime.parallel.buckets import BackgroundAverage, Zeros


@dataclass
class Bucket:
    """Parameters whose gradients are all-reduced together."""

    names: list[str] = field(default_factory=list)
    elements: int = 0
    turn: int = 0
    """How many turns the CP group has had in this backward when the bucket leaves."""


@dataclass
class BucketOrder:
    """What a backward has learned for the next one."""

    buckets: list[Bucket] = field(default_factory=list)
    """In the order of sending."""
    irregular: set[str] = field(default_factory=set)
    """The parameters that are in no bucket."""

    def learn(self, order: list[tuple[str, int, int]]) -> None:
        """order: each parameter's name, local size and turn, as their gradients came."""
        self.buckets = []
        for name, size, turn in order:
            if not self.buckets or self.buckets[-1].elements + size > buckets.BUCKET_ELEMENTS:
                self.buckets.append(Bucket())
            self.buckets[-1].names.append(name)
            self.buckets[-1].elements += size
            self.buckets[-1].turn = turn


class Reduction:
    """The averaging of one backward. parameters: by name, in one order on all ranks.

    schedule: None to send everything at the end, and to leave the gradients' own connections to another model.
    """

    def __init__(
        self, parallel_dims: ParallelDims, parameters: dict[str, Tensor], schedule: BucketOrder | None
    ) -> None:
        self.sends_early, schedule = schedule is not None, schedule or BucketOrder()
        self._parallel_dims, self._parameters, self._schedule = parallel_dims, parameters, schedule
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        known = all(name in parameters for bucket in schedule.buckets for name in bucket.names)
        self._buckets = schedule.buckets if known else []
        self._sent = 0
        self._background: BackgroundAverage | None = None
        # The gradients that backward has made, in their order, each with the version that it had then.
        self._made: dict[str, tuple[Tensor, int] | None] = {}
        self._unsettled: list[str] = []
        self._in_flight: dict[str, Tensor] = {}
        self._twice: set[str] = set()
        self._turn = 0
        self._turn_of: dict[str, int] = {}
        if self.sends_early:
            parallel_dims.movers.before_turn = self._end_turn

    def before_store(self, parameter_id: int) -> None:
        """A gradient is about to be added to a parameter's. All hooks of the earlier ones have run by now."""
        if (name := self._names.get(parameter_id)) is None:
            return
        self._settle()
        if name in self._made:
            self._twice.add(name)
            self._made[name] = None
            if name in self._in_flight and self._parameters[name].grad is self._in_flight[name]:
                self._parameters[name].grad = None
        while self._is_due() and all(map(self._is_ready, self._buckets[self._sent].names)):
            self._send_next()

    def after_store(self, parameter: Tensor) -> None:
        if (name := self._names.get(id(parameter))) is not None and name not in self._made:
            self._made[name] = None
            self._unsettled.append(name)
            self._turn_of[name] = self._turn

    def cancel(self) -> None:
        """The backward has failed."""
        self._stop_listening()
        if self._background is not None:
            self._background.cancel()
        self._parameters, self._made, self._in_flight = {}, {}, {}

    def join(self) -> None:
        """After `cancel`: wait for the collectives that had been started."""
        if self._background is not None:
            self._background.join()

    def finish(self) -> None:
        """Average all that is left. Collective over dp x cp."""
        try:
            self._finish()
        except BaseException:
            self.cancel()
            raise

    def _end_turn(self) -> None:
        self._settle()
        while self._is_due():
            self._send_next()
        self._turn += 1

    def _stop_listening(self) -> None:
        if self._parallel_dims.movers.before_turn == self._end_turn:
            self._parallel_dims.movers.before_turn = None

    def _is_due(self) -> bool:
        return self._sent < len(self._buckets) and self._buckets[self._sent].turn <= self._turn

    def _finish(self) -> None:
        self._stop_listening()
        self._settle()
        while self._sent < len(self._buckets):
            self._send_next()
        group, parameters = self._parallel_dims.dp_cp, self._parameters
        timing = {name: (place, self._turn_of[name]) for place, name in enumerate(self._made) if group.index == 0}
        rows = [(*self._marks(name), *timing.get(name, (0, 0))) for name in parameters]
        totals = group.all_reduce(torch.tensor(rows, dtype=torch.int64, device="cpu"), "average gradients")
        counts = dict(zip(parameters, map(_Counts._make, totals.tolist()), strict=True))
        for name, count in counts.items():
            if count.sparse:
                raise ValueError(f"{name} has a sparse gradient, which cannot be averaged. Use sparse=False.")
            if count.taken:
                raise RuntimeError(
                    f"The gradient of {name} was taken from .grad during backward, before it was averaged over the "
                    "ranks, so whatever took it has only one rank's part. Of such engines seqplan knows DeepSpeed's "
                    "ZeRO and fully_shard. Remove this one, and step the optimizer after backward."
                )
            if count.holders and name not in self._in_flight:
                _complete(parameters[name])
        if self._background is not None:
            self._background.wait()
        self._learn(counts)
        left = []
        for name, count in counts.items():
            if count.overwritten:
                raise RuntimeError(
                    f"The gradient of {name} was changed by a hook while it was being averaged over the ranks. "
                    "Change it after backward, or in a hook of that parameter itself."
                )
            is_final = count.senders == group.size and not count.twice
            if name in self._in_flight and not is_final:
                if count.senders < group.size:  # The other ranks have dropped the mean.
                    own_part(self._in_flight[name]).mul_(group.size / count.senders)
                _add_back(parameters[name], self._in_flight[name])
            if count.holders and not is_final:
                left.append(own_part(parameters[name].grad))  # type: ignore[arg-type]
        buckets.average(self._parallel_dims.gradients if self.sends_early else group, left)

    def _marks(self, name: str) -> tuple[bool, ...]:
        """This rank's part of the `_Counts`, without the place and the turn."""
        gradient, in_flight, ready = self._parameters[name].grad, name in self._in_flight, self._is_ready(name)
        sparse, twice = gradient is not None and gradient.is_sparse, name in self._twice
        overwritten = in_flight and not ready and not twice
        held, made = gradient is not None or in_flight, name in self._made
        taken = made and not held and not _is_averaged_by_a_hook(self._parameters[name])
        return held, in_flight, sparse, made, ready, twice, overwritten, taken

    def _learn(self, counts: dict[str, "_Counts"]) -> None:
        schedule, size = self._schedule, self._parallel_dims.dp_cp.size
        made = sorted((count.place, name) for name, count in counts.items() if count.made)
        schedule.irregular.update(name for _, name in made if counts[name].ready < size)
        if made:
            regular = (name for _, name in made if name not in schedule.irregular)
            schedule.learn([(name, own_part(self._parameters[name]).numel(), counts[name].turn) for name in regular])

    def _settle(self) -> None:
        for name in self._unsettled:
            gradient = (parameter := self._parameters[name]).grad
            placed = getattr(gradient, "placements", None) == getattr(parameter, "placements", None)
            if gradient is not None and not gradient.is_sparse and placed:
                self._made[name] = gradient, write_count(gradient)
        self._unsettled.clear()

    def _is_ready(self, name: str) -> bool:
        """Backward has made the gradient, and nothing has touched it since."""
        made = self._made.get(name)
        return made is not None and self._parameters[name].grad is made[0] and write_count(made[0]) == made[1]

    def _send_next(self) -> None:
        parts: list[Tensor | Zeros] = []
        for name in self._buckets[self._sent].names:
            parameter = self._parameters[name]
            if parameter.grad is not None and self._is_ready(name):
                self._in_flight[name] = parameter.grad
                parts.append(own_part(parameter.grad))
            else:
                parts.append(Zeros(own_part(parameter), getattr(parameter, "grad_dtype", None) or parameter.dtype))
        if self._background is None:
            self._background = BackgroundAverage(self._parallel_dims.gradients, parameter.device)
        self._background.add(parts)
        self._sent += 1


class _Counts(NamedTuple):
    """On how many ranks each holds for a parameter. place, turn: when the first rank made its gradient."""

    holders: int
    senders: int
    sparse: int
    made: int
    ready: int
    twice: int
    overwritten: int
    taken: int
    place: int
    turn: int


def _is_averaged_by_a_hook(parameter: Tensor) -> bool:
    return any(getattr(hook, "averages", False) for hook in gradient_hooks(parameter)[0].values())


def _complete(parameter: Tensor) -> None:
    """Give a parameter that some rank has used a gradient that is laid out as the parameter is."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if is_dtensor(parameter) and is_dtensor(parameter.grad):
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def _add_back(parameter: Tensor, averaged: Tensor) -> None:
    """Join what came late with the mean of what had been sent."""
    if parameter.grad is not averaged:
        _complete(parameter)
        own_part(averaged).add_(own_part(parameter.grad))  # type: ignore[arg-type]
        parameter.grad = averaged
