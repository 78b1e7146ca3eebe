"""Find the modules that a spec names in a plain model, and refuse a model that does not fit the spec."""

import inspect
from collections.abc import Mapping

from torch import nn

from planner.backend import Compiled, Spec, suggest
from runtime.adapters.module.inputs import token_dims
from runtime.base.patching import matching
from runtime.comm.dtensor import is_dtensor
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.regions import DeclaredRegion


class PatternPolicy(Policy):
    """For each module that the spec names: its layer type, or the sequence that it splits or gathers."""

    def __init__(self, spec: Spec, model: nn.Module) -> None:
        super().__init__()
        self.layer_types = _named_modules(model, "attention.{}.modules", spec.attention)
        self.sharded = _named_modules(model, "sequences.{}.modules", spec.sequences)
        self.gathered = _named_modules(model, "sequences.{}.gather", spec.sequences)
        for module, sequence in self.gathered.items():
            self.gather(module, sequence)
        for module in _named_modules(model, "sequences.{}.local", spec.sequences):
            self.declared_local[module] = DeclaredRegion()

    def check_overlaps(self, model: nn.Module) -> None:
        gathered = {inner for outer in self.gathered for inner in outer.modules()}
        split = {*self.layer_types, *self.sharded, *self.declared_local}
        for name, module in model.named_modules():
            if module in gathered and module in split:
                raise ValueError(f"The spec both splits {name} and gathers around it. Narrow one of the patterns.")


def _named_modules(model: nn.Module, key: str, entries: Mapping[str, object]) -> dict[nn.Module, str]:
    """The entry whose patterns name each module. key: the spec's key, with {} for the entry."""
    found: dict[nn.Module, str] = {}
    for entry, own in entries.items():
        for pattern in getattr(own, key.rpartition(".")[2]) or ():
            matches = dict(matching(model, [pattern]))
            if not matches:
                children = [name for name, _ in model.named_children()]
                raise ValueError(
                    f"{key.format(entry)} has {pattern}, which names no module of {type(model).__name__}. "
                    f"Its modules begin with {', '.join(children) or 'nothing'}, and * stands for one part of a name."
                )
            for name, module in matches.items():
                if isinstance(module, nn.ModuleList | nn.ModuleDict):
                    raise ValueError(f"{key.format(entry)} names {name}, which is never called. Write {name}.*.")
                if found.setdefault(module, entry) != entry:
                    raise ValueError(f"{key.format(entry)} and {key.format(found[module])} both name {name}. Keep one.")
    return found


def check_entries(compiled: Compiled, model: nn.Module) -> None:
    spec, label = compiled.spec, type(model).__name__
    parameters = inspect.signature(model.forward).parameters
    if not spec.attention:
        raise ValueError(
            f"{label} holds no transformers model, so its attention cannot be found without the spec's help. Add "
            "entries like `attention: {decoder: {mask: causal}}` and "
            f"`tensors: {{{next(iter(parameters), 'x')}: {{dims: [batch, text]}}}}`."
        )
    if spec.loss != type(spec.loss)():
        raise ValueError(f"{label} computes its own loss, on which the spec's `loss` has no effect. Remove it.")
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in spec.tensors:
        if name not in parameters and not takes_any:
            raise ValueError(f"tensors.{name} is not an argument of {label}.forward. {suggest(name, parameters)}")
        if not token_dims(compiled, name):
            raise ValueError(
                f"tensors.{name}.dims name no sequence. Call the dim to split {next(iter(spec.sequences))}."
            )
    described = {sequence for name in spec.tensors for sequence in token_dims(compiled, name).values()}
    for name, sequence in spec.sequences.items():
        if name not in described and not (sequence.modules and name in compiled.shapes):
            raise ValueError(
                f"No entry of `tensors` has the sequence {name}, so {label} cannot be split along it. Add one like "
                f"`{next(iter(parameters), 'x')}: {{dims: [batch, {name}]}}`, "
                "or give the sequence `modules` and a `length`."
            )


def check_tensor_parallel(model: nn.Module) -> None:
    """The caller cuts a plain model's weights over `tp`. DTensor takes no shard, so those modules must be regions."""
    found = False
    for name, module in model.named_modules():
        meshes = [p.device_mesh for p in module.parameters(recurse=False) if is_dtensor(p)]
        if any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes):
            if type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
                raise ValueError(
                    f"{name} ({type(module).__name__}) is tensor-parallel, which runtime.apply allows only for "
                    "nn.Linear and nn.Embedding. Leave it whole, or call runtime.attention in the model."
                )
            found = True
    if not found:
        raise ValueError(
            f"topology.tp is above 1, but no weight of {type(model).__name__} is cut over it. "
            'Call parallelize_module(model, runtime.mesh(plan)["tp"], ...) before runtime.apply.'
        )
