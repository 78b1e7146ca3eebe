"""Time attention on one rank's own tokens under several masks, and fit the kernel's figures to the times."""

from itertools import combinations
from typing import Any

import numpy as np
import torch

import planner
from planner.backend import Floats, Heads, Work, compiled_of, ints, pair_flops
from runtime.attn.api import attention
from runtime.attn.selection import Selection
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice
from runtime.kernels.libraries.cudnn import Cudnn
from runtime.tools.calibrate.stopwatch import Stopwatch

_HEADS, _KV_HEADS = 8, 2
# The length is doubled until full attention's forward takes this long, or would need too much memory.
_LONG_ENOUGH, _LONGEST = 0.01, 1 << 15
_LAUNCHES = 100


class _Case:
    def __init__(self, device: torch.device, dtype: str, documents: list[int], head_dim: int, **mask: Any) -> None:
        layer = {"heads": _HEADS, "kv_heads": _KV_HEADS, "head_dim": head_dim, **mask}
        spec = {"topology": {"cp": 1}, "sequences": {"text": {"documents": documents}}, "attention": {"case": layer}}
        self._plan, self.sizes = planner.compile(spec), Heads(_HEADS, _KV_HEADS, head_dim, head_dim)
        shapes = [(1, sum(documents), heads, head_dim) for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)]
        *self._operands, self._dout = (
            torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True) for shape in shapes
        )

    def forward(self) -> None:
        self._out = attention(self._plan, *self._operands, order="bshd")

    def backward(self) -> None:
        torch.autograd.grad(self._out, self._operands, self._dout)

    def work(self, strip: int | None, library_tile: int | None) -> Work:
        compiled = compiled_of(self._plan)
        mask, packed = compiled.schedule("case").mask, compiled.is_packed("case")
        heads = ints([_HEADS]), ints([_KV_HEADS])
        return Work.of(mask, *heads, rows=1, strip=strip, library_tile=library_tile, packed=packed)


def measure_memory(watch: Stopwatch) -> float:
    """A sum in place reads two tensors and writes one."""
    size = 1 << (22 if watch.device.type == "cpu" else 26)
    total, part = (torch.zeros(size, device=watch.device) for _ in range(2))
    return 3 * total.nbytes / watch([lambda: total.add_(part)])[0] / 1e9


def measure_launch(watch: Stopwatch) -> float:
    """The microseconds that the host takes to queue a kernel that has next to nothing to do."""
    one = torch.zeros(1, device=watch.device)
    return watch([lambda: [one.add_(1) for _ in range(_LAUNCHES)]])[0] / _LAUNCHES * 1e6


def measure_kernel(
    watch: Stopwatch, dtype: str, *, strip: int | None, memory_gb_per_s: float
) -> tuple[dict[str, Any], float]:
    """The speeds of forward and backward, and the microseconds of a step."""
    n = 256
    while n < _LONGEST and watch([_Case(watch.device, dtype, [n], 64, mask="full").forward], 3)[0] < _LONG_ENOUGH:
        n *= 2
    cases = [
        _Case(watch.device, dtype, documents, head_dim, **mask)
        for head_dim in (64, 128)
        for documents, mask in (
            ([8], {"mask": "full"}),
            ([16] * 64, {"mask": "full"}),
            ([n], {"mask": "full"}),
            ([2 * n], {"mask": "causal"}),
            ([2 * n], {"window": n // 4}),
            ([n // 2, n // 4, n // 8, n // 8] * 2, {"mask": "causal"}),
        )
    ]
    times = np.array(watch([action for case in cases for action in (case.forward, case.backward)])).reshape(-1, 2)
    kernels = Selection(Traits.plain(watch.device, getattr(torch, dtype), 128)).choose()
    on_triton, library_tile = kernels.triton, _library_tile(kernels)
    speeds: dict[str, Any] = {"library_tile": library_tile} if library_tile else {}
    fixed, item = 0.0, getattr(torch, dtype).itemsize
    for name, backward in (("forward", False), ("backward", True)):
        terms, copies = [], []
        for case in cases:
            work, flops = case.work(strip, library_tile), pair_flops(case.sizes, backward=backward)
            calls = work.launches(backward=backward, triton=True) if on_triton else work.calls
            terms.append(np.concatenate([work.pairs * flops, work.pairs, work.diagonal * flops, calls, [1]]))
            if on_triton:  # What a product costs on top where the tile is not a large one.
                terms[-1] = np.append(terms[-1], work.pairs * flops * (1 - work.large))
            moved = work.moved_bytes(case.sizes, item, backward=backward, triton=on_triton)
            copies.append(moved[0] / (memory_gb_per_s * 1e9))
        prices = fit(np.array(terms), times[:, int(backward)], np.array(copies))
        flop, pair, diagonal, call, constant, *ragged = prices.tolist()
        speeds[name] = {
            "tflops": 1e-12 / flop,
            "call_us": call * 1e6,
            "softmax_flops": pair / flop,
            "diagonal_keys": diagonal / flop,
        }
        if ragged:
            speeds[name]["ragged_tflops"] = 1e-12 / (flop + ragged[0])
        fixed += constant
    # Forward has an attend step and a merge, and backward an attend step.
    return speeds, fixed / 3 * 1e6


def _library_tile(kernels: KernelChoice) -> int | None:
    """The shortest side that this device gives to a variable-length call. Backward has most of the work."""
    sides = [route.smallest for route in kernels.backward if any(not isinstance(x, Cudnn) for x in route.libraries)]
    return min(sides, default=None)


def fit(terms: Floats, times: Floats, known: Floats) -> Floats:
    """The prices, none negative and the first positive, that give the times the least relative squared error.

    known: a part of each time that needs no price.
    """
    scaled, wanted, count = terms / times[:, None], np.maximum(1 - known / times, 0.1), terms.shape[1]
    units = np.abs(scaled).max(axis=0)
    fits = []
    for chosen in ([0, *others] for size in range(count) for others in combinations(range(1, count), size)):
        prices = np.zeros(count)
        prices[chosen] = np.linalg.lstsq((scaled / units)[:, chosen], wanted)[0] / units[chosen]
        if prices[0] > 0 and (prices >= 0).all():
            fits.append(prices)
    return min(fits, key=lambda prices: float(((scaled @ prices - wanted) ** 2).sum()))
