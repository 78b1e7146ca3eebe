"""Each piece of a mixer's layer gets all that comes before it on its path. The paths are read from the shape again."""

from typing import NoReturn

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.mixers import halo_of, mixer_steps, pieces_of, states_of
from planner.errors import VerificationError
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, ints
from planner.ir.steps import Transfer
from planner.schedule.passes import Pass
from planner.schedule.pieces import NOWHERE, Pieces
from planner.verify.tables import Tables
from planner.verify.transfers import check_transfers


def check_mixer(bound: BoundPlan, name: str) -> None:
    mixer, steps = bound.spec.mixers[name], [step.transfer for step in mixer_steps(bound, name)]
    sequence = str(mixer.sequence)
    pieces, shape = pieces_of(bound, sequence), bound.shape(sequence)
    adjoints = [step.adjoint(f"{step.name} backward", step.tensors, "add") for step in steps]
    check_transfers(Pass((*steps, *adjoints), (), ()), Tables(pieces.ranks))
    _check_pieces(pieces, bound.layout(sequence), shape)
    if mixer.conv_width:
        halo, position = halo_of(bound, sequence, mixer.conv_width), pieces.tree.start
        for column in halo.before.T[::-1]:
            position = _token_before(shape, position)
            real = position != NOWHERE
            if not (np.array_equal(column, position) and _has(halo.fetch, pieces.rank[real], position[real], 1)):
                _fail("a piece lacks a token of its halo")
    # From each piece up to its root, one ancestor at a time.
    reader, ancestor = pieces.rank, pieces.tree.parent
    while mixer.kind not in ("convolution", "mamba") and (ancestor != NOWHERE).any():
        reader, ancestor = reader[ancestor != NOWHERE], ancestor[ancestor != NOWHERE]
        if mixer.kind == "sparse_attention":
            start, stop = pieces.tree.start[ancestor], pieces.tree.stop[ancestor]
            if not all(_has(step, reader, start, stop - start) for step in steps):
                _fail("a piece lacks an earlier token of its document")
        else:
            states = states_of(bound, sequence)
            number = states.number[ancestor]
            owned = states.fetch.source.table().holds(pieces.rank[ancestor], number, number + 1).all()
            if not (owned and _has(states.fetch, reader, number, 1)):
                _fail("a piece lacks the state of an earlier piece of its document")
        ancestor = pieces.tree.parent[ancestor]


def _check_pieces(pieces: Pieces, layout: RangeTable, shape: Shape) -> None:
    start, stop, parent, _ = pieces.tree
    firsts = [row * shape.length + np.cumsum([0, *shape.rows[row].documents[:-1]]) for row in range(pieces.rows)]
    if not layout.holds(pieces.rank, start % shape.length, (stop - 1) % shape.length + 1).all():
        _fail("a piece is not on the rank that holds its tokens")
    if not np.isin(np.concatenate(firsts), start).all():
        _fail("a piece crosses into another document")
    if not np.array_equal(np.where(parent == NOWHERE, NOWHERE, stop[parent] - 1), _token_before(shape, start)):
        _fail("a piece continues the wrong piece")


def _token_before(shape: Shape, positions: Ints) -> Ints:
    jumps = {NOWHERE: NOWHERE}
    for index in range(int(positions.max()) // shape.length + 1):
        row, base = shape.rows[index], index * shape.length
        ends, padding = np.cumsum(row.documents).tolist(), {stop: start for start, stop in row.padding}
        for end, size, parent in zip(ends, row.documents, row.parents or [NOWHERE] * len(ends), strict=True):
            last = NOWHERE if parent == NOWHERE else base + padding.get(ends[parent], ends[parent]) - 1
            jumps[base + end - size] = last
    return ints([jumps.get(position, position - 1) for position in positions.tolist()])


def _has(step: Transfer, ranks: Ints, start: Ints, length: Ints | int) -> bool:
    return bool((step.source.table() | step.target.table()).holds(ranks, start, start + length).all())


def _fail(text: str) -> NoReturn:
    raise VerificationError(f"{text.capitalize()}.")
