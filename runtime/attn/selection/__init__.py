"""Which kernels run a layer: of those that accept it and are right on this device, the ones that it runs fastest."""

import warnings
from collections.abc import Sequence

import torch

from planner.backend import Compiled
from runtime import kernels as registry
from runtime.attn.selection import ranking
from runtime.attn.selection.trials import OUT_OF_MEMORY, OUT_OF_TIME, Candidate, Trials, label
from runtime.attn.selection.verdicts import Verdict
from runtime.base.torch_internals import without_dispatch_modes
from runtime.kernels import libraries
from runtime.kernels.base import Tile, Traits
from runtime.kernels.choice import KernelChoice, Route
from runtime.kernels.triton import config as triton

_PLAIN_TILE = Tile(0, 1, 0, 1, 0, 0, 0, 0, 0, 0)
_FIXED = "deterministic mode takes the first kernel that is right"


class _Choices(dict[tuple[str, Traits], KernelChoice]):
    """For all bindings of a spec, so that a kernel is checked once."""


def select_kernels(compiled: Compiled, traits: Traits) -> KernelChoice:
    """Every rank raises here, before any of them starts a transfer."""
    choices, forced = compiled.plan_state.get(_Choices), compiled.spec.topology.kernel
    if (forced, traits) not in choices:
        if forced not in ("auto", "blockwise") and forced.partition("-")[0] != traits.device.type:
            raise ValueError(
                f"topology.kernel is {forced}, but the tensors are on {traits.device.type}. "
                "Move them, or use `kernel: auto`."
            )
        choices[forced, traits] = Selection(traits, forced).choose()
    return choices[forced, traits]


def select_vendors(compiled: Compiled, traits: Traits) -> KernelChoice:
    """For tiles outside a program, which our Triton kernels need."""
    if traits.device.type not in registry.TRITON_DEVICES or compiled.spec.topology.kernel == "blockwise":
        return select_kernels(compiled, traits)
    choices = compiled.plan_state.get(_Choices)
    if ("cuda-flash", traits) not in choices:
        choices["cuda-flash", traits] = Selection(traits, "cuda-flash").choose()
    return choices["cuda-flash", traits]


class Selection:
    """forced: `topology.kernel`. verdicts: on every candidate so far."""

    def __init__(self, traits: Traits, forced: str = "auto", *, afresh: bool = False) -> None:
        self._traits, self._forced, self._trials = traits, forced, Trials(traits, afresh=afresh)
        self._passed_over: list[str] = []
        self.verdicts: dict[Candidate, Verdict] = {}

    def choose(self) -> KernelChoice:
        if self._forced == "blockwise":
            return KernelChoice()
        with torch.no_grad(), without_dispatch_modes():
            return self._triton_program() or self._vendors()

    def _triton_program(self) -> KernelChoice | None:
        traits = self._traits
        if traits.device.type not in registry.TRITON_DEVICES or self._forced == "cuda-flash":
            return None
        if refusal := triton.refusal(traits):
            self._passed_over.append(f"the {triton.NAME} kernel cannot take the layer, as {refusal}")
            return None
        ours = triton.candidates(traits)
        base = self._trials.base = next((each for each in ours if self._is_right(each)), None)
        if base is None:
            return None
        if why := self._why_untimed(base):
            return KernelChoice((Route(1, (), base),), (Route(1, (), base),), reasons=((triton.NAME, why),))
        self._try([*libraries.candidates(traits), *ours[ours.index(base) + 1 :]])
        while True:
            timed = {each: verdict for each, verdict in self.verdicts.items() if not verdict.fault}
            forward, backward = ranking.routes(timed, "forward"), ranking.routes(timed, "backward")
            used = [(*route.libraries, route.configs) for route in forward + backward]
            winners = [each for each in timed if any(each in kernels for kernels in used)]
            if all(self._passes_self_check(each) for each in winners):
                reasons = {each.name: ranking.reason(each.name, timed) for each in winners}
                return KernelChoice(forward, backward, (), tuple(reasons.items()), tuple(self._passed_over))

    def _vendors(self) -> KernelChoice:
        """Those that refuse the layer stay, so that `kernels_used` can say why."""
        kernels = registry.vendor_kernels(self._traits.device.type)
        refusing = [each for each in kernels if each.refusal(self._traits, _PLAIN_TILE)]
        right = [each for each in kernels if each not in refusing and self._is_right(each)]
        timed: dict[Candidate, Verdict] = {each: self.verdicts[each] for each in right if not self._why_untimed(each)}
        if len(timed) == len(right) and self._forced != "cuda-flash":
            right.sort(key=lambda each: -ranking.overall_rate(timed[each]))
        reasons = tuple((each.name, self._why_untimed(each) or ranking.reason(each.name, timed)) for each in right)
        return KernelChoice(vendors=(*refusing, *right), reasons=reasons, passed_over=tuple(self._passed_over))

    def _is_right(self, candidate: Candidate) -> bool:
        if not self._traits.deterministic:
            self._try([candidate], needed=True)
            if self.verdicts[candidate].fault not in (None, OUT_OF_MEMORY):
                return False
        return self._passes_self_check(candidate)

    def _why_untimed(self, candidate: Candidate) -> str | None:
        return _FIXED if self._traits.deterministic else self.verdicts[candidate].fault

    def _try(self, candidates: Sequence[Candidate], *, needed: bool = False) -> None:
        for candidate, verdict in self._trials.verdicts(candidates, needed=needed).items():
            self._note(candidate, verdict)

    def _passes_self_check(self, candidate: Candidate) -> bool:
        if fault := self._trials.fault(candidate):
            self._note(candidate, Verdict(candidate=label(candidate), fault=fault))
        return not fault

    def _note(self, candidate: Candidate, verdict: Verdict) -> None:
        self.verdicts[candidate] = verdict
        if verdict.fault not in (None, OUT_OF_MEMORY, OUT_OF_TIME):
            self._passed_over.append(f"the {verdict.candidate} kernel failed its self-check")
            text = f"The {verdict.candidate} kernel is not used on {self._traits.device}, because {verdict.fault}."
            warnings.warn(f"{text} Verdicts are kept in {self._trials.cache.folder}.", stacklevel=2)
