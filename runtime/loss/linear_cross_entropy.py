"""Cross-entropy through an output projection, a chunk of tokens at a time, without the full logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import first_order_only, graph_is_retained
from runtime.comm.dtensor import whole_weight

# In half precision, the rows of the head's gradient that one product makes before they are added in float32.
_VOCABULARY_BLOCK = 8192


@dataclass(frozen=True)
class Projection:
    """A plain linear head. Its loss takes three matrix products, where any other head's takes four."""

    weight: Tensor
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        # Ranks have different numbers of chunks, so a weight that is cut over them is gathered before the first.
        object.__setattr__(self, "weight", whole_weight(self.weight))
        object.__setattr__(self, "bias", None if self.bias is None else whole_weight(self.bias))


Head = Projection | Callable[[Tensor], Tensor] | None
"""What makes logits of `x`. None where `x` is the logits."""


def weighted_loss(x: Tensor, head: Head, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the losses of x [tokens, dim]. With no token it is a 0 that still depends on both."""
    if head is None:
        return _of_logits(x, targets, weights)
    if isinstance(head, Projection):
        loss: Tensor = _ProjectedLoss.apply(x, head.weight, head.bias, targets, weights, torch.is_grad_enabled())
        return loss
    chunks = zip(*(tensor.split(chunk_size(x)) for tensor in (x, targets, weights)), strict=True)
    losses = [
        checkpoint(lambda part, *rest: _of_logits(head(part), *rest), *chunk, use_reentrant=False) for chunk in chunks
    ]
    return torch.stack(losses).sum()


def chunk_size(x: Tensor) -> int:
    return 256 if x.device.type == "cpu" else 2048


def _of_logits(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.to(accum_dtype(logits.dtype)), targets, reduction="none")
    return (losses * weights.to(losses.dtype)).sum()


class _ProjectedLoss(torch.autograd.Function):
    """The gradients are taken in forward, while each chunk's logits exist. Backward only scales them, in place.

    torch's `linear_cross_entropy` needs torch 2.13, and takes a weight for each token only by making the logits twice.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, weights: Tensor, training: bool
    ) -> Tensor:
        device, dtype = x.device.type, x.dtype
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        elif weight.dtype != dtype:
            raise ValueError(f"x is {dtype} but weight is {weight.dtype}. Give them one dtype, or use autocast.")
        dx, dweight, dbias = (
            torch.zeros_like(tensor, dtype=accum_dtype(dtype)) if tensor is not None and training and needed else None
            for tensor, needed in zip((x, weight, bias), ctx.needs_input_grad, strict=False)
        )
        weight, bias, weights = (
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
            weights.to(accum_dtype(dtype)),
        )
        total = x.new_zeros((), dtype=accum_dtype(dtype))
        # All chunks share two buffers, since a CPU pays for each page of a fresh one.
        size = (min(chunk_size(x), len(x)), len(weight))
        buffers = (x.new_empty(size, dtype=dtype), x.new_empty(size, dtype=accum_dtype(dtype)))
        with torch.autocast(device, enabled=False):
            for start in range(0, len(x), chunk_size(x)):
                rows = slice(start, start + chunk_size(x))
                part, wanted, share = x[rows].to(dtype), targets[rows, None], weights[rows, None]
                logits, log_probs = (buffer[: len(part)] for buffer in buffers)
                if bias is None:
                    torch.mm(part, weight.T, out=logits)
                else:
                    torch.addmm(bias, part, weight.T, out=logits)
                torch.log_softmax(logits, -1, dtype=log_probs.dtype, out=log_probs)
                total -= (log_probs.gather(1, wanted) * share).sum()
                if dx is None and dweight is None and dbias is None:
                    continue
                probs = log_probs.exp_()
                dlogits = probs.scatter_(1, wanted, probs.gather(1, wanted) - 1).mul_(share)
                dlogits = dlogits if dlogits.dtype == dtype else logits.copy_(dlogits)
                if dx is not None:
                    dx[rows] = dlogits @ weight
                if dweight is not None and dweight.dtype == dtype:
                    dweight.addmm_(dlogits.T, part)
                elif dweight is not None:
                    blocks = (each.split(_VOCABULARY_BLOCK) for each in (dweight, dlogits.T))
                    for block, of_block in zip(*blocks, strict=True):
                        block.add_(of_block @ part)
                if dbias is not None:
                    dbias += dlogits.sum(0, dtype=dbias.dtype)
        ctx.save_for_backward(dx, dweight, dbias)
        return total

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale = Tensor.mul if graph_is_retained() else Tensor.mul_
        return *(None if part is None else scale(part, gradient) for part in ctx.saved_tensors), None, None, None
