"""A sequence cut into chunks: runs of tokens so light that it hardly matters which rank gets one more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, expand, ints, total_by
from planner.layouts.balanced.workload import AttentionWorkload

# A chunk has at most this part of a rank's tokens, and about this part of its work.
_CHUNKS_IN_A_SHARE = 128
_SAMPLES_IN_A_SHARE = 8
# The work of all layer types is scaled to this total, so that sums stay exact at any length.
_ALL_WORK = 1 << 40


@dataclass(frozen=True, eq=False)
class Chunks:
    """Chunk i is [points[i], points[i + 1]). None crosses `bounds`, the ends of the layout's segments.

    work_by_type: [workloads, chunks], the work of each chunk's queries. work: its sum over the layer types.
    """

    bounds: Ints
    points: Ints
    sizes: Ints
    work_by_type: Ints
    work: Ints

    @classmethod
    def of(cls, shape: Shape, workloads: Sequence[AttentionWorkload], ranks: int) -> "Chunks":
        bounds = np.cumsum(ints([0, *shape.layout_segments()]))
        samples = _subdivided(bounds, -(-np.diff(bounds) * ranks * _SAMPLES_IN_A_SHARE // shape.length))
        count = ranks * _CHUNKS_IN_A_SHARE
        by_tokens = -(-np.diff(samples) * count // shape.length)
        by_work = -(-_work(workloads, samples).sum(axis=0) * count // _ALL_WORK)
        points = _subdivided(samples, np.maximum(by_tokens, by_work))
        work_by_type = _work(workloads, points)
        return cls(bounds, points, np.diff(points), work_by_type, work_by_type.sum(axis=0))


def _subdivided(points: Ints, pieces: Ints) -> Ints:
    lengths = np.diff(points)
    pieces = np.minimum(pieces, lengths)
    which, index = expand(np.zeros_like(pieces), pieces)
    return np.append(points[which] + lengths[which] * index // pieces[which], points[-1])


def _work(workloads: Sequence[AttentionWorkload], points: Ints) -> Ints:
    pairs = [_pairs(workload.mask, points) for workload in workloads]
    total = sum(int(own.sum()) * workload.pair_cost for own, workload in zip(pairs, workloads, strict=True))
    return ints(
        [own * (workload.pair_cost * _ALL_WORK / total) for own, workload in zip(pairs, workloads, strict=True)]
    )


def _pairs(mask: Bands, points: Ints) -> Ints:
    """The pairs of the queries between each two points. A kernel also computes those that a partial block hides."""
    band, chunk = expand(points.searchsorted(mask.q0, "right") - 1, points.searchsorted(mask.q1))
    cut = mask.select(band)
    cut = cut._replace(q0=np.maximum(cut.q0, points[chunk]), q1=np.minimum(cut.q1, points[chunk + 1]))
    return total_by(chunk, cut.pairs(), len(points) - 1)
