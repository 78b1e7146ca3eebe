"""Compile a context-parallel spec into a plan. Only the names in `__all__` are public."""

from planner.errors import SpecError
from planner.masks.slices import slices
from planner.plan import Plan, compile

__version__ = "0.1.0"

__all__ = ["Plan", "SpecError", "compile", "slices"]
