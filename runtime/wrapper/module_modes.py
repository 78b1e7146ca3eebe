"""Decide how each module of a model runs. This is done again whenever a module, a forward or a hook has changed."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from planner.backend import Compiled
from runtime.base.torch_internals import (
    Snapshot,
    backward_hooks,
    children_of,
    forward_hooks,
    is_compiled_wrapper,
)
from runtime.comm.dtensor import holds_dtensors
from runtime.wrapper.context import warn_once
from runtime.wrapper.hooks import LocalHook, hook_name, unwrap_hooks
from runtime.wrapper.module_calls import ModuleCall, ModuleRule, Owner
from runtime.wrapper.regions import EmbeddingRegion, ExpertsRegion, Region, TensorParallelRegion
from runtime.wrapper.stock import (
    has_stock_forward,
    hook_origin,
    is_stock_experts,
    is_tensor_parallel_hook,
    is_tokenwise,
)

MakeRegion = Callable[..., Region]


class Policy:
    """What a kind of model adds to the survey. hook_class: shows a caller's hooks the rank's own tokens."""

    hook_class: type[LocalHook] = LocalHook

    def rule(self, module: nn.Module) -> ModuleRule:
        """A new rule for a module that sees shards. One with a `body` is no region, and nothing in it is visited."""
        return ModuleRule()

    def vouched(self, module: nn.Module) -> MakeRegion | None:
        """The region of a module that is one whatever it holds."""
        return None

    def region(self, module: nn.Module) -> MakeRegion | None:
        """The region of a module of the model's family, if all that it holds is `is_local`."""
        return None

    def is_local(self, module: nn.Module) -> bool:
        """Whether the family's table covers this module's own code, inside one of its regions."""
        return False

    def sees_whole(self, module: nn.Module) -> bool:
        """Whether hooks on this module have the one-device meaning, whatever `hooks` says."""
        return False

    def ignores(self, hook: Any) -> bool:
        """Whether a library's hook is one that regions know how to serve."""
        return False


@dataclass
class Survey:
    """labels: each module's name and class. regions, on_shards: the modules that run so. others: those with a body.

    outside_hooks: the regions whose own hooks run on local tensors too.
    foreign: some code in the model is the caller's own, and sees shards.
    """

    labels: dict[nn.Module, str] = field(default_factory=dict)
    regions: list[nn.Module] = field(default_factory=list)
    outside_hooks: set[nn.Module] = field(default_factory=set)
    on_shards: list[nn.Module] = field(default_factory=list)
    others: list[nn.Module] = field(default_factory=list)
    foreign: bool = False
    _snapshot: Snapshot | None = None

    def is_current(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_current()

    @classmethod
    def take(cls, owner: Owner, compiled: Compiled, model: nn.Module, policy: Policy) -> "Survey":
        """Install an interceptor on each module that sees shards."""
        undo(model)
        survey = cls({module: f"{name} ({type(module).__name__})".strip() for name, module in model.named_modules()})
        _Surveyor(survey, owner, compiled, policy).visit(model, set())
        survey._snapshot = Snapshot(model)
        return survey


def undo(model: nn.Module) -> None:
    for module in model.modules():
        ModuleCall.remove(module)
        unwrap_hooks(module)


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in children_of(module).values() if child is not None]


def _hooks(module: nn.Module) -> Iterator[Any]:
    return (hook for table in (*forward_hooks(module), *backward_hooks(module)) for hook in table.values())


class _Surveyor:
    def __init__(self, survey: Survey, owner: Owner, compiled: Compiled, policy: Policy) -> None:
        self.survey, self.owner, self.compiled, self.policy = survey, owner, compiled, policy
        self.mode = compiled.spec.hooks

    def visit(self, module: nn.Module, seen: set[nn.Module]) -> None:
        if module in seen:
            return
        seen.add(module)
        survey, rule = self.survey, self.policy.rule(module)
        if rule.body is not None:
            survey.others.append(module)
        elif (make := self._region(module)) is not None:
            inside = list(module.modules())
            hooked = [each for each in inside if "caller" in map(hook_origin, _hooks(each))]
            rule.body = make(draws=any(isinstance(m, nn.Dropout) for m in inside), hooked=bool(hooked))
            # A plain model's hook may keep what it is shown, which must then be a shard.
            rule.inside_hooks = self._needs_shards(module)
            survey.regions.append(module)
            survey.outside_hooks.update(() if rule.inside_hooks else [module])
            self._warn(hooked)
        else:
            if any(hook.__module__.startswith("torch.") for hook in _hooks(module) if is_tensor_parallel_hook(hook)):
                sequence = next(iter(self.compiled.spec.sequences))
                raise ValueError(
                    f"{survey.labels[module]} is tensor-parallel, and so takes no shard, but its code is not stock. "
                    f"If it treats each token alone, name it in sequences.{sequence}.local."
                )
            survey.on_shards.append(module)
            survey.foreign |= not has_stock_forward(module)
        if rule.body is None or rule.inside_hooks:
            self._show_hooks(module)
        ModuleCall(self.owner, module, survey.labels[module], rule)
        for child in _children(module) if rule.body is None else ():
            self.visit(child, seen)

    def _region(self, module: nn.Module) -> MakeRegion | None:
        if is_compiled_wrapper(module):
            (inner,) = _children(module)
            return None if self._needs_shards(inner) else self._region(inner)
        if (make := self.policy.vouched(module)) is not None:
            return make
        if type(module).forward is nn.Module.forward:
            return None
        if (make := self.policy.region(module)) is not None and self._holds_only(module, self.policy.is_local):
            return make
        if is_stock_experts(module) and self._holds_only(module, lambda each: each is module):
            return ExpertsRegion
        if holds_dtensors(module) and isinstance(module, nn.Embedding) and has_stock_forward(module):
            return partial(EmbeddingRegion, rows=module.num_embeddings)
        if holds_dtensors(module) and self._holds_only(module, lambda each: False):
            return TensorParallelRegion
        # A lone activation costs less on a shard than the two ends of a region do.
        worthwhile = next(module.parameters(), None) is not None
        return Region if worthwhile and self._holds_only(module, lambda each: False) else None

    def _holds_only(self, root: nn.Module, is_local: Callable[[nn.Module], bool]) -> bool:
        def fits(module: nn.Module) -> bool:
            if module is not root and (self._needs_shards(module) or self._has_rule(module)):
                return False
            if module is not root and self.policy.vouched(module) is not None and is_local == self.policy.is_local:
                return True
            known = is_compiled_wrapper(module) or is_tokenwise(module) or is_local(module)
            return known and all(map(fits, _children(module)))

        return fits(root)

    def _has_rule(self, module: nn.Module) -> bool:
        rule = self.policy.rule(module)
        return any(each is not None for each in (rule.cut, rule.body, rule.after))

    def _needs_shards(self, module: nn.Module) -> bool:
        """Whether one of the module's hooks must not be given plain local tensors."""
        origins = {hook_origin(hook) for hook in _hooks(module) if not self.policy.ignores(hook)}
        plain_is_fine = self.mode != "whole" and self.policy.hook_class is LocalHook
        plain_is_fine &= not self.policy.sees_whole(module)
        return "library" in origins or ("caller" in origins and not plain_is_fine)

    def _show_hooks(self, module: nn.Module) -> None:
        if "caller" not in map(hook_origin, _hooks(module)):
            return
        self.survey.foreign = True
        if self.mode != "whole" and not self.policy.sees_whole(module):
            self._warn([module])
            for table in forward_hooks(module):
                wrap = self.policy.hook_class
                table.update({key: wrap(hook) for key, hook in table.items() if hook_origin(hook) == "caller"})

    def _warn(self, hooked: Collection[nn.Module]) -> None:
        for module in hooked if self.mode is None else ():
            hook = next(hook for hook in _hooks(module) if hook_origin(hook) == "caller")
            warn_once(
                self.compiled,
                "hooks",
                f"The hook {hook_name(hook)} on {self.survey.labels[module]} is shown only this rank's tokens. Write "
                "`hooks: whole` in the spec to give it the one-device meaning, or `hooks: local` to keep this.",
            )
