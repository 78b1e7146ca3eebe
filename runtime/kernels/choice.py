"""The kernels that a device has picked for a layer."""

from dataclasses import dataclass
from typing import NamedTuple

from runtime.kernels.base import Kernel
from runtime.kernels.libraries.base import Library
from runtime.kernels.triton.config import Configs


class Route(NamedTuple):
    """Where a pass of a Triton program sends the tiles whose side is at least `smallest`.

    libraries: those that beat our own kernels there, the fastest first. configs: for the tiles that they leave.
    """

    smallest: int
    libraries: tuple[Library, ...]
    configs: Configs


@dataclass(frozen=True, eq=False)
class KernelChoice:
    """Without any kernel, a layer runs on the blockwise one.

    forward, backward: the routes of a Triton program, from the largest tiles down to those of side 1.
    vendors: otherwise, each tile goes to the first of these that takes it.
    reasons: why each kernel was picked, by its name. passed_over: why others are missing.
    in_trial: the same shapes will come again, even if they are those of a pack.
    """

    forward: tuple[Route, ...] = ()
    backward: tuple[Route, ...] = ()
    vendors: tuple[Kernel, ...] = ()
    reasons: tuple[tuple[str, str], ...] = ()
    passed_over: tuple[str, ...] = ()
    in_trial: bool = False

    @property
    def triton(self) -> bool:
        return bool(self.forward)

    def why(self, kernel: str) -> str:
        return "; ".join([*(reason for name, reason in self.reasons if name == kernel), *self.passed_over])


def route_for(routes: tuple[Route, ...], side: float) -> Route:
    return next(route for route in routes if route.smallest <= side)
