"""Cross-entropy of logits whose vocabulary is cut over the tensor-parallel ranks, as Megatron's are."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.comm.transport import Group


class VocabShard(NamedTuple):
    """This rank's classes begin at `start`. classes: those of the whole group."""

    group: Group
    start: int
    classes: int

    @classmethod
    def of(cls, group: Group, width: int) -> "VocabShard":
        """Collective. The shards lie in the order of the ranks, and may differ in width."""
        widths = [each for (each,) in group.all_gather([width])]
        if not all(widths):
            raise ValueError(f"The tensor-parallel ranks hold {widths} classes. Each needs at least one.")
        return cls(group, sum(widths[: group.index]), sum(widths))

    def weighted_loss(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the losses of logits [tokens, this rank's classes]. Two numbers a token travel.

        Every rank gets the whole loss, and backward gives it the gradient of its own logits with no traffic.
        """
        logits, index = logits.to(accum_dtype(logits.dtype)), targets - self.start
        is_here = (index >= 0) & (index < logits.shape[1])
        picked = logits.gather(1, torch.where(is_here, index, 0)[:, None])[:, 0]
        local = torch.stack([logits.logsumexp(1), torch.where(is_here, picked, 0)])
        table = local.new_zeros(self.group.size, *local.shape)
        table[self.group.index] = local.detach()
        # The ranks have the same targets, so all skip this alike.
        table = self.group.all_reduce(table) if len(targets) else table
        table[self.group.index] = local
        losses = table[:, 0].logsumexp(0) - table[:, 1].sum(0)
        return (losses * weights.to(losses.dtype)).sum()
