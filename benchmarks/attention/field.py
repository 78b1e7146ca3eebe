"""All the contenders for one case, checked against each other."""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import planner
from benchmarks.attention import contenders
from benchmarks.attention.alone import IN_FLOAT32, Attention, one_process_ways, plain_sdpa
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import Contender
from benchmarks.timing import Work, in_turns, timed
from planner.plan import compiled_of

# The largest difference between two results, as a share of the largest entry.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
# Beyond this, a dense mask takes gigabytes and minutes.
LONGEST_DENSE_MASK = 8192
PEERS = ("ring, all-gather", "ring, all-to-all", "Ulysses, SDPA", "Ulysses, best inner", "Ulysses, KV repeated")


class Field(NamedTuple):
    """way: the name of the fastest way in one process. inner: that way.

    exact: the results of bare kernel calls in float32, which seqplan must match.
    bare: those of the same calls in the case's dtype. One long call in bfloat16 is further from float32 than the
    tolerance, so a peer may instead match its own calls in one process.
    """

    case: Case
    whole: list[Tensor]
    way: str
    inner: Attention
    exact: list[Tensor]
    bare: list[Tensor]

    @classmethod
    def of(cls, case: Case, tokens: int, dtype: str, seconds: float = 0) -> "Field":
        """seconds: how long to compare the ways, where one run is short."""
        whole, everything, ways = (
            case.tensors(tokens, dtype),
            torch.arange(tokens),
            one_process_ways(case, tokens, dtype),
        )
        runs = {name: Contender.of(way, everything, whole, case.sink_logits()).run for name, way in ways.items()}
        first = {name: timed(run) for name, run in runs.items()}
        calls = next(iter(ways))
        exact, bare = first.get(calls + IN_FLOAT32, first[calls])[1], first[calls][1]
        for name, (_, results) in first.items():
            _check(name, results, everything, [exact] if name.startswith("seqplan") else [exact, bare])
        times = {name: [spent] for name, (spent, _) in first.items()}
        if (least := min(spent for spent, _ in first.values())) < 2:
            # A first run includes some set-up, which matters only where the run is short.
            times = in_turns({name: run for name, run in runs.items() if times[name][0] < 2 * least}, 3, seconds)
        # Each time is set against its own round, since the machine's speed drifts.
        rounds = np.array(list(times.values()))
        best = list(times)[np.median(rounds / rounds.mean(0), axis=1).argmin()]
        return cls(case, whole, best, ways[best], exact, bare)

    @property
    def tokens(self) -> int:
        return self.whole[0].shape[1]

    def alone(self) -> Work:
        return Contender.of(self.inner, torch.arange(self.tokens), self.whole, self.case.sink_logits()).run

    def seqplan(self, plan: planner.Plan) -> Work:
        return self._checked("seqplan", contenders.seqplan(plan, self.case, self.whole))

    def peers(self) -> dict[str, Work]:
        """Those that can express the case."""
        case, whole = self.case, self.whole
        found = {PEERS[i]: contenders.torch_ring(case, whole, how) for i, how in enumerate(("allgather", "alltoall"))}
        bare = dict.fromkeys(PEERS, self.bare)
        if contenders.has_deepspeed():
            sdpa = None if case.needs_a_mask and self.tokens > LONGEST_DENSE_MASK else plain_sdpa(case, self.tokens)
            found[PEERS[2]] = sdpa and contenders.deepspeed_ulysses(case, whole, sdpa)
            if sdpa and case.needs_a_mask and whole[0].dtype != torch.float32:
                bare[PEERS[2]] = Contender.of(sdpa, torch.arange(self.tokens), whole, None).run()
            found[PEERS[3]] = contenders.deepspeed_ulysses(case, whole, self.inner)
            if case.kv_heads % dist.get_world_size():
                found[PEERS[4]] = contenders.deepspeed_ulysses(case, whole, self.inner, repeated=True)
        return {name: self._checked(name, contender, bare[name]) for name, contender in found.items() if contender}

    def _checked(self, name: str, contender: Contender, *others: list[Tensor]) -> Work:
        _check(name, contender.run(), contender.positions, [self.exact, *others])
        return contender.run


def label(plan: planner.Plan) -> str:
    spec = compiled_of(plan).spec
    return f"{spec.sequences['text'].layout} {spec.attention['decoder'].strategy}"


def _check(name: str, results: list[Tensor], positions: Tensor, references: list[list[Tensor]]) -> None:
    """Each result must match one of the references."""
    for tensor, ours, *others in zip(("out", "dq", "dk", "dv"), results, *references, strict=True):
        error = min(float((ours.float() - each[:, positions]).abs().max() / each.abs().max()) for each in others)
        if not error <= TOLERANCES[str(ours.dtype).removeprefix("torch.")]:
            raise SystemExit(f"{name} disagrees in {tensor}, by {error:.1e} of its largest entry.")
