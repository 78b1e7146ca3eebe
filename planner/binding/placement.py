"""Which layout a sequence of a bound spec gets, given the kinds of attention that run on it."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import TYPE_CHECKING

import numpy as np

from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable, ints
from planner.layouts.balanced import Demand, balanced_layout, near_readers
from planner.layouts.by_document import team_layout, tower_layout
from planner.layouts.named import named_layout
from planner.spec.resolve import cp_of

if TYPE_CHECKING:
    from planner.binding.bound_plan import Compiled


def place(compiled: "Compiled", sequence: str) -> RangeTable:
    shape, own, cp = compiled.shape(sequence), compiled.spec.sequences[sequence], compiled.spec.topology.cp
    if cp_of(compiled.spec, sequence) < cp:
        return _in_teams(compiled, sequence)
    if own.layout == "balanced":
        return _balanced(compiled, sequence)
    return named_layout(own.layout, shape, cp, own.ulysses or 1)


def _balanced(compiled: "Compiled", sequence: str) -> RangeTable:
    """Even over the groups that exchange heads, or over single ranks if a kind of layer exchanges none."""
    cp, shape, sequences_of = compiled.spec.topology.cp, compiled.shape(sequence), compiled.sequences_of
    bound = [name for name in compiled.spec.attention if set(sequences_of(name)) <= compiled.shapes.keys()]
    split = [name for name in bound if compiled.degree(name) < cp]
    asking, reading = ([name for name in split if sequences_of(name)[side] == sequence] for side in (0, 1))
    degree = gcd(cp, *map(compiled.degree, asking or reading))
    if asking or not reading:
        demands = [_demand(compiled, name) for name in asking]
        return _balancer(compiled, sequence)(shape, demands, cp // degree).deal(degree)
    work = [_demand(compiled, name).mask.dealt(compiled.layout(sequences_of(name)[0])) for name in reading]
    needs = Bands.concat(work).keys(cp).joined(np.arange(cp) // degree, cp // degree)
    return near_readers(shape.length, needs).deal(degree)


def _balancer(compiled: "Compiled", sequence: str) -> Callable[[Shape, list[Demand], int], RangeTable]:
    """A tower is one of several sequences, whose documents see all of themselves and meet no other sequence."""
    spec = compiled.spec
    kinds = [name for name in spec.attention if sequence in compiled.sequences_of(name)]
    alone = all(len(set(compiled.sequences_of(name))) == 1 for name in kinds)
    if len(spec.sequences) > 1 and alone and {spec.attention[name].mask for name in kinds} == {"full"}:
        return partial(tower_layout, width=compiled.width(sequence))
    return balanced_layout


def _in_teams(compiled: "Compiled", sequence: str) -> RangeTable:
    own, size = compiled.spec.sequences[sequence], cp_of(compiled.spec, sequence)
    kinds = [name for name in compiled.spec.attention if compiled.sequences_of(name)[0] == sequence]

    def lay_out(shape: Shape, demands: list[Demand]) -> RangeTable:
        if own.layout != "balanced":
            return named_layout(own.layout, shape, size, own.ulysses or 1)
        split = [demand for name, demand in zip(kinds, demands, strict=True) if compiled.degree(name) < size]
        degree = gcd(size, *map(compiled.degree, kinds))
        return _balancer(compiled, sequence)(shape, split, size // degree).deal(degree)

    teams, demands = compiled.spec.topology.cp // size, [_demand(compiled, name) for name in kinds]
    width = compiled.width(sequence)
    return team_layout(compiled.shape(sequence), demands, width=width, teams=teams, size=size, lay_out=lay_out)


def _demand(compiled: "Compiled", name: str) -> Demand:
    layer, mask = compiled.spec.attention[name], compiled.spec_mask(name)
    if name in compiled.masks:
        lengths = (ints([compiled.shape(sequence).length]) for sequence in compiled.sequences_of(name))
        mask = mask.intersect(compiled.masks[name].lower(*lengths))
    return Demand.of(layer, mask, rows=compiled.batch or 1, general=name in compiled.masks)
