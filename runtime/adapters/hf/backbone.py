"""A stack of layers, where the split begins: it is given whole tensors, and its code runs on shards."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Stack
from runtime.adapters.hf.chain import Chain
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.inputs import PER_TOKEN
from runtime.adapters.hf.internals import Config, checkpoints_outside
from runtime.adapters.hf.patches import BucketBias, compression_masks
from runtime.base.patching import Forward, Kwargs, matching
from runtime.sharded_tensor.boundary import to_whole
from runtime.sharded_tensor.monitor import Event
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.batch_metadata import PACKING_KWARGS


def outputs_to_collect(config: Config, arguments: Kwargs) -> tuple[str, ...]:
    """The options that are on, of those that make a stack collect something from each layer."""
    options = ("output_hidden_states", "output_router_logits")
    return tuple(name for name in options if arguments.get(name, getattr(config, name, False)))


@dataclass(eq=False)
class SplitStack:
    """A stack of a wrapped model.

    name: what a spec's patterns call it. at_layers: the split begins at its layers, and not at its inputs.
    known: a family describes its code. layer_types: the layer type of each attention module, where a pattern names it.
    next_layers: for each layer that can hand its local result to the next, that layer.
    """

    stack: Stack
    module: Any
    name: str
    known: bool
    at_layers: bool = False
    patch: str | None = None
    layer_types: dict[nn.Module, str] = field(default_factory=dict)
    gathered: dict[nn.Module, str] = field(default_factory=dict)
    next_layers: dict[nn.Module, nn.Module] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> set[str]:
        """The names that its forward takes. `**` stands for any other."""
        found = inspect.signature(type(self.module).forward).parameters.values()
        return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in found}

    def layers(self) -> list[nn.Module]:
        return [layer for _, layer in matching(self.module, [self.stack.layers])]

    def forward(self, ctx: HFContext, original: Forward, arguments: Kwargs) -> Any:
        """The stack's output, which holds shards."""
        given, sequence = self.arguments(ctx, arguments), self.stack.sequence
        if self.patch == "bucket_bias":
            bias, layers = BucketBias(self.module), ctx.compiled.spec.attention
            ctx.stacks.biases |= {
                m: bias if layers[name].kv_sequence == sequence else None for m, name in self.layer_types.items()
            }
        if self.patch == "compression":
            given["attention_mask"] = compression_masks(self.module, given["attention_mask"])
        if ctx.replicated:
            return original(**given)
        # Collected outputs, DeepStack's features and some checkpoints come between the layers.
        collects = outputs_to_collect(self.module.config, given)
        adds_features = "deepstack_visual_embeds" in (*ctx.stacks.extras, *given)
        is_interrupted = collects or adds_features or ctx.mover or any(map(checkpoints_outside, self.next_layers))
        ctx.stacks.chain = chain = Chain(ctx, {} if is_interrupted else self.next_layers)
        try:
            output = original(**given | self._shards(ctx, given) | ctx.stacks.extras)
            if ctx.forward.run_next_layer is not None:
                chain.refuse()
        finally:
            ctx.stacks.chain = None
            chain.end()
        for name in ("hidden_states", "router_logits"):
            if collects and isinstance(getattr(output, name, None), list):  # See `collected_outputs`.
                output[name] = tuple(output[name])
        ctx.warn_of_gathering(sequence)
        return output

    def crossing_documents(self, ctx: HFContext, call: Callable[[], Any]) -> tuple[Any, Event | None]:
        """The result of `call`, and the first op in it that may have carried one packed document into another."""
        monitor, sequence = ctx.monitor, self.stack.sequence
        if not ctx.is_packed(sequence):
            return call(), None
        monitor.mixed.pop(sequence, None)
        # Unknown code may also shift token ids, or count positions from the start of the row.
        monitor.watches_integers = not self.known or ctx.watches_integers
        monitor.watches_positions = not self.known
        try:
            output = call()
        finally:
            monitor.watches_integers = monitor.watches_positions = False
        event = monitor.mixed.pop(sequence, None)
        if event is None and not self.known and (split_dim(output[0]) != 1 or not ctx.forward.attended):
            event = Event("code on whole tensors", ctx.forward.labels[self.module], sequence)
        return output, event

    def arguments(self, ctx: HFContext, arguments: Kwargs) -> Kwargs:
        """What the stack is given for these arguments, before any is split."""
        sequence, inputs = self.stack.sequence, ctx.batch.inputs[self.stack.sequence]
        given = {name: x for name, x in arguments.items() if name == "attention_mask" or name not in PACKING_KWARGS}
        if self.parameters & {"use_cache", "**"}:
            given["use_cache"] = False
        if self.known:
            given["return_dict"] = True
        wants_positions = "position_ids" in (self.stack.arguments if self.known else self.parameters)
        if wants_positions and (self.known or ctx.is_packed(sequence)):
            given.setdefault("position_ids", inputs.position_ids)
        mask = given.get("attention_mask")
        is_flat = mask is None or (type(mask) is Tensor and mask.shape == inputs.real.shape)
        if self.known and "attention_mask" in self.stack.arguments and is_flat:
            given["attention_mask"] = ctx.batch.masks[sequence]
        # With a mask, transformers does not look for documents in the positions. The plan has them.
        wants_mask = "attention_mask" in self.parameters and (mask is not None or "position_ids" in given)
        if not self.known and is_flat and wants_mask:
            given["attention_mask"] = ctx.batch.masks[sequence].to(torch.int64 if mask is None else mask.dtype)
        memory = self.stack.memory
        if memory and memory in ctx.batch.masks and "encoder_attention_mask" in self.stack.arguments:
            given["encoder_attention_mask"] = ctx.batch.masks[memory]
        return given

    def _shards(self, ctx: HFContext, given: Kwargs) -> Kwargs:
        """The arguments that are split here."""
        stack, size = self.stack, ctx.batch.inputs[self.stack.sequence].real.shape
        shards: Kwargs = {}
        if stack.memory and (states := given.get("encoder_hidden_states")) is not None:
            states = states if getattr(states, "context", ctx) is ctx else to_whole(states)
            shards["encoder_hidden_states"] = ctx.distribute(states, 1, stack.memory)
        for name in () if self.at_layers else (*PER_TOKEN, "per_layer_inputs", "position_ids"):
            dim = -1 if name == "position_ids" else 1
            if isinstance(x := given.get(name), Tensor) and x.ndim > 1 and x.shape[dim] == size[1]:
                shards[name] = ctx.distribute(x, dim, stack.sequence)
        return shards
