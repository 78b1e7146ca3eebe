"""Losses that are not a sum over tokens, as one device would compute them on the replicas' batches joined."""

import torch
from torch import Tensor

from planner.backend import Compiled
from runtime.comm.collectives import summed
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.loss.cross_entropy import Count


def joined_mean(compiled: Compiled, losses: Tensor, count: Count) -> Tensor:
    """losses: one for each target of this replica, the same on all ranks of its CP group."""
    parallel_dims = parallel_dims_of(compiled)
    parallel_dims.losses.was_joined = not parallel_dims.is_local
    losses = losses.flatten()[: 0 if parallel_dims.losses.is_filler else None]
    items = (
        int(parallel_dims.loss_group.all_reduce(torch.tensor([losses.numel()], device="cpu"))) // parallel_dims.cp.size
    )
    total = summed(parallel_dims.loss_group, losses.sum()) / parallel_dims.cp.size
    if compiled.spec.loss.reduction == "sum":
        return total
    count = count.item() if isinstance(count, Tensor) else count
    if count is not None and count <= 0 < items:
        raise ValueError(
            f"num_items_in_batch is {count}, but the batch has {items} items. Count all replicas' targets."
        )
    return total / ((items if count is None else count) or 1)


def balance_loss(group: Group, router_logits: list[Tensor], top_k: int) -> Tensor:
    """The Switch Transformer loss, from each layer's [tokens, experts] logits of this rank's unpadded tokens.

    It is a product of two means, so the sums behind them are joined, and not the products.
    """
    experts = router_logits[0].shape[1]
    sums = router_logits[0].new_zeros(2, experts, dtype=torch.float32)
    for logits in router_logits:
        weights = logits.softmax(-1)
        picks = weights.topk(top_k).indices.flatten()
        # bincount would read the device, to learn the size of its result.
        chosen = picks.new_zeros(experts).index_add_(0, picks, torch.ones_like(picks))
        sums = sums + torch.stack([chosen.float(), weights.float().sum(0)])
    choices, weights = summed(group, sums).unbind()
    tokens = (choices.detach().sum() / top_k).clamp(min=1)
    return experts * (choices / tokens * (weights / tokens)).sum()
