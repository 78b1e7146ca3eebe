"""The predicted timeline of one layer: for each rank, a lane for what it does and a lane for its links."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.cost.machine import Floats
from planner.cost.prediction import Prediction
from planner.explain.formatting import format_seconds
from planner.explain.html import chart
from planner.explain.html.chart import Chart, figure, legend, rank_ticks
from planner.explain.html.markup import Markup, tag
from planner.explain.predictions import describe_path
from planner.ir.steps import Transfer

_WIDTH = 1056
_COLOURS = {"computes": "#63b179", "packs or unpacks": "#f0b23c", "waits": "#d9483b", "on the links": "#2f6fc0"}
# With more boxes than this, the picture is an image that shows the mix of each moment.
_MOST_BOXES = 4000


class Activity(NamedTuple):
    """One activity on all ranks."""

    activity: str
    name: str
    begin: Floats
    end: Floats


def spans(found: Prediction) -> Iterator[Activity]:
    for label, line, offset in (("forward", found.forward, 0.0), ("backward", found.backward, found.forward.seconds)):
        for index, (verb, step, _) in enumerate(line.actions):
            name, begin, end = f"{label} {step.name}", line.clocks[index] + offset, line.clocks[index + 1] + offset
            if not isinstance(step, Transfer):
                yield Activity("computes", name, begin, end)
                continue
            flight = line.flights[step]
            if verb == "wait":
                arrived = np.maximum(begin, flight.end + offset)
                yield Activity("waits", name, begin, arrived)
                begin = arrived
            else:
                yield Activity("on the links", name, flight.begin + offset, flight.end + offset)
            yield Activity("packs or unpacks", name, begin, end)


def timeline(found: Prediction) -> Markup:
    ranks = found.costs.ranks
    area, scale = Chart(_WIDTH, min(22 * ranks, 384 if ranks <= 64 else 256)), _WIDTH / (found.seconds or 1)
    few = ranks <= 32 and 2 * ranks * (len(found.forward.actions) + len(found.backward.actions)) <= _MOST_BOXES
    images = [] if few else [area.image(pixels) for pixels in _pixels(found, scale)]
    marks = images[:1] or list(_boxes(found, area, scale))
    lane, turn, points = area.height / ranks, found.forward.seconds * scale, []
    for line, offset in ((found.forward, 0.0), (found.backward, turn)):
        for part in line.critical_path:
            points += [f"{offset + t * scale:.0f},{(part.rank + 0.36) * lane:.1f}" for t in (part.begin, part.end)]
    marks.append(tag("polyline", points=" ".join(dict.fromkeys(points)), class_="critical"))
    marks.append(tag("path", d=f"M{turn:.1f} -6v{area.height + 6}", class_="turn"))
    ticks = [(share / 8, format_seconds(found.seconds * share / 8)) for share in range(9)]
    across = ("predicted time: forward, and after the dashed line backward", ticks)
    keys = legend([*((colour, name) for name, colour in _COLOURS.items()), ("#111;height:2px", "critical path")])
    note = f"The critical path is {describe_path(found)}."
    down = ("rank", rank_ticks(ranks))
    pictures = [area.svg("timeline", marks, across, down)]
    pictures += [
        area.svg("timeline of the links", [image], ("the links of each rank", ticks), down) for image in images[1:]
    ]
    return figure("Predicted timeline.", note, *pictures, keys)


def _boxes(found: Prediction, area: Chart, scale: float) -> Iterator[Markup]:
    lane = area.height / found.costs.ranks
    for activity, name, begin, end in spans(found):
        top, height = (0.7, 0.2) if activity == "on the links" else (0.06, 0.6)
        for rank in np.flatnonzero((end - begin) * scale > 0.05).tolist():
            width = (end[rank] - begin[rank]) * scale
            hint = tag("title", f"rank {rank}, {name}: {activity}, {format_seconds(end[rank] - begin[rank])}")
            box = {"x": begin[rank] * scale, "y": (rank + top) * lane, "height": height * lane}
            yield tag("rect", hint, width=width - (width > 4), fill=_COLOURS[activity], **box)


def _pixels(found: Prediction, scale: float) -> list[Floats]:
    """One image for the ranks and one for their links, since lanes thinner than a pixel would blend."""
    ranks = np.arange(found.costs.ranks)
    changes = {activity: np.zeros((len(ranks), _WIDTH + 2), dtype=np.float32) for activity in _COLOURS}
    for activity, _, *times in spans(found):
        for time, sign in zip(times, (1, -1), strict=True):
            part, column = np.modf(np.minimum(time * scale, _WIDTH))
            changes[activity][ranks, column.astype(np.int64)] += sign * (1 - part)
            changes[activity][ranks, column.astype(np.int64) + 1] += sign * part
    *own, links = (
        np.cumsum(changes[activity], axis=1)[:, :_WIDTH, None].clip(0, 1) * (chart.rgb(colour) - chart.BLANK)
        for activity, colour in _COLOURS.items()
    )
    return [(lanes + chart.BLANK).clip(0, 255) for lanes in (np.sum(own, axis=0), links)]
