"""Split a diffusion transformer of diffusers at its blocks.

The image or video tokens are cut where the first block gets them. Text tokens that a block joins with them are cut by
that join, and stay on their ranks when it parts them again, so attention runs on the layout that its tensors have.
"""

import sys
from functools import partial
from itertools import chain

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.module.match_spec import PatternPolicy
from runtime.base.patching import Args, Forward, Kwargs, by_keyword, override_forward
from runtime.base.torch_internals import not_traced, uncompiled
from runtime.base.trees import tensors_in
from runtime.wrapper.context import CPContext, ForwardState, warn_once
from runtime.wrapper.forward import ModelCall, Wrapper, facts_of
from runtime.wrapper.module_calls import Cuts
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.sdpa import AttentionCall, SdpaContext


def find_diffusion_model(compiled: Compiled, model: nn.Module) -> nn.Module | None:
    """The diffusers model in a module. A spec that describes its attention has it wrapped as a plain module."""
    if "diffusers" not in sys.modules or compiled.spec.attention:
        return None
    return next((each for each in model.modules() if isinstance(each, sys.modules["diffusers"].ModelMixin)), None)


def wrap_diffusion(compiled: Compiled, model: nn.Module, root: nn.Module) -> None:
    spec, label = compiled.spec, type(model).__name__
    unused = [key for key in ("tensors", "loss") if getattr(spec, key) not in ({}, type(spec.loss)())]
    if unused or list(spec.sequences)[1:] or any(shape.packed for shape in compiled.shapes.values()):
        what = f"the spec's `{unused[0]}`" if unused else "documents, or a second sequence"
        raise ValueError(f"{label} is split at its blocks, so {what} has no effect. Remove it.")
    wrapper = DiffusionModel(compiled, model, root)
    wrapper.install()
    override_forward(root, wrapper.call)


class DiffusionModel(Wrapper):
    def policy(self, proof: Proof) -> Policy:
        policy = PatternPolicy(self.compiled.spec, self.root)
        [sequence] = self.compiled.spec.sequences
        lists = [child for child in self.root.children() if isinstance(child, nn.ModuleList)]
        blocks = set(policy.sharded) or {uncompiled(each) for each in chain(*lists) if _is_block(each)}
        if not blocks:
            raise ValueError(
                f"{type(self.root).__name__} has no list of transformer blocks, at which its tokens could be split. "
                f"Name the modules that take [batch, tokens, width] in sequences.{sequence}.modules."
            )
        for module in self.root.modules():
            if uncompiled(module) in blocks and module not in policy.gathered:
                policy.rules[module].shard_inputs = partial(_hidden_states, sequence)
        policy.sees_whole = set(self.root.modules()) - {inner for block in blocks for inner in block.modules()}
        return policy

    @not_traced
    def call(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        return self.forward(_DiffusionCall(self, self.root, original, args, kwargs))


class _DiffusionContext(SdpaContext):
    def attend_to(self, call: AttentionCall) -> object:
        self.warn_of_gathering(self.monitor.sequence)
        return super().attend_to(call)


class _DiffusionCall(ModelCall[_DiffusionContext]):
    def read_inputs(self) -> dict[str, object]:
        self.arguments = by_keyword(self.original, *self.given)
        return facts_of(self.module, self.arguments)

    def make_context(self, forward: ForwardState) -> _DiffusionContext:
        return _DiffusionContext(forward, self.wrapper.compiled, {})

    def finish(self, ctx: _DiffusionContext, output: object) -> object:
        # A cache may skip all blocks in a step.
        if not ctx.forward.attended and any("Attention" in type(each).__name__ for each in ctx.forward.saw_shards):
            message = (
                f"{type(self.module).__name__} made no call of F.scaled_dot_product_attention on shards, so each rank "
                'attends over all tokens. Call model.set_attention_backend("native").'
            )
            warn_once(ctx.compiled, "attention", message)
        return self.wrapper.whole_outputs(ctx, output)


def _is_block(module: nn.Module) -> bool:
    """It holds attention, and none of the residual convolutions of a U-Net's stage."""
    names = [type(inner).__name__ for inner in module.modules()]
    return any("Attention" in name for name in names) and not any("Resnet" in name for name in names)


def _hidden_states(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> Cuts:
    x = kwargs.get("hidden_states", next(tensors_in((args, kwargs)), None))
    if not isinstance(x, Tensor) or x.ndim != 3 or getattr(x, "axis", None) is not None:
        return []
    return [(x, 1, ctx.placements(sequence).even(x.shape[1]))]
