"""From a spec's mask, a dense one or slices, to bands."""

from planner.masks.dense import GeneralMask
from planner.masks.slices import Slices

__all__ = ["BoundMask", "GeneralMask", "Slices"]

BoundMask = GeneralMask | Slices
"""A mask that was given to `bind`."""
