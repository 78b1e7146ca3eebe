"""Which modules of a transformers model are regions, and where its split begins."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor, nn

from planner.backend import Family
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.internals import is_collecting_hook, is_tested_release
from runtime.adapters.hf.mixers import MixerRegion, is_mixer
from runtime.adapters.hf.regions import FeedForwardRegion, LayerRegion, ProjectionRegion
from runtime.adapters.hf.token_mixing import can_split
from runtime.base.patching import Args, Kwargs, matching
from runtime.base.torch_internals import uncompiled
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.context import CPContext
from runtime.wrapper.gathered import GatheredModule
from runtime.wrapper.module_calls import ModuleRule
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.regions import DeclaredRegion, EmbeddingRegion, Region
from runtime.wrapper.stock import class_name, is_tokenwise

_FEED_FORWARD = ("MLP", "Mlp", "MoE", "Moe", "MoeBlock")


class HFPolicy(Policy):
    """towers: the layers of the towers that are split, and their attention modules. local: those that the spec names.

    split_head: the modules outside the stacks that work on each token alone.
    """

    def __init__(
        self,
        family: Family | None,
        stacks: list[SplitStack],
        towers: Iterable[nn.Module],
        layer_types: Mapping[nn.Module, str],
        local: set[nn.Module],
        projection: nn.Module | None,
        unsplit: set[nn.Module],
        hooks: str | None,
        proof: Proof,
    ) -> None:
        self._layer_types, self._local, self._projection, self._unsplit = layer_types, local, projection, unsplit
        self._mixing = family.mixing if family else ()
        self._gathered = {module: found.stack.sequence for found in stacks for module in found.gathered}
        self._mixers: dict[nn.Module, str] = {}
        for found in stacks:
            for module in (m for m in found.module.modules() if m not in self._gathered):
                if can_split(module, hooks, proof):
                    self._mixers[module] = found.stack.sequence
                elif found.known and is_mixer(module):
                    self._gathered[module] = found.stack.sequence
        self._layers, self._cuts = set(towers), dict[nn.Module, str]()
        self._tables: set[nn.Module] = set()
        for found in (found for found in stacks if found.known):
            layers = [layer for _, layer in matching(found.module, [found.stack.layers])]
            self._layers.update(layers)
            self._cuts |= dict.fromkeys(layers if found.at_layers else (), found.stack.sequence)
            inside = {inner for layer in layers for inner in layer.modules()}
            self._tables.update(m for m in found.module.modules() if isinstance(m, nn.Embedding) and m not in inside)
        self._files = {_file(module) for module in (*towers, *(found.module for found in stacks if found.known))}
        self._files = {name for name in self._files if name.startswith("transformers.models.")}
        if not is_tested_release():
            self._files.clear()
        self._in_layers = {child for layer in self._layers for child in layer.children()}

    def rule(self, module: nn.Module) -> ModuleRule:
        if module in self._gathered:
            return ModuleRule(run=GatheredModule(self._gathered[module]), inside_hooks=True)
        if module in self._mixers:
            return ModuleRule(shard_inputs=partial(_padding_mask, self._mixers[module]))
        sequence = self._cuts.get(uncompiled(module))
        return ModuleRule(shard_inputs=None if sequence is None else partial(_hidden_states, sequence))

    def declared_local(self, module: nn.Module) -> Region | None:
        if module in self._mixers:
            return MixerRegion(module)
        if module not in self._local:
            return None
        return LayerRegion(takes_context=_takes_keywords(module)) if module in self._layers else DeclaredRegion()

    def region(self, module: nn.Module) -> Region | None:
        if module is self._projection and is_tokenwise(module):
            return ProjectionRegion()
        if module in self._tables and _is_plain_table(module):
            return EmbeddingRegion(rows=None)
        if not self.is_local(module):
            return None
        if module in self._layers or (module in self._layer_types and type(module).__name__.endswith("Attention")):
            return LayerRegion(takes_context=_takes_keywords(module))
        return FeedForwardRegion() if module in self._in_layers and class_name(module).endswith(_FEED_FORWARD) else None

    def is_local(self, module: nn.Module) -> bool:
        if isinstance(module, nn.Embedding):
            return _is_plain_table(module)
        if _file(module) not in self._files or class_name(module).endswith(self._mixing):
            return False
        # Layers that hand their keys to later ones must hand them shards.
        shares_keys = (
            getattr(getattr(module, "config", None), "num_kv_shared_layers", 0) and module in self._layer_types
        )
        return not shares_keys

    def sees_whole(self, module: nn.Module) -> bool:
        return module in self._unsplit

    def ignores(self, hook: object) -> bool:
        return is_collecting_hook(hook)


def _file(module: nn.Module) -> str:
    """The Python module of the innermost class of transformers' own that it is."""
    return next((c.__module__ for c in type(module).__mro__ if c.__module__.startswith("transformers.models.")), "")


def _is_plain_table(module: nn.Module) -> bool:
    return module.max_norm is None and not module.scale_grad_by_freq and len(_parameters(module)) == 1


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).forward).parameters.values())[1:]


def _takes_keywords(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _parameters(module))


def _hidden_states(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int, Placement]]:
    """Any layer may be the first to get them whole, since others may have been dropped."""
    x = next(tensors_in((args, kwargs)), None)
    if x is None or split_dim(x) is not None or sequence not in ctx.compiled.shapes:
        return []
    return [(x, 1, ctx.placement(sequence))] if x.shape[1] == ctx.compiled.shape(sequence).length else []


def _padding_mask(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int, Placement]]:
    """A mixer zeroes its padded tokens by a mask of [rows, tokens]."""
    length = ctx.compiled.shapes[sequence].length if sequence in ctx.compiled.shapes else None
    masks = (x for x in tensors_in((args, kwargs)) if x.shape[1:] == (length,) and split_dim(x) is None)
    return [(x, 1, ctx.placement(sequence)) for x in masks]
