"""The choice of a kernel for each tile."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.kernels.base import Kernel, Tile, Tiles, Traits
from runtime.kernels.blockwise import BlockwiseKernel
from runtime.kernels.cpu.kernel import CpuKernel
from runtime.kernels.device.cuda_efficient import EfficientKernel
from runtime.kernels.device.cuda_flash import FlashKernel
from runtime.kernels.device.npu import NpuKernel

_FALLBACK = BlockwiseKernel()
# For each type of device, its fused kernels, best first.
_FUSED: dict[str, tuple[Kernel, ...]] = {
    "cpu": (CpuKernel(),),
    "cuda": (FlashKernel(), EfficientKernel()),
    "npu": (NpuKernel(),),
}


@dataclass
class _KernelLog:
    """For each layer type, the kernels that have run and why."""

    used: dict[str, dict[str, str]] = field(default_factory=dict)


def kernels_used(plan: Plan) -> dict[str, dict[str, str]]:
    """For each layer type, the kernels that have run on this rank under the plan, and why."""
    used = compiled_of(plan).plan_state.get(_KernelLog).used
    return {name: dict(kernels) for name, kernels in used.items()}


def check_device(forced: str, traits: Traits) -> None:
    """Every rank raises here, before any of them starts a transfer."""
    if forced not in ("auto", _FALLBACK.name, traits.device.type):
        raise ValueError(
            f"topology.kernel is {forced}, but the tensors are on {traits.device.type}. "
            "Move them, or use `kernel: auto`."
        )


def assign(compiled: Compiled, name: str, traits: Traits, tiles: list[Tile]) -> list[tuple[Kernel, Tiles]]:
    """Give each tile to the first kernel that can take it. A fall back is reported once for a spec."""
    forced = compiled.spec.topology.kernel
    groups: dict[Kernel, list[Tile]] = defaultdict(list)
    used = compiled.plan_state.get(_KernelLog).used.setdefault(name, {})
    for tile in tiles:
        kernel, why = _choose(forced, traits, tile)
        groups[kernel].append(tile)
        if kernel.name not in used and kernel is _FALLBACK and forced != _FALLBACK.name:
            warnings.warn(f"attention.{name} runs on the slower blockwise kernel: {why}.", stacklevel=2)
        used[kernel.name] = why
    return [(kernel, Tiles(own)) for kernel, own in groups.items()]


def _choose(forced: str, traits: Traits, tile: Tile) -> tuple[Kernel, str]:
    if forced == _FALLBACK.name:
        return _FALLBACK, "topology.kernel asks for it"
    refusals: list[str] = []
    for kernel in _FUSED.get(traits.device.type, ()):
        refusal = kernel.refusal(traits, tile)
        if refusal is None:
            return kernel, "; ".join(refusals) or f"it is the fused kernel for {traits.device.type}"
        refusals.append(f"the {kernel.name} kernel cannot take the tile, as {refusal}")
    return _FALLBACK, "; ".join(refusals) or f"there is no fused kernel for {traits.device.type}"
