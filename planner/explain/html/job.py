"""A job's memory and step time as stacked bars, and the page of `planner fit`."""

from collections.abc import Callable, Mapping

from planner.explain.fit import how_to_run, plan_rows, reasons
from planner.explain.formatting import format_bytes, format_seconds
from planner.explain.html.chart import figure, legend
from planner.explain.html.markup import Markup, tag
from planner.explain.html.page import page
from planner.explain.job import describe_job, left_out, verdict
from planner.job.estimate import Job
from planner.job.fit import Found

_PAINTS = ("#4477aa", "#ee7733", "#228833", "#cc3311", "#66ccee", "#aa3377", "#ccbb44", "#555555", "#ee99aa", "#997700")
# A part has the same colour in every bar.
_MEMORY = ("weights", "gradients", "optimizer", "activations", "one layer", "loss", "buffers")
_TIME = (
    *("attention", "linear layers", "norms and activations", "recomputation", "loss"),
    *("weights and gradients", "tensor parallelism", "optimizer", "offload", "host"),
)


def job_figures(job: Job, slowest: float | None = None) -> Markup:
    """slowest: the seconds for each token that fill the bar. Default: the job's own."""
    capacity = job.device_bytes
    memory = _stacked(job.peak.parts, _MEMORY, format_bytes, max(job.peak.total, capacity or 0), capacity)
    step = _stacked(job.parts, _TIME, format_seconds, job.seconds if slowest is None else slowest * job.tokens)
    speed = f"{format_seconds(job.seconds)} for {job.tokens:,.0f} tokens: {job.tokens_per_second:,.0f} tokens a second"
    parts = [
        figure("Memory", f"of the fullest rank, in {job.peak.name}: {verdict(job).plain}", *memory),
        figure("Step", f"{speed}, MFU {job.mfu:.0%}", *step),
    ]
    if job.host_bytes:
        too_large = "" if job.fits_host else ", which does not fit"
        parts.append(tag("p", f"A node's host memory holds {format_bytes(job.host_bytes)} of checkpoints{too_large}."))
    return tag("div", parts, tag("p", f"Left out: {'; '.join(left_out(job))}.", class_="note"), class_="job")


def fit_page(model: str, found: list[Found]) -> str:
    best, (columns, *rows) = found[0].job, plan_rows(found)
    header = tag("thead", tag("tr", (tag("th", column) for column in columns)))
    parts = [
        tag("p", tag("b", f"Predicted on {best.work.hardware.name}: "), describe_job(best)),
        tag("table", header, tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))),
    ]
    slowest = max(each.job.seconds / each.job.tokens for each in found)
    for number, each in enumerate(found, 1):
        parts += [tag("h2", f"Plan {number}"), tag("p", " ".join(reasons(each, found))), job_figures(each.job, slowest)]
        parts.append(tag("pre", (part for text in how_to_run(each) for part in (text, Markup("\n")))))
    return page(f"Plans for {model}", parts)


def _stacked(
    parts: Mapping[str, float],
    order: tuple[str, ...],
    shown: Callable[[float], str],
    width: float,
    limit: float | None = None,
) -> list[Markup]:
    """width: the amount that fills the bar. limit: where a line is drawn."""
    paints = dict(zip(order, _PAINTS, strict=False))
    labels = {name: f"{name} {shown(parts[name])}" for name in order if parts.get(name)}
    marks = [
        tag("span", title=label, style=f"width:{100 * parts[name] / width:.2f}%;background:{paints[name]}")
        for name, label in labels.items()
    ]
    if limit:
        marks.append(Markup(f'<hr style="left:calc({100 * limit / width:.2f}% - 2px)">'))
    return [tag("div", marks, class_="stack"), legend((paints[name], label) for name, label in labels.items())]
