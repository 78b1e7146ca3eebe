"""Under `inputs: local`, the transfer from the ranks that brought the tokens to those that compute them."""

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.reshard import token_transfer
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, ints
from planner.ir.steps import Transfer


def home_layout(shape: Shape) -> RangeTable:
    sizes = ints(shape.homes)
    return RangeTable.of(len(sizes), np.arange(len(sizes)), sizes.cumsum() - sizes, sizes.cumsum())


def moved_sequence(bound: BoundPlan) -> str | None:
    return next((name for name, shape in bound.shapes.items() if shape.homes), None)


def moved_tokens(bound: BoundPlan, sequence: str) -> tuple[Ints, Ints]:
    """How many tokens each rank sends away, and how many it takes in."""
    home, layout = home_layout(bound.shape(sequence)), bound.layout(sequence)
    return (home - layout).sizes(), (layout - home).sizes()


def move_steps(bound: BoundPlan, sequence: str) -> tuple[Transfer, Transfer]:
    """Before the layers, and after them."""
    home, layout = home_layout(bound.shape(sequence)), bound.layout(sequence)
    return token_transfer("move", "move", home, layout), token_transfer("move back", "move", layout, home)
