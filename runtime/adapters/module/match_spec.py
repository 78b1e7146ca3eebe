"""Find the modules that a spec names in a plain model, and refuse a model that does not fit the spec."""

import inspect
from dataclasses import dataclass

from torch import nn

from planner.backend import Compiled, suggest
from runtime.adapters.common.gathered import TOKEN_MIXERS
from runtime.adapters.module.inputs import token_dims
from runtime.base.patching import matching


@dataclass(frozen=True)
class Structure:
    """For each module that the spec names: its layer type, or the sequence that it splits or gathers."""

    kinds: dict[nn.Module, str]
    sharded: dict[nn.Module, str]
    gathered: dict[nn.Module, str]

    @classmethod
    def of(cls, compiled: Compiled, model: nn.Module) -> "Structure":
        spec = compiled.spec
        _check_entries(compiled, model)
        structure = cls(
            _named(model, "attention.{}.modules", {name: kind.modules for name, kind in spec.attention.items()}),
            _named(model, "sequences.{}.modules", {name: own.modules for name, own in spec.sequences.items()}),
            _named(model, "sequences.{}.gather", {name: own.gather for name, own in spec.sequences.items()}),
        )
        structure._check_mixers(compiled, model)
        return structure

    def _check_mixers(self, compiled: Compiled, model: nn.Module) -> None:
        gathered = {inner for outer in self.gathered for inner in outer.modules()}
        everywhere = [name for name, sequence in compiled.spec.sequences.items() if not sequence.modules]
        inside = dict.fromkeys(model.modules(), everywhere[0]) if everywhere else {}
        inside |= {inner: sequence for outer, sequence in self.sharded.items() for inner in outer.modules()}
        for name, module in model.named_modules():
            harmless = isinstance(module, nn.MultiheadAttention) or getattr(module, "kernel_size", None) == (1,)
            if isinstance(module, TOKEN_MIXERS) and not harmless and module in inside and module not in gathered:
                raise ValueError(
                    f"{name} ({type(module).__name__}) mixes tokens outside attention. Name it in "
                    f"sequences.{inside[module]}.gather, or begin the split after it with "
                    f"sequences.{inside[module]}.modules."
                )
            if module in gathered and (module in self.kinds or module in self.sharded):
                raise ValueError(f"The spec both splits {name} and gathers around it. Narrow one of the patterns.")


def _named(model: nn.Module, key: str, patterns: dict[str, tuple[str, ...] | None]) -> dict[nn.Module, str]:
    found: dict[nn.Module, str] = {}
    for entry, own in patterns.items():
        for pattern in own or ():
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


def _check_entries(compiled: Compiled, model: nn.Module) -> None:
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
