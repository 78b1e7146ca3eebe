"""The quantised linear layers of bitsandbytes and torchao.

Most treat each token alone. Some take a scale, or their outlier columns, from the extremes of all tokens. Such a layer
gets this rank's tokens and two more rows: each column's largest and smallest value on any rank. So it finds the
statistics of one device, with its own kernels, for one small all-reduce.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.trees import tensors_in
from runtime.comm.transport import Group
from runtime.wrapper.regions import LocalCall, Region
from runtime.wrapper.stock import class_name, package_of

_TORCHAO_WEIGHTS = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor", "NF4Tensor")
_FLOAT8_TRAINING = "torchao.float8.float8_linear.Float8Linear"
# float8 products take a multiple of this many rows.
_ROWS = 16


def is_tokenwise_weight(module: Any, weight: Any) -> bool:
    """Whether a quantised weight leaves each token's result to that token alone."""
    kind = type(weight).__name__
    if package_of(weight) == "bitsandbytes" and kind == "Int8Params":
        return not (module.state.threshold or weight.requires_grad)
    if package_of(weight) == "torchao" and kind in _TORCHAO_WEIGHTS:
        activations = getattr(weight, "act_quant_kwargs", None)
        return activations is None or type(activations.granularity).__name__ == "PerRow"
    return package_of(weight) == "bitsandbytes" and kind == "Params4bit"


def takes_extremes(module: nn.Module) -> bool:
    """Whether this is a linear layer whose only statistics over the tokens are maxima and minima."""
    name, weight = class_name(module), getattr(module, "weight", None)
    if name == "torch.nn.modules.linear.Linear":
        is_quantized = package_of(weight) == "torchao" and type(weight).__name__ in _TORCHAO_WEIGHTS
        return is_quantized and not is_tokenwise_weight(module, weight)
    is_8_bit = name == "bitsandbytes.nn.modules.Linear8bitLt" and not is_tokenwise_weight(module, weight)
    return is_8_bit or name == _FLOAT8_TRAINING


class ExtremesRegion(Region):
    is_movable = False

    def __init__(self, module: nn.Module) -> None:
        self._scales_gradients = class_name(module) == _FLOAT8_TRAINING

    def run(self, local: LocalCall, call: Forward, args: Args, kwargs: Kwargs) -> object:
        (x,), group = tensors_in(local.values), local.ctx.group
        rows = x.reshape(-1, x.shape[-1])
        local.ctx.monitor.check_in(local.ctx.monitor.where())
        extremes = _extremes(group, rows.detach()[: None if local.placement.count else 0])
        # Two rows of zeros take the extremes of the gradient, and so add nothing to that of the weight.
        spare = 2 + -(len(rows) + 4) % _ROWS
        y = call(F.pad(torch.cat([rows, extremes]), (0, 0, 0, spare)))
        y = _WithoutSpareRows.apply(y, len(rows), group if self._scales_gradients else None)
        return local.results(y.view(*x.shape[:-1], -1), attends=self._scales_gradients)


def _extremes(group: Group, rows: Tensor) -> Tensor:
    """[2, columns]: the largest and the smallest value on any rank, or 0 if that lies beyond."""
    rows = F.pad(rows, (0, 0, 0, 1))
    both = group.all_reduce(torch.stack([rows.amax(0), -rows.amin(0)]).float(), "find the extremes", maximum=True)
    return torch.stack([both[0], -both[1]]).to(rows.dtype)


class _WithoutSpareRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: int, group: Group | None) -> Tensor:
        ctx.spare, ctx.group = len(y) - rows, group
        return y[:rows].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        padded = F.pad(gradient, (0, 0, 0, ctx.spare))
        if ctx.group is not None:
            padded[-1] = _extremes(ctx.group, gradient).abs().amax(0)
            padded[-2] = -padded[-1]  # The two cancel in the gradient of a bias.
        return padded, None, None
