"""Carry shards through the projections that the caller has made tensor-parallel. DTensor takes only plain tensors."""

from typing import Any

from torch import Tensor, nn

from runtime.adapters.module.placement import Place
from runtime.adapters.module.sharded_tensor import Shard, local, placed, whole, whole_shape
from runtime.comm.dtensor import is_dtensor


def projections(model: nn.Module) -> list[nn.Module]:
    """The modules with a weight that is cut over the `tp` axis."""
    found = []
    for name, module in model.named_modules():
        meshes = [p.device_mesh for p in module.parameters(recurse=False) if is_dtensor(p)]
        if any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes):
            if type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
                raise ValueError(
                    f"{name} ({type(module).__name__}) is tensor-parallel, which runtime.apply allows only for "
                    "nn.Linear and nn.Embedding. Leave it whole, or call runtime.attention in the model."
                )
            found.append(module)
    if not found:
        raise ValueError(
            f"topology.tp is above 1, but no weight of {type(model).__name__} is cut over it. "
            'Call parallelize_module(model, runtime.mesh(plan)["tp"], ...) before runtime.apply.'
        )
    return found


class UnwrapShardHook:
    """Its hooks enclose those of DTensor."""

    def __init__(self, module: nn.Module) -> None:
        self._place: Place | None = None
        module.register_forward_pre_hook(self._enter, prepend=True)
        module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._place = None
        if not args or not isinstance(x := args[0], Shard):
            return args
        if isinstance(module, nn.Linear) and x.place.dim == len(whole_shape(x)) - 1:
            return whole(x), *args[1:]
        self._place = x.place
        return local(x), *args[1:]

    def _leave(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        place, self._place = self._place, None
        if place is None:
            return output
        if is_dtensor(output):
            raise ValueError(f"{place.run.where()} gives a DTensor. Make its style with use_local_output=True.")
        # The result of a collective is a subclass, until something reads it.
        return placed(output if type(output) is Tensor else output.clone(), place)
