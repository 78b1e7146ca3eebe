"""Move a batch's integers between host and device, with at most one wait for the device."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from runtime.base.upload import upload

Key = TypeVar("Key")


def read_back(values: Mapping[Key, Any]) -> dict[Key, Any]:
    """Copy all the tensors among `values` to the host in one transfer.

    Each read of a device makes the host wait for all the work that it has queued, whatever the size of the read.

    Returns:
        The same keys. A device tensor is replaced by a detached host copy, and any other value is left as it is.
    """
    remote = {key: x for key, x in values.items() if isinstance(x, Tensor) and x.device.type != "cpu"}
    if not remote:
        return dict(values)
    # The widest dtype goes first, so that each tensor starts at a multiple of its element size.
    keys = sorted(remote, key=lambda key: -remote[key].element_size())
    device = remote[keys[0]].device
    flat = [remote[key].detach().clone(memory_format=torch.contiguous_format).view(-1) for key in keys]
    parts = torch.cat([x.view(torch.uint8).to(device) for x in flat]).cpu().split([x.nbytes for x in flat])
    copies = {key: part.view(remote[key].dtype).view(remote[key].shape) for key, part in zip(keys, parts, strict=True)}
    return {**values, **copies}


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)` for a tensor without a gradient, which does not wait for the device where `x` is on the host."""
    if x.device.type != "cpu" or device.type == "cpu" or x.dtype == torch.bfloat16:
        return x.to(device)
    return upload(x.contiguous().numpy(), device)


def select_rows(x: Tensor, wanted: Tensor) -> Tensor:
    """`x[wanted]` for a bool mask on the host, over the leading dims of `x`. A mask on the device would be read."""
    rows = x.reshape(wanted.numel(), *x.shape[wanted.ndim :])
    return rows if wanted.all() else rows.index_select(0, to_device(wanted.flatten().nonzero()[:, 0], x.device))


def first_and_copies(keys: Tensor) -> tuple[Tensor, Tensor]:
    """For host keys, the index of the first of each distinct one, and for each key its place among those."""
    _, first, copies = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(copies)
