"""Ascend's fused merge of two partial attention outputs."""

import torch
from torch import Tensor

DEVICE_TYPE = "npu"
DTYPES = (torch.float32,)
_WIDTHS = range(8, 513, 8)
# Nothing says what the op makes of -inf, so it gets these instead. No real log-sum-exp is as low, since a bias below
# -1e30 counts as a mask. They differ so that the running output stays as it is where neither side has seen a key.
_RUNNING_FLOOR, _NEW_FLOOR = -2e30, -3e30


def takes(running: Tensor, new: Tensor) -> bool:
    """Whether this torch_npu has the op, and the op takes these two outputs."""
    if running.device.type != DEVICE_TYPE or running.shape != new.shape or not running.numel():
        return False
    return running.dtype in DTYPES and running.shape[-1] in _WIDTHS and hasattr(torch.ops.npu, "npu_attention_update")


def merged_output(running: Tensor, running_lse: Tensor, new: Tensor, new_lse: Tensor) -> Tensor:
    """The output over the keys of both. Outputs are [..., value_dim], and log-sum-exps [..., 1]."""
    lses = [running_lse.clamp(min=_RUNNING_FLOOR).flatten(), new_lse.clamp(min=_NEW_FLOOR).flatten()]
    outs = [out.to(running.dtype).reshape(-1, running.shape[-1]) for out in (running, new)]
    # Type 1 would return the log-sum-exp too, but torch-npu 2.7.1 has only type 0.
    merged: Tensor = torch.ops.npu.npu_attention_update(lses, outs, 0)[0]
    return merged.view(running.shape)
