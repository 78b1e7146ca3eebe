"""`fit` for a dataset of uneven documents: `shared` and `local` inputs on every mesh, priced on the same steps.

A step is as slow as its heaviest CP group. So a mesh is timed on that group of the median step, and must have the
memory for the fullest group of any step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from planner.compiled import Compiled
from planner.cost.packing import document_costs
from planner.errors import KeyPath, SpecError
from planner.ir.ranges import Ints, ints
from planner.job.estimate import Job
from planner.job.fit import LEANEST, Fitter, Found, Keys, Mesh, with_keys
from planner.job.memory import Moment, host_bytes
from planner.job.workload import Workload
from planner.spec.resolve import resolve
from planner.spec.schema import Spec

_STEPS = 25
_INPUTS = ("inputs",)


def batch_keys(spec: Spec, sequence: str, batches: Ints) -> dict[KeyPath, Any]:
    """The keys that give a CP group these documents, [ranks, documents of each]. A shared batch packs them all."""
    documents = tuple(map(tuple, batches.tolist())) if spec.inputs == "local" else tuple(batches.ravel().tolist())
    return {("sequences", sequence, "documents"): documents, ("sequences", sequence, "length"): None, ("batch",): None}


@dataclass(frozen=True)
class SampledJob(Job):
    """work: the heaviest group of the median step. fullest: the group with most tokens. mean_tokens: of a group.

    documents: in a batch, as a loader counts them.
    """

    fullest: Workload
    mean_tokens: float
    documents: int

    @cached_property
    def peak(self) -> Moment:
        return max(Job(self.work).peak, Job(self.fullest).peak, key=lambda moment: moment.total)

    @property
    def host_bytes(self) -> float:
        return host_bytes(self.fullest) * min(self.devices, self.work.ranks_per_node)

    @property
    def tokens(self) -> float:
        return self.batches * self.mean_tokens

    @property
    def mfu(self) -> float:
        return Job(self.work).mfu * self.tokens / Job(self.work).tokens


@dataclass(frozen=True)
class CorpusFitter(Fitter):
    """lengths: of the dataset's documents. Each rank loads the spec's `batch` of them at a time."""

    lengths: Ints = field(default_factory=lambda: ints([]))

    def best(self, devices: int, length: int, count: int) -> list[Found]:
        """The best job of each kind of inputs is always among them."""
        kinds = [self._best_of_kind(devices, length, inputs, count) for inputs in self._kinds()]
        firsts, others = ([each for kind in kinds for each in kind[part]] for part in (slice(1), slice(1, None)))
        firsts, others = (sorted(each, key=lambda found: found.job.seconds) for each in (firsts, others))
        return sorted([*firsts, *others][:count], key=lambda found: found.job.seconds)

    def leanest(self, devices: int, length: int) -> Job:
        fitter, mesh = self._with_inputs(self._kinds()[0]), self.meshes(devices, length)[-1]
        return min((each.job for each in fitter._on(mesh, length, self.settings(LEANEST))), key=lambda j: j.peak.total)

    def on_more_devices(self, devices: int, length: int) -> None:
        """More devices would load more documents, so nothing is promised for them."""

    def _kinds(self) -> list[str]:
        if _INPUTS in self.fixed:
            return [self.spec.inputs or "shared"]
        try:
            self._with_inputs("local")._bound(Mesh(1, 2, 1), np.ones((2, 1), np.int64))
        except SpecError:  # As for an encoder-decoder, or under a strategy that `--set` has named.
            return ["shared"]
        return ["shared", "local"]

    def _with_inputs(self, inputs: str) -> "CorpusFitter":
        return replace(self, spec=with_keys(self.spec, {_INPUTS: inputs}))

    def _best_of_kind(self, devices: int, length: int, inputs: str, count: int) -> list[Found]:
        """From the most even mesh to the least, until an even split of the heaviest group could not be faster."""
        fitter, found = self._with_inputs(inputs), list[Found]()
        meshes = [mesh for mesh in fitter.meshes(devices, length) if mesh.cp > 1 or inputs == self._kinds()[0]]
        for mesh in sorted(meshes, key=lambda mesh: -mesh.cp):
            if (best := fitter._best_on(mesh, length)) is None:
                break
            if inputs != self._kinds()[0] and not best.job.work.move_seconds:
                break  # It is plain data parallelism, which is listed already.
            found.append(best)
            if len(found) >= count and best.job.seconds > min(each.job.seconds for each in found):
                break
        return sorted(found, key=lambda each: each.job.seconds)

    def _tp_sizes(self) -> list[int]:
        return [1]

    def _steps(self, mesh: Mesh) -> Ints:
        """[steps, groups, ranks, documents], drawn from the dataset. The first has its longest document."""
        size = (_STEPS, mesh.dp, mesh.cp, self.spec.batch or 1)
        steps = np.random.default_rng(0).choice(np.sort(self.lengths), size)
        steps.flat[0] = self.lengths.max()
        return ints(steps)

    def _bound(self, mesh: Mesh, batches: Ints) -> Compiled:
        keys = batch_keys(self.spec, self.architecture.decoder.sequence, batches)
        return Compiled.of(with_keys(self.spec, self._own_keys(mesh) | keys), self.origin)

    def _own_keys(self, mesh: Mesh) -> dict[KeyPath, Any]:
        keys = {path: value for path, value in self.mesh_keys(mesh, 0).items() if path[-1] != "length"}
        return keys | {_INPUTS: self.spec.inputs}

    def _plans(self, mesh: Mesh, length: int) -> Iterator[tuple[Compiled, Keys]]:
        groups = self._steps(mesh).reshape(-1, mesh.cp, self.spec.batch or 1)
        yield self._bound(mesh, groups[groups.sum((1, 2)).argmax()]), self._own_keys(mesh)

    def _priced(self, bound: Compiled, pins: Keys, settings: list[Keys]) -> list[Found]:
        topology = bound.spec.topology
        mesh = Mesh(topology.dp or 1, topology.cp, topology.tp)
        typical = self._bound(mesh, self._heaviest_of_median_step(mesh))
        tokens = float(self._steps(mesh).sum((2, 3)).mean())
        loaded = (self.spec.batch or 1) * (1 if self.spec.inputs == "local" else mesh.cp)
        both = zip(super()._priced(bound, pins, settings), super()._priced(typical, pins, settings), strict=False)
        return [each._replace(job=SampledJob(usual.job.work, each.job.work, tokens, loaded)) for each, usual in both]

    def _heaviest_of_median_step(self, mesh: Mesh) -> Ints:
        steps = self._steps(mesh)
        costs = document_costs(resolve(self.spec), steps.ravel()).reshape(steps.shape).sum((2, 3))
        median = np.argsort(costs.max(1), kind="stable")[len(steps) // 2]
        return ints(steps[median, costs[median].argmax()])
