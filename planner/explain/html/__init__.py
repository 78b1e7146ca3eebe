"""A plan as one HTML file."""

from collections.abc import Iterator

from planner.binding.feature_routing import assumed_routings
from planner.compiled import Compiled
from planner.cost.prediction import predict
from planner.explain.choices import alternatives, cells, columns, why
from planner.explain.feature_routing import ASSUMED, handover_rows, handover_title
from planner.explain.formatting import format_bytes, format_seconds
from planner.explain.html import heatmaps
from planner.explain.html.job import job_figures
from planner.explain.html.markup import Markup, tag
from planner.explain.html.page import page
from planner.explain.html.timeline import timeline
from planner.explain.job import describe_job, expert_sentences, job_of
from planner.explain.mixers import mixer_rows, mixer_summary, mixer_title
from planner.explain.moves import move_sentences
from planner.explain.overview import attention_title, sequence_title, title
from planner.explain.predictions import describe_choice, describe_hardware, describe_step
from planner.job.estimate import Job


def as_html(compiled: Compiled) -> str:
    heading = title(compiled).plain
    total = f"{describe_step(compiled)}."
    parts = [tag("p", tag("b", f"Predicted on {describe_hardware(compiled)}: "), total)]
    if isinstance(job := job_of(compiled), Job):
        parts += [tag("h2", f"The whole job, predicted: {describe_job(job)}"), job_figures(job)]
        parts += [tag("p", f"Experts: {text}.") for text in expert_sentences(job)]
    elif job:
        parts.append(tag("p", f"The whole job is not priced: {job}"))
    for name in compiled.spec.sequences:
        parts += [tag("h2", sequence_title(compiled, name).plain), heatmaps.token_layout(compiled, name)]
    parts += [tag("p", sentence) for sentence in move_sentences(compiled)]
    for name in compiled.spec.attention:
        parts += _attention(compiled, name)
    for name in compiled.spec.mixers:
        parts += _mixer(compiled, name)
    for name in assumed_routings(compiled):
        parts += _handover(compiled, name)
    for name in compiled.choices:
        parts += _alternatives(compiled, name)
    return page(heading, parts)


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
