"""What the whole job's price needs besides attention: the rate of linear layers, the memories, and offload."""

import os

import torch

from runtime.tools.calibrate.stopwatch import Stopwatch

_GIB = 1 << 30


def measure_matmul(watch: Stopwatch, dtype: str) -> float:
    """In TFLOP/s."""
    size = 256 if watch.device.type == "cpu" else 4096
    x = torch.randn(size, size, device=watch.device, dtype=getattr(torch, dtype))
    one, nine = watch([lambda: x @ x, lambda: [x @ x for _ in range(9)]])
    # The difference leaves out the fixed time of a reading, unless noise has eaten it.
    return 2 * size**3 / max((nine - one) / 8, nine / 18) / 1e12


def measure_capacity(watch: Stopwatch, ranks_in_node: int) -> dict[str, float]:
    """The hardware file's keys for the memories. CPU ranks share the host's."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / _GIB
    if watch.device.type == "cpu":
        return {"memory_gib": host / ranks_in_node}
    source = torch.empty(1 << 28, dtype=torch.uint8, device=watch.device)
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    (seconds,) = watch([lambda: pinned.copy_(source, non_blocking=True)])
    total = torch.get_device_module(watch.device).get_device_properties(watch.device).total_memory
    return {"memory_gib": total / _GIB, "host_memory_gib": host, "host_gb_per_s": source.nbytes / seconds / 1e9}
