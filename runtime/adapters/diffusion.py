"""Split a diffusion transformer of diffusers at its blocks.

The image or video tokens are cut where the first block gets them. Text tokens that a block joins with them are cut by
that join, and stay on their ranks when it parts them again, so attention runs on the layout that its tensors have.
"""

import sys
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.module.match_spec import named_modules
from runtime.base.patching import Forward, by_keyword, override_forward
from runtime.base.torch_internals import not_traced, uncompiled
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.sharded_tensor.boundary import as_input
from runtime.sharded_tensor.placement import Placement
from runtime.wrapper.batch_metadata import batch_device
from runtime.wrapper.context import Batch, warn_once
from runtime.wrapper.forward import Wrapper, facts_of
from runtime.wrapper.gathered import GatheredModule
from runtime.wrapper.module_calls import ModuleRule
from runtime.wrapper.module_modes import MakeRegion, Policy
from runtime.wrapper.regions import Args, Kwargs, VouchedRegion
from runtime.wrapper.sdpa import AttentionCall, SdpaBatch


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
    wrapper.policy()
    wrapper.install()
    override_forward(root, wrapper.forward)


class DiffusionModel(Wrapper):
    def policy(self) -> Policy:
        return _DiffusionPolicy(self.compiled, self.root)

    @cached_property
    def _fingerprint(self) -> str:
        return self.compiled.spec.model_dump_json()

    @not_traced
    def forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        model, training = self.root, self.root.training and torch.is_grad_enabled()
        with agreement(parallel_dims_of(self.compiled), with_replicas=training) as agreed:
            self.refresh()
            arguments = by_keyword(original, args, kwargs)
            agreed.facts |= {"the plan": self._fingerprint, **facts_of(model, arguments)}
        device, (args, kwargs) = batch_device(model, arguments), map_tensors(as_input, (args, kwargs))
        with self.forward_pass(agreed.seed, arguments, device, with_replicas=training, training=training) as forward:
            with self.using(batch := _DiffusionBatch(forward, self.compiled, {})):
                output = self.whole_outputs(batch, original(*args, **kwargs))
            if not forward.attended:
                message = (
                    f"{type(model).__name__} made no call of F.scaled_dot_product_attention on shards, so each rank "
                    'attends over all tokens. Call model.set_attention_backend("native").'
                )
                warn_once(self.compiled, "attention", message)
        return output


class _DiffusionBatch(SdpaBatch):
    def attend_to(self, call: AttentionCall) -> Any:
        self.warn_of_gathering(self.monitor.sequence)
        return super().attend_to(call)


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
            return ModuleRule(body=GatheredModule(self._sequence), inside_hooks=True)
        return ModuleRule(cut=partial(_hidden_states, self._sequence) if uncompiled(module) in self._blocks else None)

    def vouched(self, module: nn.Module) -> MakeRegion | None:
        return VouchedRegion if module in self._local else None

    def sees_whole(self, module: nn.Module) -> bool:
        return module not in self._inside


def _is_block(module: nn.Module) -> bool:
    """It holds attention, and none of the residual convolutions of a U-Net's stage."""
    names = [type(inner).__name__ for inner in module.modules()]
    return any("Attention" in name for name in names) and not any("Resnet" in name for name in names)


def _hidden_states(sequence: str, batch: Batch, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int, Placement]]:
    x = kwargs.get("hidden_states", next(tensors_in((args, kwargs)), None))
    if not isinstance(x, Tensor) or x.ndim != 3 or getattr(x, "axis", None) is not None:
        return []
    return [(x, 1, batch.placements(sequence).even(x.shape[1]))]
