"""Recognise the engines that take a gradient from its parameter during backward, before seqplan could average it."""

import sys
from typing import Any

import torch.distributed as dist
from torch import nn

from runtime.base.rng import derive_seed
from runtime.base.torch_internals import forward_hooks, gradient_hooks
from runtime.comm.mesh import ParallelDims

# What ZeRO 1 and 2, ZeRO 3 and the bfloat16 optimizer leave on a parameter that they manage.
_DEEPSPEED_MARKS = ("param_idx_in_group", "ds_id", "_hp_mapping")


def is_under_deepspeed(model: nn.Module | None, parameters: dict[str, Any]) -> bool:
    """Whether a DeepSpeed engine averages the gradients. It may have been put around a larger model."""
    if "deepspeed" not in sys.modules:
        return False
    hooks = () if model is None else [hook for table in forward_hooks(model) for hook in table.values()]
    if any(getattr(hook, "__module__", "") == "deepspeed.runtime.engine" for hook in hooks):
        return True
    return any(mark in vars(p) for p in parameters.values() if p.requires_grad for mark in _DEEPSPEED_MARKS)


def check_deepspeed(parallel_dims: ParallelDims, weights: str) -> None:
    """A mean over exactly the ranks of dp x cp is the gradient of one process. DeepSpeed takes its data ranks'."""
    groups = sys.modules["deepspeed.utils.groups"]
    if weights == "sharded" or parallel_dims.tp.size > 1 or parallel_dims.ep > 1:
        raise ValueError("DeepSpeed cuts the weights itself. Set topology.weights to replicated, and tp and ep to 1.")
    if groups._get_sequence_parallel_world_size() > 1:
        raise ValueError("DeepSpeed has sequence parallelism of its own. Remove it: the plan splits the sequence.")
    theirs, ours = dist.get_process_group_ranks(groups._get_data_parallel_group()), parallel_dims.dp_cp.members
    if missing := sorted(set(ours) - set(theirs)):
        raise ValueError(
            f"DeepSpeed averages over ranks {theirs}, and leaves out {missing}, which compute other parts of the same "
            "gradients. Give deepspeed.initialize no mpu, so that it takes all ranks for data ranks."
        )


def check_order(parallel_dims: ParallelDims, names: list[str]) -> None:
    """ZeRO 2 and 3 fill their buckets as the gradients come, so ranks that differ add up unrelated ones. Collective."""
    if len({row[0] for row in parallel_dims.dp_cp.all_gather([derive_seed(names)], "average gradients")}) > 1:
        lists = parallel_dims.dp_cp.all_gather_objects(names)
        odd = sorted(set().union(*lists) - set(names).intersection(*lists))
        raise RuntimeError(
            f"{f'Only some ranks used {odd[0]}' if odd else 'The ranks used the parameters in different orders'} in "
            "this step, so DeepSpeed's ZeRO has mixed up their gradients. Use ZeRO stage 1, or leave DeepSpeed out "
            "and set topology.weights to sharded."
        )


def takes_gradients_early(parameter: Any) -> bool:
    """Whether ZeRO has hooked the parameter, to reduce its gradient as soon as it is there."""
    hooks = gradient_hooks(parameter)[1]
    return any(getattr(hook, "__module__", "").startswith("deepspeed.runtime.zero.") for hook in hooks.values())


def is_cut_by_an_engine(parameter: object) -> bool:
    """Under ZeRO 3 and the first FSDP, a plain parameter holds only this rank's part."""
    return not vars(parameter).keys().isdisjoint(("ds_id", "_fsdp_flattened", "_is_flat_param"))


def refuse_flat_parameters(parameters: dict[str, Any]) -> None:
    for name, parameter in parameters.items():
        if getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False):
            raise ValueError(
                f"{name} belongs to FullyShardedDataParallel, which seqplan does not work with. Remove that wrapper, "
                "and set topology.weights to sharded."
            )
