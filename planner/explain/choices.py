"""The alternatives that `auto` weighed for a sequence, and why the winner won."""

from typing import Any

from planner.auto.choice import TIE, Alternative
from planner.auto.options import Option, layer_types_of
from planner.compiled import Compiled
from planner.explain.formatting import format_bytes, format_seconds
from planner.spec.resolve import cp_of


def alternatives(compiled: Compiled, sequence: str) -> tuple[Alternative, ...]:
    return compiled.choices[sequence].alternatives if sequence in compiled.choices else ()


def describe_strategy(compiled: Compiled, sequence: str, option: Option) -> str:
    """Strategies that differ are listed in the order of the layer types."""
    names = " + ".join(option.strategies if len(set(option.strategies)) > 1 else option.strategies[:1])
    if option.degree == 1 or set(option.strategies) <= {"ring", "ulysses"}:
        return names
    return f"{names} (ulysses {option.degree} x {cp_of(compiled.spec, sequence) // option.degree})"


def columns(compiled: Compiled, sequence: str) -> list[str]:
    mixed = any(len(set(each.option.strategies)) > 1 for each in alternatives(compiled, sequence))
    strategy = " + ".join(layer_types_of(compiled.spec, sequence)) if mixed else "strategy"
    return ["layout", strategy, "time", "sends", "memory", "work", ""]


def cells(compiled: Compiled, sequence: str, each: Alternative) -> list[str]:
    """A row under `columns`. A tilde marks a quick estimate."""
    stats = (format_seconds(each.seconds), format_bytes(each.sent), format_bytes(each.memory))
    note = "chosen" if each is alternatives(compiled, sequence)[0] else each.rejected_because or ""
    marked = ["~" * (not each.simulated) + figure for figure in stats]
    return [each.option.layout, describe_strategy(compiled, sequence, each.option), *marked, f"{each.work:.2f}", note]


def why(compiled: Compiled, sequence: str) -> list[str]:
    """Sentences that set the winner against its nearest rival, and against anything faster that was set aside."""
    best, *others = alternatives(compiled, sequence)
    if not others:
        return ["It is the only option that the spec leaves."]

    def name(each: Alternative) -> str:
        return f"{each.option.layout} {describe_strategy(compiled, sequence, each.option)}"

    rival = min((each for each in others if each.rejected_because == best.rejected_because), key=_seconds, default=None)
    if rival is None:
        reasons = ["All the others are set aside."]
    elif rival.seconds > best.seconds * TIE:
        reasons = [f"The next best, {name(rival)}, takes {rival.seconds / best.seconds - 1:.0%} longer."]
    elif best.simulated and not rival.simulated:
        reasons = [f"It is the best that was simulated: {name(rival)} has only a quick estimate, and those run low."]
    else:
        edge = "sends less" if best.sent < 0.99 * rival.sent else "comes first in the order that breaks ties"
        edge = "needs less memory" if best.memory < 0.99 * rival.memory else edge
        reasons = [f"It is within {TIE - 1:.0%} of {name(rival)}, and {edge}."]
    barred = min(
        (each for each in others if each.rejected_because != best.rejected_because), key=_seconds, default=None
    )
    if barred is not None and barred.seconds * TIE < best.seconds:
        saving = 1 - barred.seconds / best.seconds
        reasons.append(
            f"The option {name(barred)} would save {saving:.0%}, but is set aside: {barred.rejected_because}."
        )
    return reasons


def choice_json(compiled: Compiled, sequence: str) -> dict[str, Any]:
    listed = [
        {
            "layout": each.option.layout,
            "ulysses": each.option.degree,
            "strategies": dict(zip(layer_types_of(compiled.spec, sequence), each.option.strategies, strict=True)),
            "predicted": {"seconds": each.seconds, "sent_bytes": round(each.sent), "memory_bytes": round(each.memory)},
            "work_imbalance": each.work,
            "walked": each.simulated,
            "set_aside": each.rejected_because,
        }
        for each in alternatives(compiled, sequence)
    ]
    return {"alternatives": listed, "why": " ".join(why(compiled, sequence)) if listed else None}


def _seconds(each: Alternative) -> float:
    return each.seconds
