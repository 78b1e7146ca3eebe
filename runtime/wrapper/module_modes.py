"""Decide how each module of a model runs. This is done again whenever a module, a forward or a hook has changed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import nn

from planner.backend import Compiled
from runtime.base.torch_internals import (
    Snapshot,
    children_of,
    forward_hooks,
    is_compiled_wrapper,
)
from runtime.comm.dtensor import holds_dtensors
from runtime.wrapper.gathered import GatheredModule
from runtime.wrapper.module_calls import ModuleCall, ModuleRule, Owner
from runtime.wrapper.proof import Proof
from runtime.wrapper.quantized import ExtremesRegion, takes_extremes
from runtime.wrapper.regions import EmbeddingRegion, ExpertsRegion, LocalHook, Region, TensorParallelRegion
from runtime.wrapper.stock import (
    has_caller_hooks,
    hook_origin,
    hooks_on,
    is_stock_experts,
    is_tensor_parallel_hook,
    is_tokenwise,
)


class Policy:
    """What a kind of model knows about its modules."""

    def __init__(self) -> None:
        self.rules = defaultdict[nn.Module, ModuleRule](ModuleRule)
        """For modules that see shards. One whose rule has a `run` is no region, and nothing in it is visited."""
        self.declared_local: dict[nn.Module, Region] = {}
        """The modules that are regions whatever they hold."""
        self.sees_whole: set[nn.Module] = set()
        """Hooks on these have the one-device meaning, whatever `hooks` says."""

    def gather(self, module: nn.Module, sequence: str) -> None:
        self.rules[module] = ModuleRule(run=GatheredModule(sequence), inside_hooks=True)

    def region(self, module: nn.Module) -> Region | None:
        """The region of a module of the model's family, if all that it holds is `is_local`."""
        return None

    def is_local(self, module: nn.Module) -> bool:
        """Whether the family's table covers this module's own code, inside one of its regions."""
        return False

    def ignores(self, hook: object) -> bool:
        """Whether a library's hook is one that regions know how to serve."""
        return False


@dataclass
class ModuleModes:
    """How each module of a model runs."""

    labels: dict[nn.Module, str] = field(default_factory=dict)
    """Each module's name and class."""
    regions: list[nn.Module] = field(default_factory=list)
    """These run on plain tensors of the rank's tokens."""
    outside_hooks: set[nn.Module] = field(default_factory=set)
    """The regions whose own hooks do so too."""
    on_shards: list[nn.Module] = field(default_factory=list)
    movable: set[nn.Module] = field(default_factory=set)
    """These, with all that they hold, give a token the same result beside any other documents."""
    has_user_code: bool = False
    """Some code that sees shards is the caller's own."""
    reads_padding: bool = False
    """Some result may depend on the padded tokens."""
    proof: Proof = field(default_factory=Proof)
    _snapshot: Snapshot | None = None

    def is_current(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_current() and self.proof.still_holds()

    @classmethod
    def take(
        cls, owner: Owner, compiled: Compiled, model: nn.Module, policy: Callable[[Proof], Policy]
    ) -> "ModuleModes":
        """Install an interceptor on each module that sees shards."""
        undo(model)
        modes = cls({module: f"{name} ({type(module).__name__})".strip() for name, module in model.named_modules()})
        _ModeFinder(modes, owner, compiled, policy(modes.proof)).visit(model, set())
        modes.reads_padding |= modes.has_user_code
        modes._snapshot = Snapshot(model)
        return modes


def undo(model: nn.Module) -> None:
    for module in model.modules():
        ModuleCall.remove(module)
        for table in forward_hooks(module):
            table.update({key: hook.hook for key, hook in table.items() if isinstance(hook, LocalHook)})


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in children_of(module).values() if child is not None]


class _ModeFinder:
    def __init__(self, modes: ModuleModes, owner: Owner, compiled: Compiled, policy: Policy) -> None:
        self.modes = modes
        self.owner = owner
        self.compiled = compiled
        self.policy = policy

    def visit(self, module: nn.Module, seen: set[nn.Module]) -> None:
        if module in seen:
            return
        seen.add(module)
        modes = self.modes
        rule = replace(self.policy.rules.get(module, ModuleRule()))
        region = self._region(module) if rule.run is None else None
        if region is not None:
            inside = list(module.modules())
            rule.run = region
            region.draws |= any(isinstance(each, nn.Dropout) for each in inside)
            region.hooked = any(map(has_caller_hooks, inside))
            rule.inside_hooks = self._needs_shards(module)
            modes.regions.append(module)
            modes.reads_padding |= isinstance(region, ExtremesRegion)
            modes.outside_hooks.update(() if rule.inside_hooks else [module])
        elif rule.run is None:
            if any(hook.__module__.startswith("torch.") for hook in hooks_on(module) if is_tensor_parallel_hook(hook)):
                sequence = next(iter(self.compiled.spec.sequences))
                raise ValueError(
                    f"{modes.labels[module]} is tensor-parallel, and so takes no shard, but its code is not stock. "
                    f"If it treats each token alone, name it in sequences.{sequence}.local."
                )
            modes.on_shards.append(module)
            rule.has_user_code = not modes.proof.of_code(module)
        if rule.run is None or rule.inside_hooks:
            rule.has_user_code |= has_caller_hooks(module)
            if self._has_local_hooks(module):
                for table in forward_hooks(module):
                    table.update({key: LocalHook(hook) for key, hook in table.items() if hook_origin(hook) == "caller"})
        modes.has_user_code |= rule.has_user_code
        ModuleCall(self.owner, module, modes.labels[module], rule)
        if rule.run is None:
            for child in _children(module):
                self.visit(child, seen)
        if self._is_movable(module, region, rule):
            modes.movable.add(module)

    def _is_movable(self, module: nn.Module, region: Region | None, rule: ModuleRule) -> bool:
        if region is not None:
            return region.is_movable and not rule.inside_hooks
        is_known = self.policy.is_local(module) or is_tokenwise(module)
        is_stock = rule.run is None and is_known and self.modes.proof(module) and not self._needs_shards(module)
        return is_stock and self.modes.movable.issuperset(_children(module))

    def _region(self, module: nn.Module) -> Region | None:
        if is_compiled_wrapper(module):
            (inner,) = _children(module)
            return None if self._needs_shards(inner) else self._region(inner)
        if module in self.policy.declared_local:
            return self.policy.declared_local[module]
        if type(module).forward is nn.Module.forward:
            return None
        if takes_extremes(module) and self.modes.proof.of_code(module):
            return ExtremesRegion(module)
        if (region := self.policy.region(module)) is not None and self._holds_only(module, self.policy.is_local):
            return region
        if is_stock_experts(module) and self._holds_only(module, lambda each: each is module):
            return ExpertsRegion()
        if holds_dtensors(module) and isinstance(module, nn.Embedding) and self.modes.proof(module):
            return EmbeddingRegion(rows=module.num_embeddings)
        if holds_dtensors(module) and self._holds_only(module, lambda each: False):
            return TensorParallelRegion()
        # A lone activation costs less on a shard than the two ends of a region do.
        worthwhile = next(module.parameters(), None) is not None
        return Region() if worthwhile and self._holds_only(module, lambda each: False) else None

    def _holds_only(self, root: nn.Module, is_local: Callable[[nn.Module], bool]) -> bool:
        def fits(module: nn.Module) -> bool:
            if module is not root and (self._needs_shards(module) or module in self.policy.rules):
                return False
            if module is not root and module in self.policy.declared_local and is_local == self.policy.is_local:
                return True
            is_proved = (is_tokenwise(module) or is_local(module)) and self.modes.proof(module)
            return (is_proved or is_compiled_wrapper(module)) and all(map(fits, _children(module)))

        return fits(root)

    def _needs_shards(self, module: nn.Module) -> bool:
        """Whether one of the module's hooks must not be given plain local tensors."""
        origins = {hook_origin(hook) for hook in hooks_on(module) if not self.policy.ignores(hook)}
        return "library" in origins or ("caller" in origins and not self._has_local_hooks(module))

    def _has_local_hooks(self, module: nn.Module) -> bool:
        return self.compiled.spec.hooks == "local" and module not in self.policy.sees_whole
