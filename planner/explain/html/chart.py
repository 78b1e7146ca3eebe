"""The frame, axes and colours that all pictures of the page share."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from planner.cost.machine import Floats
from planner.explain.html.markup import Markup, png, tag

Ticks = Iterable[tuple[float, str]]
"""Labels, each at a share of an axis."""

BLANK = np.array([244.0, 245.0, 247.0])
_FEW = ("#4477aa", "#ee7733", "#228833", "#cc3311", "#66ccee", "#aa3377", "#ccbb44", "#555555")
_RAMP = ("#3b2f8f", "#2f7fd1", "#1fb5a5", "#7fc93f", "#f2c230", "#ee7733", "#b3202c")
_LEFT, _TOP, _RIGHT, _BOTTOM = 58, 6, 26, 36


def rgb(colour: str) -> Floats:
    return np.array(list(bytes.fromhex(colour[1:])), dtype=np.float64)


def rank_colours(ranks: int) -> Floats:
    """Distinct colours for a few ranks, and for many a ramp on which a rank's place can be read."""
    if ranks <= len(_FEW):
        return np.stack([rgb(colour) for colour in _FEW[:ranks]])
    stops, places = np.stack([rgb(colour) for colour in _RAMP]), np.linspace(0, len(_RAMP) - 1, ranks)
    return np.stack([np.interp(places, np.arange(len(_RAMP)), channel) for channel in stops.T], axis=1)


def tinted(shares: Floats, colours: Floats) -> Floats:
    """Pixels that go from blank to a colour. Anything above zero can be seen."""
    pixels: Floats = BLANK + np.where(shares > 0, 0.2 + 0.8 * shares, 0)[..., None] * (colours - BLANK)
    return pixels


def rank_ticks(ranks: int, most: int = 16) -> Ticks:
    stride = 1 << max(-(-ranks // most) - 1, 0).bit_length()
    return [((rank + 0.5) / ranks, str(rank)) for rank in range(0, ranks, stride)]


def token_ticks(length: int) -> Ticks:
    places = sorted({length * quarter // 4 for quarter in range(5)})
    return [(place / length, f"{place // 1024:,}k" if place >= 10_240 else f"{place:,}") for place in places]


@dataclass(frozen=True)
class Chart:
    """The size of the area inside the axes, whose top left corner is (0, 0)."""

    width: float
    height: float

    def image(self, pixels: Floats) -> Markup:
        # Enlarged pixels stay sharp. Shrunk ones are blended, since dropping some would hide ranks.
        sharp = "sharp" if len(pixels) <= self.height else "blended"
        size = {"width": self.width, "height": self.height}
        return tag("image", href=png(pixels.round()), preserveAspectRatio="none", class_=sharp, **size)

    def svg(self, name: str, marks: Iterable[str], across: tuple[str, Ticks], down: tuple[str, Ticks]) -> Markup:
        """across, down: the name and ticks of each axis."""
        width, height = self.width, self.height
        axes = [tag("rect", width=width, height=height, class_="frame")]
        axes += [tag("text", label, x=at * width, y=height + 15, text_anchor="middle") for at, label in across[1]]
        axes += [tag("text", label, x=-6, y=at * height + 4, text_anchor="end") for at, label in down[1]]
        axes.append(tag("text", across[0], x=width / 2, y=height + 31, text_anchor="middle"))
        axes.append(tag("text", down[0], transform=f"translate(-47 {height / 2}) rotate(-90)", text_anchor="middle"))
        whole = (width + _LEFT + _RIGHT, height + _TOP + _BOTTOM)
        box = f"{-_LEFT} {-_TOP} {whole[0]} {whole[1]}"
        return tag("svg", marks, axes, viewBox=box, width=whole[0], role="img", aria_label=name)


def figure(title: str, note: str, *content: str) -> Markup:
    return tag("figure", tag("figcaption", tag("b", title), " ", note), content)


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """entries: a CSS background and what it means."""
    keys = (tag("span", tag("i", style=f"background:{paint}"), label) for paint, label in entries)
    return tag("p", keys, class_="legend")


def rank_legend(ranks: int) -> Markup:
    if ranks <= len(_FEW):
        return legend((colour, str(rank)) for rank, colour in enumerate(_FEW[:ranks]))
    return legend([(f"linear-gradient(90deg,{','.join(_RAMP)});width:180px", f"ranks 0 to {ranks - 1}")])
