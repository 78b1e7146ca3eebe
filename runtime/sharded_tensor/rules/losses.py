"""The negative log-likelihood, through which cross-entropy never gathers its logits."""

from typing import Any

from runtime.base.torch_internals import Operator, op_schema
from runtime.sharded_tensor.registry import rule
from runtime.sharded_tensor.rules.indexing import check_indices
from runtime.sharded_tensor.tensor import local_part, split, split_dim, summed, whole

_NONE, _MEAN, _SUM = range(3)


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def nll_loss(op: Operator, *args: Any) -> object:
    backward = op_schema(op).name.endswith("backward")
    x, target, weight, reduction, ignored, *total_weight = args[backward:]
    if split_dim(x) in (None, 1) or x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        return NotImplemented
    dim, placement, context = max(x.axis - 1, 0), x.placement, x.context
    if not backward:
        check_indices(context.monitor, target, 0, x.shape[1], "the vocabulary", ignored)
    operands = (x.local.contiguous(), local_part(target, dim, placement).contiguous(), whole(weight))
    if backward:
        grad = local_part(args[0], dim, placement) if reduction == _NONE else whole(args[0])
        return split(context, op(grad, *operands, reduction, ignored, whole(total_weight[0])), x.axis, placement)
    loss, count = op(*operands, reduction and _SUM, ignored)
    if reduction == _NONE:
        return split(context, loss, dim, placement), count
    loss, count = whole(summed(context, loss)), whole(summed(context, count))
    loss = loss / count if reduction == _MEAN else loss
    if reduction == _MEAN and not context.monitor.finished:
        context.monitor.mean_losses.append((loss, count))
    return loss, count
