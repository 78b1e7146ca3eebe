"""Which kernels run a layer: the fastest that accept it, and that are known to be right on this device."""

import warnings
from dataclasses import replace
from typing import Any, cast

from planner.backend import Compiled
from runtime import kernels as registry
from runtime.attn.self_check import find_fault
from runtime.kernels import KernelChoice
from runtime.kernels.base import Tile, Traits
from runtime.kernels.triton import config as triton

# The self-check's tiles are small, and must still reach a kernel for large ones.
_CHECKED_TILE = 64
_PLAIN_TILE = Tile(0, 1, 0, 1, 0, 0, 0, 0, 0, 0)


class _Choices(dict[tuple[str, Traits], KernelChoice]):
    """For all bindings of a spec, so that a kernel is checked once."""


def select_kernels(compiled: Compiled, traits: Traits) -> KernelChoice:
    """Every rank raises here, before any of them starts a transfer."""
    choices, forced = compiled.plan_state.get(_Choices), compiled.spec.topology.kernel
    if (forced, traits) not in choices:
        if forced not in ("auto", "blockwise") and forced.partition("-")[0] != traits.device.type:
            raise ValueError(
                f"topology.kernel is {forced}, but the tensors are on {traits.device.type}. "
                "Move them, or use `kernel: auto`."
            )
        choices[forced, traits] = _select(forced, traits)
    return choices[forced, traits]


def _select(forced: str, traits: Traits) -> KernelChoice:
    if forced == "blockwise":
        return KernelChoice()
    passed_over: list[str] = []

    def is_right(name: str, alone: KernelChoice) -> bool:
        fault = None if registry.has_passed_hardware_tests(name, traits) else find_fault(alone, traits)
        if fault is not None:
            passed_over.append(f"the {name} kernel failed its self-check")
            warnings.warn(f"The {name} kernel is not used on {traits.device}, because {fault}.", stacklevel=2)
        return fault is None

    if traits.device.type in registry.TRITON_DEVICES and forced != "cuda-flash":
        if refusal := triton.refusal(traits):
            passed_over.append(f"the {triton.NAME} kernel cannot take the layer, as {refusal}")
        elif is_right(triton.NAME, KernelChoice(triton=True)):
            for library in registry.LARGE_TILE_KERNELS:
                eager = replace(cast(Any, library), smallest=_CHECKED_TILE)
                if not library.refusal(traits) and is_right(library.name, KernelChoice(triton=True, large_tiles=eager)):
                    return KernelChoice(triton=True, large_tiles=library)
            return KernelChoice(triton=True)
    vendors = tuple(
        kernel
        for kernel in registry.vendor_kernels(traits.device.type)
        if kernel.refusal(traits, _PLAIN_TILE) or is_right(kernel.name, KernelChoice(vendors=(kernel,)))
    )
    return KernelChoice(vendors=vendors, passed_over=tuple(passed_over))
