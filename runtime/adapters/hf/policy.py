"""Which modules of a transformers model are regions, and where its split begins."""

import inspect
from functools import partial

from torch import nn

from planner.backend import Family
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.internals import is_collecting_hook, is_tested_release
from runtime.adapters.hf.mixers import MixerRegion, is_mixer
from runtime.adapters.hf.regions import FeedForwardRegion, LayerRegion, ProjectionRegion
from runtime.adapters.hf.token_mixing import can_split
from runtime.base.patching import Args, Kwargs
from runtime.base.torch_internals import uncompiled
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.context import CPContext
from runtime.wrapper.module_calls import Cuts
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.regions import DeclaredRegion, EmbeddingRegion, Region
from runtime.wrapper.stock import class_name, is_tokenwise

_FEED_FORWARD = ("MLP", "Mlp", "MoE", "Moe", "MoeBlock")


class HFPolicy(Policy):
    """What a family's table says of its stacks, and of the layers of its split towers."""

    def __init__(
        self, family: Family | None, stacks: list[SplitStack], towers: list[nn.Module], attention: set[nn.Module]
    ) -> None:
        super().__init__()
        self.projection: nn.Module | None = None
        """That of a head which makes its logits on the shards."""
        self._attention = attention
        self._mixing = family.mixing if family else ()
        self._layers = set(towers)
        self._tables: set[nn.Module] = set()
        known = [found for found in stacks if found.known]
        for found in known:
            layers = set(found.layers())
            self._layers |= layers
            inside = {inner for layer in layers for inner in layer.modules()}
            for module in found.module.modules():
                if isinstance(module, nn.Embedding) and module not in inside:
                    self._tables.add(module)
                if found.at_layers and uncompiled(module) in layers:
                    self.rules[module].shard_inputs = partial(_hidden_states, found.stack.sequence)
        files = {_file(module) for module in (*towers, *(found.module for found in known))}
        self._files = files - {""} if is_tested_release() else set()
        self._in_layers = {child for layer in self._layers for child in layer.children()}

    def declare_local(self, module: nn.Module) -> None:
        self.declared_local[module] = _layer_region(module) if module in self._layers else DeclaredRegion()

    def place_mixers(self, found: SplitStack, hooks: str | None, proof: Proof) -> None:
        """A module that mixes tokens outside dense attention is split if it can be, and else gathered."""
        for module in found.module.modules():
            if module not in found.gathered and can_split(module, hooks, proof):
                self.rules[module].shard_inputs = partial(_padding_mask, found.stack.sequence)
                self.declared_local[module] = MixerRegion(module)
            elif module in found.gathered or (found.known and is_mixer(module)):
                self.gather(module, found.stack.sequence)

    def region(self, module: nn.Module) -> Region | None:
        if module is self.projection and is_tokenwise(module):
            return ProjectionRegion()
        if module in self._tables and _is_plain_table(module):
            return EmbeddingRegion(rows=None)
        if not self.is_local(module):
            return None
        if module in self._layers or (module in self._attention and type(module).__name__.endswith("Attention")):
            return _layer_region(module)
        return FeedForwardRegion() if module in self._in_layers and class_name(module).endswith(_FEED_FORWARD) else None

    def is_local(self, module: nn.Module) -> bool:
        if isinstance(module, nn.Embedding):
            return _is_plain_table(module)
        if _file(module) not in self._files or class_name(module).endswith(self._mixing):
            return False
        # Layers that hand their keys to later ones must hand them shards.
        shares_keys = getattr(getattr(module, "config", None), "num_kv_shared_layers", 0)
        return not (shares_keys and module in self._attention)

    def ignores(self, hook: object) -> bool:
        return is_collecting_hook(hook)


def _file(module: nn.Module) -> str:
    """The Python module of the innermost class of transformers' own that it is."""
    return next((c.__module__ for c in type(module).__mro__ if c.__module__.startswith("transformers.models.")), "")


def _is_plain_table(module: nn.Module) -> bool:
    return module.max_norm is None and not module.scale_grad_by_freq and len(_parameters(module)) == 1


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).forward).parameters.values())[1:]


def _layer_region(module: nn.Module) -> LayerRegion:
    return LayerRegion(takes_context=any(each.kind is each.VAR_KEYWORD for each in _parameters(module)))


def _hidden_states(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> Cuts:
    """Any layer may be the first to get them whole, since others may have been dropped."""
    x = next(tensors_in((args, kwargs)), None)
    if x is None or split_dim(x) is not None or sequence not in ctx.compiled.shapes:
        return []
    return [(x, 1, ctx.placement(sequence))] if x.shape[1] == ctx.compiled.shape(sequence).length else []


def _padding_mask(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> Cuts:
    """A mixer zeroes its padded tokens by a mask of [rows, tokens]."""
    length = ctx.compiled.shapes[sequence].length if sequence in ctx.compiled.shapes else None
    masks = (x for x in tensors_in((args, kwargs)) if x.shape[1:] == (length,) and split_dim(x) is None)
    return [(x, 1, ctx.placement(sequence)) for x in masks]
