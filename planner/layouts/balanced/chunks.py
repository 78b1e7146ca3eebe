"""A sequence cut into grains: runs of tokens so light that it hardly matters which rank gets one more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, expand, ints, total_by
from planner.layouts.balanced.workload import Demand

# A grain has at most this part of a rank's tokens, and about this part of its work.
_GRAINS_IN_A_SHARE = 128
_SAMPLES_IN_A_SHARE = 8
# The work of all kinds is scaled to this total, so that sums stay exact at any length.
_ALL_WORK = 1 << 40


@dataclass(frozen=True, eq=False)
class Grains:
    """Grain i is [points[i], points[i + 1]). None crosses `bounds`, the document boundaries of all rows.

    kinds: [demands, grains], the work of each grain's queries. work: its sum over the kinds.
    """

    bounds: Ints
    points: Ints
    sizes: Ints
    kinds: Ints
    work: Ints

    @classmethod
    def of(cls, shape: Shape, demands: Sequence[Demand], ranks: int) -> "Grains":
        bounds = np.cumsum(ints([0, *shape.segments()]))
        samples = _subdivided(bounds, -(-np.diff(bounds) * ranks * _SAMPLES_IN_A_SHARE // shape.length))
        count = ranks * _GRAINS_IN_A_SHARE
        by_tokens = -(-np.diff(samples) * count // shape.length)
        by_work = -(-_work(demands, samples).sum(axis=0) * count // _ALL_WORK)
        points = _subdivided(samples, np.maximum(by_tokens, by_work))
        kinds = _work(demands, points)
        return cls(bounds, points, np.diff(points), kinds, kinds.sum(axis=0))


def _subdivided(points: Ints, pieces: Ints) -> Ints:
    lengths = np.diff(points)
    pieces = np.minimum(pieces, lengths)
    which, index = expand(np.zeros_like(pieces), pieces)
    return np.append(points[which] + lengths[which] * index // pieces[which], points[-1])


def _work(demands: Sequence[Demand], points: Ints) -> Ints:
    pairs = [_pairs(demand.mask, points) for demand in demands]
    total = sum(int(own.sum()) * demand.pair_cost for own, demand in zip(pairs, demands, strict=True))
    return ints([own * (demand.pair_cost * _ALL_WORK / total) for own, demand in zip(pairs, demands, strict=True)])


def _pairs(mask: Bands, points: Ints) -> Ints:
    """The pairs of the queries between each two points. A kernel also computes those that a partial block hides."""
    band, grain = expand(points.searchsorted(mask.q0, "right") - 1, points.searchsorted(mask.q1))
    cut = mask.select(band)
    cut = cut._replace(q0=np.maximum(cut.q0, points[grain]), q1=np.minimum(cut.q1, points[grain + 1]))
    return total_by(grain, cut.pairs(), len(points) - 1)
