"""Try the candidates for a layer on its device: is each right, and how fast is it?

Ranks share the trials through the cache's locks, and need no collective. So pipeline stages may come here alone.
"""

import sys
import time
from collections.abc import Sequence

import torch

from runtime import kernels as registry
from runtime.attn.selection import timing
from runtime.attn.selection.self_check import SelfCheck
from runtime.attn.selection.verdicts import Verdict, VerdictCache
from runtime.kernels.base import Kernel, Traits
from runtime.kernels.choice import KernelChoice, Route
from runtime.kernels.libraries.base import Library
from runtime.kernels.triton.config import Configs

Candidate = Configs | Library | Kernel

# No trial starts later than this, so that a cold start ends within a minute.
LAST_START = 40.0
_LONGEST_WAIT = 20.0
# The shortest side that a library is given: in a self-check, and in a timing.
_CHECKED_SIDE, _TIMED_SIDE = 64, 2
OUT_OF_TIME = "the cold start left no time to try it"
OUT_OF_MEMORY = "the device had too little free memory to time it"
_DIED = "a process ended while it was being tried"


def label(candidate: Candidate) -> str:
    return str(candidate) if isinstance(candidate, Configs | Library) else candidate.name


class Trials:
    """afresh: try every candidate again, however long it takes.

    base: the Triton candidate that runs what a library leaves.
    """

    def __init__(self, traits: Traits, *, afresh: bool = False) -> None:
        self.traits, self.cache = traits, VerdictCache(traits)
        self.base: Configs | None = None
        self._afresh, self._check, self._start = afresh, SelfCheck(traits), time.monotonic()
        self._faults: dict[Candidate, str | None] = {}
        self._verdicts: dict[Candidate, Verdict] = {}

    def verdicts(self, candidates: Sequence[Candidate], *, needed: bool = False) -> dict[Candidate, Verdict]:
        """A rank first takes the candidates that no other has, and then waits for the rest.

        needed: the layer has no kernel yet, so these are tried even if time has run out.
        """
        for patience in (0, _LONGEST_WAIT):
            for candidate in [each for each in candidates if each not in self._verdicts]:
                left = LAST_START + _LONGEST_WAIT - (time.monotonic() - self._start)
                with self.cache.lock(label(candidate), max(min(patience, left), 0)) as is_free:
                    if is_free:
                        self._verdicts[candidate] = self._verdict(candidate, needed)
                    elif patience and (needed or self._afresh):
                        self._verdicts[candidate] = self._trial(candidate)[0]
        late = {each: Verdict(candidate=label(each), fault=OUT_OF_TIME) for each in candidates}
        return {each: self._verdicts.get(each, late[each]) for each in candidates}

    def fault(self, candidate: Candidate) -> str | None:
        """The self-check in this process. A verdict from disk never stands in for it."""
        if candidate not in self._faults and not registry.has_passed_hardware_tests(candidate.name, self.traits):
            self._check.references  # noqa: B018  (An error in the reference is not the candidate's.)
            try:
                self._faults[candidate] = self._check.find_fault(self._alone(candidate, _CHECKED_SIDE))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a vendor's library may raise anything.
                self._faults[candidate] = _failed(error)
        return self._faults.get(candidate)

    def _verdict(self, candidate: Candidate, needed: bool) -> Verdict:
        name = label(candidate)
        kept = None if self._afresh else self.cache.read(name)
        # Without any kernel the layer would be slow for good, though a missing compiler may be there by now.
        if kept is not None and not (needed and kept.fault not in (None, _DIED)):
            return kept
        if not (needed or self._afresh) and time.monotonic() - self._start > LAST_START:
            self.cache.write(verdict := Verdict(candidate=name, fault=OUT_OF_TIME))
            return verdict
        # This stays if the candidate kills the process, so that the next start goes without it.
        self.cache.write(Verdict(candidate=name, fault=_DIED))
        try:
            verdict, lasts = self._trial(candidate)
        finally:
            self.cache.forget(name)
        if lasts:
            self.cache.write(verdict)
        return verdict

    def _trial(self, candidate: Candidate) -> tuple[Verdict, bool]:
        """The verdict, and whether it will hold in another run."""
        name, device = label(candidate), self.traits.device
        if device.type not in ("cpu", "meta"):
            print(
                f"seqplan: timing {name} on {device}. The result is kept for later runs.", file=sys.stderr, flush=True
            )
        if fault := self.fault(candidate):
            return Verdict(candidate=name, fault=fault), True
        try:
            rates = timing.measure(self._alone(candidate, _TIMED_SIDE), self.traits)
        except torch.OutOfMemoryError:
            return Verdict(candidate=name, fault=OUT_OF_MEMORY), False
        except Exception as error:  # As in the self-check.
            return Verdict(candidate=name, fault=_failed(error)), True
        return Verdict.model_validate({"candidate": name, **rates._asdict()}), True

    def _alone(self, candidate: Candidate, smallest: int) -> KernelChoice:
        if isinstance(candidate, Configs):
            routes: tuple[Route, ...] = (Route(1, (), candidate),)
        elif isinstance(candidate, Library):
            assert self.base is not None
            routes = (Route(smallest, (candidate,), self.base), Route(1, (), self.base))
        else:
            return KernelChoice(vendors=(candidate,))
        return KernelChoice(routes, routes, in_trial=True)


def _failed(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"it failed with {type(error).__name__}: {lines[-1]}"
