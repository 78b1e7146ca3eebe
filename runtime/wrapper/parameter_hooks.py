"""Give a caller's hooks on parameters the gradient of one device, and not this rank's part of it."""

import zlib
from itertools import chain

from torch import Tensor, nn

from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import gradient_hooks, parameters_in, subclasses_off
from runtime.comm.dtensor import is_dtensor
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import sharded_parameters
from runtime.sharded_tensor.tensor import is_unreduced, whole
from runtime.wrapper.stock import hook_origin


class _AverageFirst:
    """Runs before the parameter's other hooks. The average after backward then finds equal gradients."""

    averages = True

    def __init__(self, group: Group, name: str) -> None:
        self.group, self.name = group, name

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if len({row[0] for row in self.group.all_gather([zlib.crc32(self.name.encode())])}) > 1:
            raise ValueError(
                f"{self.name} has a hook, which needs its whole gradient, but not all ranks use that parameter in this "
                "step. Remove the hook, and change `.grad` after backward."
            )
        with subclasses_off():
            part = gradient.to_local() if is_dtensor(gradient) else gradient
            part = part.local if is_unreduced(part) else whole(part)
            total = self.group.all_reduce(part.to(accum_dtype(part.dtype), copy=True))
            mean = total.div_(self.group.size).to(part.dtype)
        if is_dtensor(gradient):
            return type(gradient).from_local(
                mean, gradient.device_mesh, gradient.placements, shape=gradient.shape, stride=gradient.stride()
            )
        return mean


def serve_parameter_hooks(model: nn.Module, group: Group, plumbing: set[int]) -> None:
    """Call it before each forward that learns. group: the ranks over which the gradients are averaged.

    plumbing: the keys of the hooks that are known to need nothing, as those of the averaging itself. It is added to.
    """
    if group.size == 1 or plumbing.issuperset(chain(*chain(*map(gradient_hooks, parameters_in(model))))):
        return
    for name, parameter in model.named_parameters():
        before, after = gradient_hooks(parameter)
        others = {key: hook for key, hook in (before | after).items() if not isinstance(hook, _AverageFirst)}
        plumbing.update(key for key, hook in others.items() if hook_origin(hook) == "plumbing")
        if not parameter.requires_grad:
            continue
        wanted = not plumbing.issuperset(others)
        ours = next((key for key, hook in before.items() if isinstance(hook, _AverageFirst)), None)
        if ours is not None and not wanted:
            del before[ours]
        elif wanted and ours is None:
            key = parameter.register_hook(_AverageFirst(group, name)).id
            table = gradient_hooks(parameter)[0]
            # Autograd reads the table as a plain dict, which `move_to_end` does not reorder.
            table.update({other: table.pop(other) for other in list(table) if other != key})


def refuse_parameter_hooks(model: nn.Module, *, before_sharding: bool = False) -> None:
    """FSDP2 replaces each parameter, and of the new one's hooks runs only those that follow the accumulation."""
    shards = [] if before_sharding else [each.shard for each in sharded_parameters(model)]
    for parameter in (*parameters_in(model), *shards):
        hooks = [hook for table in gradient_hooks(parameter)[: 2 if before_sharding else 1] for hook in table.values()]
        if "caller" in map(hook_origin, hooks):
            raise ValueError(
                f"A parameter of shape {list(parameter.shape)} has a hook, which would never run on a sharded weight. "
                "Change `.grad` after backward, or set topology.weights to replicated."
            )


def remove_parameter_hooks(model: nn.Module) -> None:
    for parameter in model.parameters():
        table = gradient_hooks(parameter)[0]
        for key in [key for key, hook in table.items() if isinstance(hook, _AverageFirst)]:
            del table[key]
