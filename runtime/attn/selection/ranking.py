"""From measured rates to the route of each size of tile, and to the reasons that `kernels_used` gives."""

from collections.abc import Mapping
from statistics import geometric_mean

import numpy as np

from runtime.attn.selection.timing import KINDS
from runtime.attn.selection.trials import Candidate
from runtime.attn.selection.verdicts import Verdict
from runtime.kernels.choice import Route
from runtime.kernels.libraries.base import Library
from runtime.kernels.triton.config import Configs

Verdicts = Mapping[Candidate, Verdict]

_SIDES = [1 << bits for bits in range(13, -1, -1)]


def routes(verdicts: Verdicts, direction: str) -> tuple[Route, ...]:
    """Between two kinds of tile the rates are interpolated. That gives the size from which a library pays."""
    found: list[Route] = []
    for side in _SIDES:
        ranked = sorted(verdicts, key=lambda each: -_rate(getattr(verdicts[each], direction), side))
        ours = next(each for each in ranked if isinstance(each, Configs))
        faster = tuple(each for each in ranked[: ranked.index(ours)] if isinstance(each, Library))
        if found and found[-1][1:] == (faster, ours):
            found.pop()
        found.append(Route(side, faster, ours))
    return tuple(found)


def overall_rate(verdict: Verdict) -> float:
    """The geometric mean over both passes and all kinds of tile."""
    return geometric_mean([*(verdict.forward or ()), *(verdict.backward or ())])


def reason(name: str, verdicts: Verdicts) -> str:
    """Where a kernel is the fastest, beside the best of the others."""
    if not any(each.name != name for each in verdicts):
        forward, backward = (max(getattr(v, each)[0] for v in verdicts.values()) for each in ("forward", "backward"))
        return f"it is the only candidate, at {forward:.3g} TFLOP/s forward and {backward:.3g} backward"
    wins = []
    for direction in ("forward", "backward"):
        for index, kind in enumerate(KINDS):
            rates = sorted((getattr(v, direction)[index], each.name) for each, v in verdicts.items())
            rival_rate, rival = next(entry for entry in reversed(rates) if entry[1] != name)
            if rates[-1][1] == name:
                wins.append(f"{direction} on {kind} tiles ({rates[-1][0]:.3g} TFLOP/s; {rival} {rival_rate:.3g})")
    return f"it is the fastest {', '.join(wins)}" if wins else "it takes the tiles that faster kernels leave"


def _rate(rates: tuple[float, ...], side: int) -> float:
    return float(np.interp(-np.log(side), -np.log(list(KINDS.values())), np.log(rates)))
