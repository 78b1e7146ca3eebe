"""The kernels for each type of device, and which of them takes each tile."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.kernels.base import Kernel, Tile, Tiles, Traits
from runtime.kernels.blockwise import BlockwiseKernel
from runtime.kernels.choice import KernelChoice
from runtime.kernels.cpu.kernel import CpuKernel
from runtime.kernels.device.cuda_efficient import EfficientKernel
from runtime.kernels.device.cuda_flash import FlashKernel
from runtime.kernels.device.npu import NpuKernel

_FALLBACK = BlockwiseKernel()
# For each type of device, its vendor's fused kernels, best first.
_FUSED: dict[str, tuple[Kernel, ...]] = {
    "cpu": (CpuKernel(),),
    "cuda": (FlashKernel(), EfficientKernel()),
    "npu": (NpuKernel(),),
}
TRITON_DEVICES = ("cuda",)
# The compute capabilities on which a kernel has passed tests/runtime/kernels/device/test_hardware.py.
_PASSED_ON_CUDA = {"cuda-flash": [(9, 0)], "cuda-efficient": [(9, 0)]}


@dataclass
class _KernelLog:
    """For each layer type, the kernels that have run and why."""

    used: dict[str, dict[str, str]] = field(default_factory=dict)


def kernels_used(plan: Plan) -> dict[str, dict[str, str]]:
    """Report which attention kernels have run on this rank under a plan, and why.

    Not collective.

    Args:
        plan: The plan, or any binding of it.

    Returns:
        For each layer type, the name of each kernel with the reason for its choice, such as the rates
        that were measured on this device. Empty before the first call.

    Raises:
        TypeError: `plan` is not a plan.

    Example:
        >>> runtime.kernels_used(plan)
        {'decoder': {'cpu': 'it is the only candidate, at 0.071 TFLOP/s forward and 0.058 backward'}}
    """
    used = compiled_of(plan).plan_state.get(_KernelLog).used
    return {name: dict(kernels) for name, kernels in used.items()}


def record_use(compiled: Compiled, name: str, kernel: str, why: str) -> None:
    """A fall back to the blockwise kernel is reported once for a spec."""
    used = compiled.plan_state.get(_KernelLog).used.setdefault(name, {})
    if kernel not in used and kernel == _FALLBACK.name != compiled.spec.topology.kernel:
        warnings.warn(f"attention.{name} runs on the slower blockwise kernel: {why}.", stacklevel=2)
    used[kernel] = why


def vendor_kernels(device_type: str) -> tuple[Kernel, ...]:
    return _FUSED.get(device_type, ())


def has_passed_hardware_tests(kernel: str, traits: Traits) -> bool:
    """CI tests the CPU. `activate_flash_attention_impl` puts another kernel behind torch's flash op."""
    if traits.device.type != "cuda":
        return traits.device.type in ("cpu", "meta")
    return traits.capability in _PASSED_ON_CUDA.get(kernel, ()) and not (kernel == "cuda-flash" and traits.flash_impl)


def assign(
    compiled: Compiled, name: str, kernels: KernelChoice, traits: Traits, tiles: list[Tile]
) -> list[tuple[Kernel, Tiles]]:
    """Give each tile to the first vendor's kernel that can take it."""
    groups: dict[Kernel, list[Tile]] = defaultdict(list)
    reasons: dict[Kernel, str] = {}
    for tile in tiles:
        kernel, reasons_for_it = _choose(compiled.spec.topology.kernel, kernels, traits, tile)
        groups[kernel].append(tile)
        reasons[kernel] = reasons_for_it
    for kernel, why in reasons.items():
        record_use(compiled, name, kernel.name, why)
    return [(kernel, Tiles(group)) for kernel, group in groups.items()]


def _choose(forced: str, kernels: KernelChoice, traits: Traits, tile: Tile) -> tuple[Kernel, str]:
    if forced == _FALLBACK.name:
        return _FALLBACK, "topology.kernel asks for it"
    refusals: list[str] = []
    for kernel in kernels.vendors:
        refusal = kernel.refusal(traits, tile)
        if refusal is None:
            return kernel, "; ".join([*refusals, kernels.why(kernel.name)])
        refusals.append(f"the {kernel.name} kernel cannot take the tile, as {refusal}")
    return _FALLBACK, "; ".join(
        [*kernels.passed_over, *refusals]
    ) or f"there is no fused kernel for {traits.device.type}"
