"""Tables that the host works out and the device reads."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(table: NDArray[Any], device: torch.device) -> Tensor:
    """Copy without waiting for the work that the device has queued. The result may be kept for later passes."""
    with torch.inference_mode(False):
        tensor = torch.from_numpy(table)
        # From pageable memory, even a non-blocking copy may wait.
        pinned = tensor.pin_memory() if device.type in ("cuda", "npu") else tensor
        return pinned.to(device, non_blocking=True)
