"""Split a diffusion transformer of diffusers at its blocks.

The image or video tokens are cut where the first block gets them. Text tokens that a block joins with them are cut by
that join, and stay on their ranks when it parts them again, so attention runs on the layout that its tensors have.
"""

import sys
from functools import partial
from itertools import chain

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.module.match_spec import named_modules
from runtime.base.patching import Args, Forward, Kwargs, by_keyword, override_forward
from runtime.base.torch_internals import not_traced, uncompiled
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import as_input
from runtime.sharded_tensor.placement import Placement
from runtime.wrapper.context import CPContext, ForwardState, warn_once
from runtime.wrapper.forward import ModelCall, Wrapper, facts_of
from runtime.wrapper.gathered import GatheredModule
from runtime.wrapper.module_calls import ModuleRule
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.regions import DeclaredRegion, Region
from runtime.wrapper.sdpa import AttentionCall, SdpaContext


def find_diffusion_model(compiled: Compiled, model: nn.Module) -> nn.Module | None:
    """The diffusers model in a module. A spec that describes its attention has it wrapped as a plain module."""
    if "diffusers" not in sys.modules or compiled.spec.attention:
        return None
    return next((each for each in model.modules() if isinstance(each, sys.modules["diffusers"].ModelMixin)), None)


def wrap_diffusion(compiled: Compiled, model: nn.Module) -> None:
    spec, label = compiled.spec, type(model).__name__
    unused = [key for key in ("tensors", "loss") if getattr(spec, key) not in ({}, type(spec.loss)())]
    if unused or list(spec.sequences)[1:] or any(shape.packed for shape in compiled.shapes.values()):
        what = f"the spec's `{unused[0]}`" if unused else "documents, or a second sequence"
        raise ValueError(f"{label} is split at its blocks, so {what} has no effect. Remove it.")
    root = find_diffusion_model(compiled, model)
    assert root is not None, "the caller has found one"
    wrapper = DiffusionModel(compiled, model, root)
    wrapper.policy(Proof())
    wrapper.install()
    override_forward(root, wrapper.call)


class DiffusionModel(Wrapper):
    def policy(self, proof: Proof) -> Policy:
        return _DiffusionPolicy(self.compiled, self.root)

    @not_traced
    def call(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        return self.forward(_DiffusionCall(self, original, args, kwargs))


class _DiffusionContext(SdpaContext):
    def attend_to(self, call: AttentionCall) -> object:
        self.warn_of_gathering(self.monitor.sequence)
        return super().attend_to(call)


class _DiffusionCall(ModelCall[_DiffusionContext]):
    def __init__(self, wrapper: Wrapper, original: Forward, args: Args, kwargs: Kwargs) -> None:
        super().__init__(wrapper.root)
        self._wrapper = wrapper
        self._original = original
        self._given = (args, kwargs)

    def read_inputs(self) -> dict[str, object]:
        self.arguments = by_keyword(self._original, *self._given)
        return facts_of(self.module, self.arguments)

    def make_context(self, forward: ForwardState) -> _DiffusionContext:
        return _DiffusionContext(forward, self._wrapper.compiled, {})

    def call_model(self, ctx: _DiffusionContext) -> object:
        args, kwargs = map_tensors(as_input, self._given)
        return self._original(*args, **kwargs)

    def finish(self, ctx: _DiffusionContext, output: object) -> object:
        # A cache may skip all blocks in a step.
        if not ctx.forward.attended and any("Attention" in type(each).__name__ for each in ctx.forward.saw_shards):
            message = (
                f"{type(self.module).__name__} made no call of F.scaled_dot_product_attention on shards, so each rank "
                'attends over all tokens. Call model.set_attention_backend("native").'
            )
            warn_once(ctx.compiled, "attention", message)
        return self._wrapper.whole_outputs(ctx, output)


class _DiffusionPolicy(Policy):
    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        [(self._sequence, own)] = compiled.spec.sequences.items()
        named = {
            key: named_modules(model, f"sequences.{{}}.{key}", {self._sequence: getattr(own, key)})
            for key in ("modules", "gather", "local")
        }
        self._gathered, self._local = named["gather"], named["local"]
        lists = [child for child in model.children() if isinstance(child, nn.ModuleList)]
        self._blocks = set(named["modules"]) or {uncompiled(each) for each in chain(*lists) if _is_block(each)}
        if not self._blocks:
            raise ValueError(
                f"{type(model).__name__} has no list of transformer blocks, at which its tokens could be split. Name "
                f"the modules that take [batch, tokens, width] in sequences.{self._sequence}.modules."
            )
        self._inside = {inner for block in self._blocks for inner in block.modules()}

    def rule(self, module: nn.Module) -> ModuleRule:
        if module in self._gathered:
            return ModuleRule(run=GatheredModule(self._sequence), inside_hooks=True)
        return ModuleRule(
            shard_inputs=partial(_hidden_states, self._sequence) if uncompiled(module) in self._blocks else None
        )

    def declared_local(self, module: nn.Module) -> Region | None:
        return DeclaredRegion() if module in self._local else None

    def sees_whole(self, module: nn.Module) -> bool:
        return module not in self._inside


def _is_block(module: nn.Module) -> bool:
    """It holds attention, and none of the residual convolutions of a U-Net's stage."""
    names = [type(inner).__name__ for inner in module.modules()]
    return any("Attention" in name for name in names) and not any("Resnet" in name for name in names)


def _hidden_states(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int, Placement]]:
    x = kwargs.get("hidden_states", next(tensors_in((args, kwargs)), None))
    if not isinstance(x, Tensor) or x.ndim != 3 or getattr(x, "axis", None) is not None:
        return []
    return [(x, 1, ctx.placements(sequence).even(x.shape[1]))]
