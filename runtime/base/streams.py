"""The side streams on which gradients and offloaded activations travel beside the computation."""

from functools import cache
from typing import Literal

import torch


@cache
def side_stream(device: torch.device, purpose: Literal["gradients", "offload"]) -> torch.Stream:
    """The same stream at each call.

    torch deals streams in rotation from a pool of 32, so a new one for each step would now and then be one that a
    communicator uses, and the allocator would cache blocks on all of them.
    """
    return torch.Stream(device)
