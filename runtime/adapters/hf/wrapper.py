"""What all the entries of one wrapped transformers model share."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from torch import nn
from transformers import PreTrainedModel

from planner.backend import Compiled, Family, Keys, Row, Shape, config_sizes, stored_bits
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.configs import Configs, check_attention
from runtime.adapters.hf.families import head_of
from runtime.adapters.hf.find_parts import (
    find_gathered,
    find_layer_types,
    find_local,
    find_stacks,
    find_towers,
    stock_name,
)
from runtime.adapters.hf.heads import TokenHead, TwoHeads
from runtime.adapters.hf.policy import HFPolicy
from runtime.base.patching import OWN_ATTENTION, matching
from runtime.sharded_tensor.monitor import Event
from runtime.wrapper.batch_metadata import TextInputs
from runtime.wrapper.forward import Wrapper
from runtime.wrapper.memory.checkpoints import undo_checkpoints
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.stock import has_transformers_forward


class HFWrapper(Wrapper):
    """The wrapper of a transformers model, with the parts that were found in it.

    model: what `apply` was given. pretrained: the transformers model in it. family: None where none describes it.
    layer_types: the layer type of each attention module that the spec's patterns name.
    crossing: for each stack, an op that was seen to look across packed documents.
    ranks_read_together: all ranks do the same with the outputs, as under a Trainer.
    """

    def __init__(
        self, compiled: Compiled, model: nn.Module, pretrained: PreTrainedModel, family: Family | None
    ) -> None:
        super().__init__(compiled, model, pretrained)
        self.pretrained = pretrained
        # The readers of configs have done their work, and cannot be pickled with the model.
        self.family = family and replace(family, read=None, towers={})
        self.stacks = find_stacks(compiled.spec, pretrained, family)
        self.fusion = find_towers(compiled.spec, pretrained, family, self.stacks[0])
        self.towers = self.fusion.towers if self.fusion else []
        is_known = all(found.known for found in self.stacks)
        self.head = head_of(family, stock_name(pretrained)) if family and is_known else None
        self.draws_elsewhere = family is None
        self.ranks_read_together = False
        self.layer_types: dict[nn.Module, str] = {}
        self.crossing: dict[SplitStack, Event] = {}
        self._switched: list[nn.Module] = []
        self._general: dict[str, Compiled] = {}

    def install(self) -> None:
        super().install()
        self.configs = Configs(self.pretrained)

    def remove(self) -> None:
        super().remove()
        self.configs.restore()
        undo_checkpoints(self.pretrained)

    def refresh(self) -> None:
        self.configs.follow_originals()
        before = self.state.modes
        super().refresh()
        if self.state.modes is not before:
            for found in self.stacks:
                found.next_layers = self._next_layers(found)
            # One module of each class and config whose attention function seqplan's stands in for.
            switched = (module for module in self.pretrained.modules() if OWN_ATTENTION in vars(module))
            self._switched = list({(type(each), id(each.config)): each for each in switched}.values())
        check_attention(self._switched, self.state.modes.proof)

    def job_keys(self) -> Keys:
        config, adapters = self.pretrained.config.to_dict(), getattr(self.model, "peft_config", {}).values()
        rank = max((getattr(adapter, "r", 0) for adapter in adapters), default=0)
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in self.pretrained.modules())
        return {
            ("config",): config_sizes(config),
            ("training", "lora_rank"): rank or None,
            ("training", "frozen_bits"): stored_bits(config),
            ("memory", "checkpoint"): "layers" if recomputes else self.compiled.spec.memory.checkpoint,
            **self.trainer_keys,
        }

    def has_stock_loop(self, found: SplitStack) -> bool:
        loops = found.module, found.module.get_submodule(".".join(found.stack.layers.split(".")[:-2]))
        return all(has_transformers_forward(each) and self.state.modes.proof(each) for each in loops)

    def _next_layers(self, found: SplitStack) -> dict[nn.Module, nn.Module]:
        """Layers are chained in a decoder whose own code is stock, where no hook of theirs needs a shard."""
        module, pattern = found.module, found.stack.layers
        if self.stacks[1:] or not found.known or not self.has_stock_loop(found):
            return {}
        layers = list(module.get_submodule(pattern.removesuffix(".*")))
        if len(set(layers)) != len(layers) or len(layers) != module.config.num_hidden_layers:
            return {}
        fitting = self.state.modes.outside_hooks
        return {a: b for a, b in pairwise(layers) if {a, b} <= fitting and type(a) is type(b)}

    def policy(self, proof: Proof) -> Policy:
        spec, model, self.layer_types = self.compiled.spec, self.pretrained, {}
        for found in self.stacks:
            found.layer_types = find_layer_types(self.compiled, found.stack.sequence, found.module, found.name)
            found.gathered = find_gathered(spec, found)
            self.layer_types |= found.layer_types
        towers: list[nn.Module] = []
        for split in self.towers:
            self.layer_types |= find_layer_types(self.compiled, split.tower.sequence, split.module, split.name)
            towers += [layer for _, layer in matching(split.module, [split.tower.layers])]
        policy = HFPolicy(self.family, self.stacks, towers, set(self.layer_types))
        for module in find_local(spec, model, self.stacks):
            policy.declare_local(module)
        for found in self.stacks:
            policy.place_mixers(found, spec.hooks, proof)
        if isinstance(self.head, TokenHead | TwoHeads):
            policy.projection = model.get_output_embeddings()
            policy.sees_whole = {model, model.base_model, *(found.module for found in self.stacks)}
        else:
            parts = [*towers, *(child for found in self.stacks for child in found.module.children())]
            policy.sees_whole = set(model.modules()) - {inner for part in parts for inner in part.modules()}
        return policy

    @cached_property
    def media_arguments(self) -> list[str]:
        """What a multimodal family takes beside its text."""
        if self.fusion is not None:
            return self.fusion.arguments
        if self.family is None or self.family.decoder is None:
            return []
        parts = self.pretrained, self.pretrained.base_model
        return [name for part in parts for name in inspect.signature(type(part).forward).parameters]

    def bind(self, inputs: Mapping[str, TextInputs], *, skips_padding: bool, towers: Mapping[str, Shape]) -> Compiled:
        """skips_padding: no result is read at the padding, so its queries need not be computed."""
        shapes = {name: (x if skips_padding else replace(x, computed=~x.real)).shape() for name, x in inputs.items()}
        shapes |= towers
        for stack in (found.stack for found in self.stacks if found.stack.sequence in inputs):
            if stack.memory and stack.memory not in inputs and (own := shapes[stack.sequence]).packed:
                # Its cross-attention is idle, but the plan pairs each document with one of the memory.
                count = max(len(row.documents) for row in own.rows)
                sizes = ((1,) * (len(row.documents) - 1) + (count - len(row.documents) + 1,) for row in own.rows)
                shapes[stack.memory] = replace(own, rows=tuple(map(Row, sizes)))
        layers = {name: layer for name, layer in self.compiled.spec.attention.items() if layer.sequence in inputs}
        for sequence, each in inputs.items():
            if each.general_mask is not None:
                masks = dict.fromkeys(self._self_attention(sequence), each.general_mask)
                return self._with_general_mask(sequence).bind_shapes(shapes, masks)
        if general := [name for name, layer in layers.items() if layer.mask == "general"]:
            raise ValueError(f"attention.{general[0]} has `mask: general`, so each batch needs a 4-D attention_mask.")
        return self.compiled.bind_shapes(shapes)

    def _self_attention(self, sequence: str) -> list[str]:
        compiled = self.compiled
        return [name for name in compiled.spec.attention if compiled.sequences_of(name) == (sequence, sequence)]

    def _with_general_mask(self, sequence: str) -> Compiled:
        """The plan for batches that bring a 4-D mask, which replaces the model's own."""
        if sequence not in self._general:
            user_spec, update = self.compiled.user_spec, {"mask": "general", "window": None, "chunk": None}
            masked = self._self_attention(sequence)
            attention = {
                name: layer.model_copy(update=update if name in masked else {})
                for name, layer in user_spec.attention.items()
            }
            self._general[sequence] = self.compiled.with_spec(user_spec.model_copy(update={"attention": attention}))
        return self._general[sequence]
