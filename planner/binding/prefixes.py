"""Fold the documents of a batch that begin alike into one row of trees."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.mixers import pieces_of
from planner.ir.batch_shape import Row
from planner.ir.ranges import Ints, RangeTable, distinct, ints, split_points
from planner.ir.steps import Transfer
from planner.ir.trees import ROOT

PADDING = -1
# Sharing less than this part of the tokens, such as the first token of each document, does not pay for the unfolding.
_LEAST_SHARED = 1 / 16
_BLOCKS_A_RANK = 32


class Fold(NamedTuple):
    """row: the trees. Tokens of the batch count through its rows.

    source: for each token of the trees, the first token of the batch that it stands for.
    place: for each token of the batch, its token in the trees, or PADDING.
    """

    row: Row
    source: Ints
    place: Ints


def fold(keys: Ints, documents: list[Ints]) -> Fold | None:
    """None where too little is shared.

    keys: [tokens, columns], all that makes two tokens the same. documents: the real tokens of each.
    """
    listed = [keys[tokens] for tokens in documents]
    # In this order, a document shares most with the one before it, and the new tokens of each follow depth first.
    order = sorted(range(len(listed)), key=lambda index: listed[index].tobytes())
    shared = [0, *(_common_length(listed[a], listed[b]) for a, b in pairwise(order))]
    if not documents or sum(shared) < max(_LEAST_SHARED * sum(map(len, documents)), 1):
        return None
    place, path, sources, count = np.full(len(keys), PADDING), ints([]), [], 0
    goes_on_from: dict[int, int] = {}
    for index, common in zip(order, shared, strict=True):
        tokens = documents[index]
        if common < len(tokens):
            goes_on_from[count] = int(path[common - 1]) if common else ROOT
        place[tokens] = path = np.append(path[:common], np.arange(count, count + len(tokens) - common))
        sources.append(tokens[common:])
        count += len(tokens) - common
    starts = distinct(ints([*goes_on_from, *(token + 1 for token in goes_on_from.values())]))
    before = ints([goes_on_from.get(start, start - 1) for start in starts.tolist()])
    parents = np.where(before == ROOT, ROOT, starts.searchsorted(before, "right") - 1).tolist()
    row = Row(tuple(np.diff(starts, append=count).tolist()), parents=tuple(parents) if max(parents) != ROOT else ())
    return Fold(row, np.concatenate(sources), place)


def _common_length(a: Ints, b: Ints) -> int:
    differs = (a[: len(b)] != b[: len(a)]).any(axis=1)
    return int(differs.argmax()) if differs.any() else len(differs)


def interleaved_layout(length: int, ranks: int) -> RangeTable:
    """For the unfolded rows, on which only the head runs. Small blocks spread the answers over all ranks."""
    points = split_points(length, ranks * _BLOCKS_A_RANK)
    return RangeTable.of(ranks, np.arange(len(points) - 1) % ranks, points[:-1], points[1:])


def unfold_step(folded: BoundPlan, sequence: str, place: Ints, layout: RangeTable) -> Transfer:
    """Each rank gets the tokens of the trees that its tokens of the rows stand for. place: [rows, tokens]."""
    order = np.argsort(layout.start)
    owner = np.broadcast_to(layout.row[order].repeat((layout.stop - layout.start)[order]), place.shape)
    real = place != PADDING
    wanted = RangeTable.of(layout.rows, owner[real], place[real], place[real] + 1)
    return pieces_of(folded, sequence).fetch_tokens(f"unfold {sequence}", "x", wanted)
