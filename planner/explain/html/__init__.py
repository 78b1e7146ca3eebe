"""A plan as one HTML file. It has no script, and its policy forbids the browser to load anything."""

from collections.abc import Iterator

from planner.binding.feature_routing import assumed_routings
from planner.compiled import Compiled
from planner.cost.prediction import predict
from planner.explain.choices import alternatives, cells, columns, why
from planner.explain.feature_routing import ASSUMED, handover_rows, handover_title
from planner.explain.formatting import format_bytes, format_seconds
from planner.explain.html import heatmaps
from planner.explain.html.markup import Markup, tag
from planner.explain.html.timeline import timeline
from planner.explain.job import job_lines
from planner.explain.mixers import mixer_rows, mixer_summary, mixer_title
from planner.explain.overview import attention_title, sequence_title, title
from planner.explain.predictions import describe_choice, describe_hardware, describe_step

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { max-width: 1140px; margin: 20px auto; padding: 0 16px; background: #fff; color: #1c2128;
  font: 14px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 }
h2 { font-size: 16px; margin: 16px 0 4px; padding-top: 10px; border-top: 1px solid #d8dce2 }
p { margin: 4px 0 }
pre { margin: 4px 0; font-size: 13px; white-space: pre-wrap }
figure { margin: 6px 0 }
figcaption, .legend, .note, th { color: #57606a; font-size: 13px }
figcaption b { color: #1c2128 }
.row { display: flex; flex-wrap: wrap; gap: 0 10px }
.row figure { width: 372px }
svg { display: block; max-width: 100% }
text { font-size: 11px; fill: #57606a }
.sharp { image-rendering: pixelated }
.frame, .boundary, .turn, .critical { fill: none; stroke: #c4c9d1; pointer-events: none }
.boundary { stroke: #1c2128; stroke-opacity: .25 }
.turn { stroke: #1c2128; stroke-dasharray: 4 3 }
.critical { stroke: #111; stroke-width: 1.2 }
.hint { fill: transparent }
.bars { fill: #8294ab }
.legend { margin: 0 0 0 58px }
.legend span { margin-right: 10px; white-space: nowrap }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 4px; vertical-align: middle }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 12px; text-align: right; font-weight: normal }
tr > :nth-child(-n + 2), tr > :nth-last-child(-n + 2) { text-align: left }
tbody tr:first-child td { background: #e6f3e9; font-weight: 600 }
td i { display: block; height: 9px; background: #8294ab }
</style>
"""


def as_html(compiled: Compiled) -> str:
    heading = title(compiled).plain
    total = f"{describe_step(compiled)}."
    parts = [tag("h1", heading), tag("p", tag("b", f"Predicted on {describe_hardware(compiled)}: "), total)]
    if lines := job_lines(compiled)[1:]:
        parts += [tag("h2", lines[0].plain), tag("pre", "\n".join(each.plain for each in lines[1:]))]
    for name in compiled.spec.sequences:
        parts += [tag("h2", sequence_title(compiled, name).plain), heatmaps.token_layout(compiled, name)]
    for name in compiled.spec.attention:
        parts += _attention(compiled, name)
    for name in compiled.spec.mixers:
        parts += _mixer(compiled, name)
    for name in assumed_routings(compiled):
        parts += _handover(compiled, name)
    for name in compiled.choices:
        parts += _alternatives(compiled, name)
    return "\n".join([_HEAD + tag("title", heading), "<body>", *parts, "</body>", "</html>", ""])


def _attention(compiled: Compiled, name: str) -> Iterator[Markup]:
    found = predict(compiled, name)
    yield tag("h2", attention_title(compiled, name).plain)
    yield tag(
        "p",
        f"Predicted for a layer: {format_seconds(found.forward.seconds)} forward and "
        f"{format_seconds(found.backward.seconds)} backward, with {format_seconds(found.exposed)} of exposed "
        f"transfers and a peak of {format_bytes(found.memory.max())} on a rank.",
    )
    yield tag(
        "div",
        (draw(compiled, name) for draw in (heatmaps.mask_by_owner, heatmaps.traffic, heatmaps.balance)),
        class_="row",
    )
    yield timeline(found)


def _mixer(compiled: Compiled, name: str) -> Iterator[Markup]:
    yield tag("h2", mixer_title(compiled, name).plain)
    for step, what, sent in mixer_rows(compiled, name)[1:]:
        yield tag("p", tag("b", f"{step}: "), f"{what}. A rank sends up to {sent}.")
    yield tag("p", mixer_summary(compiled, name), class_="note")


def _handover(compiled: Compiled, sequence: str) -> Iterator[Markup]:
    yield tag("h2", handover_title(compiled, sequence).plain)
    for name, what, shape, sent in handover_rows(compiled, sequence)[1:]:
        yield tag("p", tag("b", f"{name}: "), f"{what}. A rank gets up to {shape} and sends up to {sent}.")
    yield tag("p", ASSUMED, class_="note")


def _alternatives(compiled: Compiled, sequence: str) -> Iterator[Markup]:
    listed = alternatives(compiled, sequence)
    yield tag("h2", f"Alternatives for {sequence}")
    reasons = why(compiled, sequence) if listed[1:] else []
    yield tag("p", " ".join([f"Auto {describe_choice(compiled, sequence)}", *reasons]))
    if not listed:
        return
    winner = listed[0].seconds or 1
    rows = []
    for each in listed:
        *stats, note = cells(compiled, sequence, each)
        bar = tag("i", style=f"width:{min(80 * each.seconds / winner, 240):.0f}px")
        rows.append(tag("tr", (tag("td", cell) for cell in (*stats, bar, note))))
    header = tag("thead", tag("tr", (tag("th", column) for column in (*columns(compiled, sequence)[:-1], "", ""))))
    yield tag("table", header, tag("tbody", rows))
    yield tag(
        "p",
        "Time and bytes sent are predicted for a step, and memory for a layer, on the busiest rank. Work is max / "
        "mean. ~ marks a quick estimate, where the steps were not simulated.",
        class_="note",
    )
