"""Shard a dataset over the replicas."""

from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from planner import Plan
from planner.backend import compiled_of
from runtime.comm.mesh import parallel_dims_of


def sampler(
    plan: Plan, dataset: Dataset[Any], *, shuffle: bool = True, seed: int = 0, drop_last: bool = False
) -> DistributedSampler[int]:
    """Give the ranks of a replica the same samples, and each replica its own.

    Collective only if it is the call that starts the process groups.

    Args:
        plan: It says which ranks form a replica.
        dataset: Any dataset with a length.
        shuffle: As for a `DistributedSampler`, like `seed` and `drop_last`.

    Returns:
        A `DistributedSampler`. Call its `set_epoch` before each epoch.

    Raises:
        ValueError: The dataset has no length.

    Example:
        >>> loader = DataLoader(dataset, sampler=runtime.sampler(plan, dataset))
    """
    if not hasattr(dataset, "__len__"):
        raise ValueError(
            f"dataset is {type(dataset).__name__}, which has no length to sample from. "
            'Split a stream by runtime.mesh(plan)["dp"].get_local_rank().'
        )
    parallel_dims = parallel_dims_of(compiled_of(plan).at_home())
    return DistributedSampler(
        dataset, parallel_dims.dp, parallel_dims.dp_index, shuffle=shuffle, seed=seed, drop_last=drop_last
    )
