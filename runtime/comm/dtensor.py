"""Parameters that FSDP2 or tensor parallelism has cut up. Importing DTensor is slow, so that waits until one is met."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from runtime.comm.transport import Group

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(x: object) -> "TypeGuard[DTensor]":
    return type(x).__name__ == "DTensor"


def is_split_by_expert(x: object) -> bool:
    return is_dtensor(x) and "ep" in (x.device_mesh.mesh_dim_names or ())


def holds_dtensors(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def own_part(x: Tensor) -> Tensor:
    """The memory that this rank holds."""
    with torch.no_grad():
        return x.to_local() if is_dtensor(x) else x.data


def joined(x: Tensor) -> Tensor:
    """The whole value. This is collective for a DTensor."""
    return x.detach().full_tensor() if is_dtensor(x) else x  # type: ignore[attr-defined]


def cut_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a value that every rank has whole. Any other value is left as it is."""
    if not is_dtensor(parameter) or is_dtensor(whole) or whole.shape != parameter.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)


def axes_within(x: "DTensor", group: Group) -> list[int]:
    """The axes of the tensor's mesh along which lie other members of the group."""
    mesh = x.device_mesh
    along = (torch.distributed.get_process_group_ranks(mesh.get_group(axis)) for axis in range(mesh.ndim))
    return [axis for axis, ranks in enumerate(along) if len(set(ranks) & set(group.members)) > 1]


def whole_weight(weight: Tensor) -> Tensor:
    """A parameter for use outside its module: one gather now, and in backward one average over its mesh."""
    if not is_dtensor(weight):
        return weight
    from torch.distributed.tensor import Partial

    mesh = weight.device_mesh
    whole = weight.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip gradients as `torch.nn.utils.clip_grad_norm_` does, also where only some parameters are tensor-parallel.

    Collective over the ranks that share the parameters.

    Args:
        parameters: Plain tensors, DTensors or both.
        max_norm: The norm that the gradients may have together.
        norm_type: The p of that norm.

    Returns:
        The norm of the whole gradient before clipping, as a plain tensor.

    Raises:
        Nothing of its own.

    Example:
        >>> runtime.clip_grad_norm_(model.parameters(), 1.0)
    """
    if not norm_type > 0:
        raise ValueError(f"norm_type is {norm_type}. Use a number above 0, or inf.")
    by_mesh: dict[Any, list[Any]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter)
    norms = [joined(nn.utils.get_total_norm([p.grad for p in own], norm_type)) for own in by_mesh.values()]
    total = nn.utils.get_total_norm(norms, norm_type)
    for own in by_mesh.values():
        nn.utils.clip_grads_with_norm_(own, max_norm, total)
    return total
