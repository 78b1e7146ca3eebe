"""Each piece of a mixer's layer gets all that comes before it on its path. The paths are read from the shape again."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.mixers import halo_of, mixer_pieces, mixer_steps, states_of
from planner.errors import VerificationError
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, expand, ints
from planner.ir.steps import Transfer
from planner.schedule.passes import Pass
from planner.schedule.pieces import NOWHERE, Pieces
from planner.spec.schema import Mixer
from planner.verify.tables import Tables
from planner.verify.transfers import check_transfers


def check_mixer(bound: BoundPlan, name: str) -> None:
    mixer, steps = bound.spec.mixers[name], [step.transfer for step in mixer_steps(bound, name)]
    sequence = str(mixer.sequence)
    pieces, shape = mixer_pieces(bound, name), bound.shape(sequence)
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
    if mixer.kind == "compressed_attention":
        _check_compression(mixer, steps, pieces, shape)
        return
    for piece, ancestor in () if mixer.kind in ("convolution", "mamba") else _generations(pieces):
        reader = pieces.rank[piece]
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


def _generations(pieces: Pieces) -> Iterator[tuple[Ints, Ints]]:
    """The pieces that have a parent, with it. Then those that have a grandparent, and so on."""
    piece, ancestor = np.arange(len(pieces.rank)), pieces.tree.parent
    while (ancestor != NOWHERE).any():
        piece, ancestor = piece[ancestor != NOWHERE], ancestor[ancestor != NOWHERE]
        yield piece, ancestor
        ancestor = pieces.tree.parent[ancestor]


def _check_compression(mixer: Mixer, steps: list[Transfer], pieces: Pieces, shape: Shape) -> None:
    start, stop, rank = pieces.tree.start, pieces.tree.stop, pieces.rank
    windows, halos, pooled = (
        [step for step in steps if step.tensors == (name,)] for name in ("window", "group halo", "pooled token")
    )
    is_real = np.ones((pieces.rows, shape.length), bool)
    for index, row in enumerate(shape.rows):
        for low, high in (*row.padding, *row.unseen):
            is_real[index, low:high] = False
    if not _has_latest(windows, pieces, np.arange(is_real.size), np.full(len(rank), (mixer.window or 1) - 1)):
        _fail("a piece lacks a token of its window")
    if not (rate := mixer.compress_rate):
        return
    real, before = np.flatnonzero(is_real), np.zeros_like(rank)
    sizes = real.searchsorted(stop) - real.searchsorted(start)
    for piece, ancestor in _generations(pieces):
        before[piece] += sizes[ancestor]
    count = (before % rate + sizes) // rate
    if not _has_latest(halos, pieces, real, (before % rate + (mixer.compress_width or 0) - rate) * (count > 0)):
        _fail("a piece lacks a token of a group that ends in it")
    first, own = np.cumsum(count) - count, np.arange(len(rank))
    made = RangeTable.of(pieces.ranks, rank, first, first + count)
    if not all(step.source.table().same(made) for step in pooled):
        _fail("a group is not pooled by the rank that holds its last token")
    for piece, giver in ((own, own), *_generations(pieces)):
        piece, giver = piece[count[giver] > 0], giver[count[giver] > 0]
        if not all(_gets(step, rank[piece], first[giver], count[giver]) for step in pooled):
            _fail("a piece lacks a pooled token of its document")


def _has_latest(steps: list[Transfer], pieces: Pieces, counted: Ints, wanted: Ints) -> bool:
    """Whether each piece gets its own tokens, and the `wanted` last of the `counted` ones before it on its path."""
    start, stop = pieces.tree.start, pieces.tree.stop
    low, high, left = counted.searchsorted(start), counted.searchsorted(stop), wanted.copy()
    needs = [(pieces.rank, start, stop - start)]
    for piece, ancestor in _generations(pieces):
        taken = np.minimum(left[piece], (high - low)[ancestor])
        left[piece] -= taken
        which, index = expand(high[ancestor] - taken, high[ancestor])
        needs.append((pieces.rank[piece[which]], counted[index], np.ones_like(index)))
    return all(_gets(step, *need) for step in steps for need in needs)


def _gets(step: Transfer, ranks: Ints, start: Ints, length: Ints) -> bool:
    return bool(step.target.table().holds(ranks, start, start + length).all())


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
