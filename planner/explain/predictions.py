"""What the cost model predicts for a plan, in words and as JSON."""

from collections import defaultdict
from typing import Any

from rich.text import Text

from planner.auto.heuristic import FEW_TOKENS_A_RANK
from planner.auto.options import layer_types_of
from planner.compiled import Compiled
from planner.cost.machine import machine_of
from planner.cost.mixers import price_mixer
from planner.cost.prediction import Prediction, predict
from planner.explain.choices import alternatives, cells, columns, why
from planner.explain.formatting import few, format_bytes, format_seconds, line, table

_ALTERNATIVES_SHOWN = 4


def step_seconds(compiled: Compiled) -> float:
    """Attention and the mixers in all layers, forward and backward."""
    spec, machine = compiled.spec, machine_of(compiled)
    seconds = [(layer.layers or 1) * predict(compiled, name).seconds for name, layer in spec.attention.items()]
    seconds += [(each.layers or 1) * price_mixer(compiled, machine, name).seconds for name, each in spec.mixers.items()]
    return sum(seconds)


def describe_step(compiled: Compiled) -> str:
    subject = "attention and mixers take" if compiled.spec.mixers else "attention takes"
    return f"{subject} {format_seconds(step_seconds(compiled))} a step, forward and backward"


def describe_hardware(compiled: Compiled) -> str:
    machine = machine_of(compiled)
    dtype = machine.hardware.kernel.nearest(machine.dtype)[0]
    notes = ["the default"] * (not machine.stated) + [f"at the speed of {dtype}"] * (dtype != machine.dtype)
    return machine.hardware.name + f" ({', '.join(notes)})" * bool(notes)


def describe_path(found: Prediction) -> str:
    """The critical path, as the share of each kind of step and the ranks that it runs through."""
    path = [*found.forward.critical_path, *found.backward.critical_path]
    kinds: dict[str, float] = defaultdict(float)
    ranks: dict[str, float] = defaultdict(float)
    for part in path:
        kinds[part.step.kind] += (part.end - part.begin) / found.seconds
        ranks[str(part.rank)] += part.end - part.begin
    largest, names = (sorted(times, key=times.__getitem__, reverse=True) for times in (kinds, ranks))
    shares = [f"{kind} {kinds[kind]:.0%}" for kind in largest[:3] if kinds[kind] > 0.005]
    return f"{', '.join(shares)}, on rank{'s' * (len(names) > 1)} {few(names, 3)}"


def describe_choice(compiled: Compiled, sequence: str) -> str:
    """What `auto` did, for a sequence in `compiled.choices`."""
    count, stand_in = len(alternatives(compiled, sequence)), compiled.choices[sequence].stand_in
    if count == 1:
        return "took the only option that the spec leaves."
    if count:
        batch = f" for batches of up to {stand_in:,} tokens" if stand_in else ""
        return f"chose the first of {count}{batch}, by the predictions for a step."
    if compiled.spec.topology.cp == 1 or not layer_types_of(compiled.spec, sequence):
        return "had nothing to weigh."
    return f"took an even split without a search, as it does below {FEW_TOKENS_A_RANK} tokens a rank."


def predictions(compiled: Compiled) -> list[Text]:
    total = f": {describe_step(compiled)}"
    lines = [line((f"Predicted on {describe_hardware(compiled)}", "bold"), total)]
    rows = [["a layer of", "forward", "backward", "exposed transfers", "host", "peak memory", "critical path"]]
    for name in compiled.spec.attention:
        found = predict(compiled, name)
        times = map(format_seconds, (found.forward.seconds, found.backward.seconds, found.exposed, found.host))
        rows.append([name, *times, format_bytes(found.memory.max()), describe_path(found)])
    lines += table(rows, "lrrrrrl") if compiled.spec.attention else []
    for name in compiled.choices:
        lines += [Text(), line((f"Auto for {name}", "bold"), f" {describe_choice(compiled, name)}")]
        if len(listed := alternatives(compiled, name)) > 1:
            rows = [cells(compiled, name, each) for each in listed[:_ALTERNATIVES_SHOWN]]
            lines += table([columns(compiled, name), *rows], "llrrrrl")
            lines += [line(f"  {reason}") for reason in why(compiled, name)]
            notes = ["~ is a quick estimate."] * (not all(each.simulated for each in listed[:_ALTERNATIVES_SHOWN]))
            notes += ["--json and --html list them all."] * (len(listed) > _ALTERNATIVES_SHOWN)
            lines += [line((f"  {' '.join(notes)}", "dim"))] * bool(notes)
    return lines


def prediction_json(compiled: Compiled, name: str) -> dict[str, Any]:
    found = predict(compiled, name)
    passes = {"forward": found.forward, "backward": found.backward}
    return {
        "forward_seconds": found.forward.seconds,
        "backward_seconds": found.backward.seconds,
        "exposed_seconds": found.exposed,
        "host_seconds": found.host,
        "memory_bytes": [round(size) for size in found.memory.tolist()],
        "critical_path": [
            {"pass": label, "step": part.step.name, "rank": part.rank, "seconds": part.end - part.begin}
            for label, timeline in passes.items()
            for part in timeline.critical_path
        ],
    }
