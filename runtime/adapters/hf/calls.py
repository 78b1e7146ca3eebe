"""One call of a wrapped transformers model: read the batch, bind the plan, run the model and add the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from runtime.adapters.hf.attention_interface import IMPLEMENTATION
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import HFBatch, HFContext
from runtime.adapters.hf.find_parts import stock_name
from runtime.adapters.hf.heads import Head, RowHead, Task, TokenHead, can_chunk
from runtime.adapters.hf.inputs import (
    argument_names,
    document_starts,
    flat_choices,
    read_sequences,
    read_unknown,
    with_decoder_ids,
    with_documents,
)
from runtime.adapters.hf.internals import CACHES, implementation_of, is_tested_release
from runtime.adapters.hf.masks import marks_only_padding
from runtime.adapters.hf.multimodal.fusion import Fused, Fusion
from runtime.adapters.hf.own_loss import OwnLoss, has_stock_loss_function
from runtime.adapters.hf.shared_prefixes import SharedPrefixes
from runtime.adapters.hf.wrapper import HFWrapper
from runtime.base.patching import OWN_ATTENTION, Args, Forward, Kwargs, by_keyword
from runtime.base.readback import to_device
from runtime.base.rng import draw_seed
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.mesh import parallel_dims_of
from runtime.loss.cross_entropy import check_count
from runtime.sharded_tensor.boundary import as_input, to_whole
from runtime.wrapper.batch_metadata import TextInputs, batch_device, device_batch, host_batch
from runtime.wrapper.context import ForwardState
from runtime.wrapper.deferred import Deferred
from runtime.wrapper.forward import ModelCall, facts_of
from runtime.wrapper.stock import has_transformers_forward

_OPTIONS = (
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_attentions",
    "output_router_logits",
    "is_causal",
)
_COUNT = "num_items_in_batch"


class Mode:
    """How one call differs from a plain one. It is no dataclass, since FSDP2 would copy that among the arguments."""

    def __init__(
        self,
        *,
        head: Head | None = None,
        context: Callable[..., HFContext] = HFContext,
        shares_prefixes: bool = True,
        continues: bool = False,
        patched_forward: Forward | None = None,
    ) -> None:
        self.head = head
        """In place of the family's, as for log-probabilities."""
        self.context = context
        """Another kind of context, as for a prompt or a step of generation."""
        self.shares_prefixes = shares_prefixes
        """Where the spec asks for that."""
        self.continues = continues
        """It goes on from a cache, whose prompt has compared the ranks' weights. Towers run whole."""
        self.patched_forward = patched_forward
        """A library's forward, to run on shards in place of the model's."""


@dataclass(eq=False)
class Entry:
    """A module that a caller may call: the model, its base model or one of its stacks."""

    wrapper: HFWrapper
    module: PreTrainedModel
    stacks: list[SplitStack]
    """Those that it runs."""
    known: bool
    """A family describes its class."""
    head: Head | None = None
    fusion: Fusion | None = None
    """Where it runs split towers before the stacks."""
    is_stack: ClassVar[bool] = False

    @property
    def is_stock(self) -> bool:
        """Whether the code from here to the stacks, and the loss, are still those that the family describes."""
        proof = self.wrapper.state.modes.proof
        parts = (self.module, self.module.base_model)
        is_unchanged = self.known and all(has_transformers_forward(part) and proof.of_code(part) for part in parts)
        return is_unchanged and (self.head is None or has_stock_loss_function(self.module, proof))

    def run_inside(self, ctx: HFContext, original: Forward, arguments: Kwargs) -> object:
        """Run the module on a batch that has been read."""
        if ctx.stacks.embed_media and self.fusion and self.module is self.fusion.base:
            arguments = ctx.stacks.embed_media(ctx, arguments)
        with ctx.forward.on_plain_tensors() if ctx.replicated else nullcontext():
            return original(**arguments)

    def check(self, arguments: Kwargs) -> None:
        """Refuse what cannot be honoured."""
        model = self.module
        label = f"A context-parallel {type(self.module).__name__}"
        for module in (model, *(found.module for found in self.stacks)):
            if OWN_ATTENTION in vars(module) and (current := implementation_of(module.config)) != IMPLEMENTATION:
                raise ValueError(f"{label} had its attention switched to {current}, which would see only a shard.")
        if cache := [name for name in arguments if name in CACHES]:
            raise ValueError(f"{label} cannot take {cache[0]}. Call it inside runtime.without_cp(model).")
        family = self.wrapper.family
        if family and family.mixing and not marks_only_padding(arguments.get("attention_mask")):
            raise ValueError(f"{label} chooses its own keys, so attention_mask must be a tensor of [rows, tokens].")
        if arguments.get("output_attentions", model.config.output_attentions):
            raise ValueError(f"{label} never builds the attention weights. Leave out output_attentions.")

    def check_names(self, arguments: Kwargs) -> None:
        """Stock code would ignore an argument that it does not know."""
        known = [*_OPTIONS, *argument_names([found.stack for found in self.stacks]), *self.wrapper.media_arguments]
        if self.head is not None:
            known += [*self.head.labels, *self.head.options, _COUNT]
        if unknown := [name for name in arguments if name not in known]:
            raise ValueError(
                f"A context-parallel {type(self.module).__name__} does not know how to split {', '.join(unknown)}. "
                "Leave it out of the batch."
            )
        check_count(self.wrapper.compiled, arguments.get(_COUNT))


class KnownCall(ModelCall[HFContext]):
    """Of a stack, or of stock code that a family describes. The whole batch is read before the module runs."""

    wrapper: HFWrapper
    module: PreTrainedModel
    outer: HFContext | None

    def __init__(self, entry: Entry, original: Forward, given: Kwargs, mode: Mode) -> None:
        super().__init__(entry.wrapper, entry.module, original, (), given)
        self._entry = entry
        self._mode = mode
        self._head = mode.head or entry.head
        self._labels = () if self._head is None else self._head.labels
        self.compares_weights = not mode.continues
        self.with_replicas |= any(name in given for name in self._labels)
        self.outer = outer if isinstance(outer := self.wrapper.running(), HFContext) else None
        if self.outer is not None:
            # The model around it may have made an empty cache.
            given = {name: x for name, x in given.items() if name not in CACHES[:2] or x.get_seq_length()}
            given = map_tensors(lambda x: x if x.is_floating_point() else to_whole(x), given)
        self._named = given
        self.arguments = _comparable(given)

    def read_inputs(self) -> dict[str, object]:
        entry = self._entry
        entry.check(self._named)
        if self.outer is None and entry.is_stock:
            entry.check_names(self._named)
        self._device = batch_device(self.module, self._named)
        host = host_batch(self._named)
        facts = _facts(entry, host)
        fusion = None if self._mode.continues else entry.fusion
        self._fused = fused = fusion.read(device_batch(self._named, self._device)) if fusion else None
        self._host, inputs, self._task = self._read(host, fused)
        starts = None if self.outer is None else self.outer.stacks.document_starts
        if starts is not None and not (fused and fused.text.starts.any()):
            inputs = {name: with_documents(each, starts, self._host) for name, each in inputs.items()}
        self._inputs = inputs
        self._skips_padding = not (self._task.reads_padding or self.wrapper.state.modes.reads_padding)
        towers = fused.shapes if fused else {}
        self._compiled = self.wrapper.bind(inputs, skips_padding=self._skips_padding, towers=towers)
        reads_padding = self._task.reads_padding or self._task.predicting_padding is not None
        may_share = self._mode.shares_prefixes and not (self._head is not None and reads_padding)
        self._shared = SharedPrefixes.of(self.wrapper, entry.stacks[-1], self._host, inputs) if may_share else None
        return facts | {"the images and clips": towers}

    def _read(self, arguments: Kwargs, fused: Fused | None) -> tuple[Kwargs, dict[str, TextInputs], Task]:
        entry = self._entry
        head = self._head
        config = entry.module.config
        stacks = [each.stack for each in entry.stacks]
        if entry.is_stack and not entry.known:
            return arguments, {stacks[0].sequence: read_unknown(arguments)}, Task(reads_padding=True)
        ignore_index = self.wrapper.compiled.spec.loss.ignore_index
        if head is not None and stacks[1:] and stacks[-1].memory:
            source = "labels" if isinstance(head, TokenHead) else "input_ids"
            arguments = with_decoder_ids(config, arguments, source, ignore_index)
        choices = isinstance(head, RowHead) and head.choices
        flat = flat_choices(arguments, stacks[0].arguments) if choices else arguments
        inputs = {stacks[0].sequence: fused.text} if fused else read_sequences(config, stacks, flat)
        if head is None:
            return arguments, inputs, Task(reads_padding=self.outer is not None)
        text = inputs[stacks[-1].sequence]
        task = replace(head.read(entry.module, arguments, text, ignore_index), count=arguments.get(_COUNT))
        if task.predicting_padding is not None:
            inputs = inputs | {stacks[-1].sequence: replace(text, computed=task.predicting_padding)}
        if task.chunked and not (is_tested_release() and can_chunk(entry.module, self.wrapper.state.modes.proof)):
            task = replace(task, chunked=False)
        if self.wrapper.ranks_read_together or self.wrapper.compiled.spec.topology.tp > 1:
            task = replace(task, reads_alone=False)
        return arguments, inputs, task

    def make_context(self, forward: ForwardState) -> HFContext:
        entry = self._entry
        fused = self._fused
        compiled = self._compiled
        device = self._device
        if entry.fusion and fused and entry.fusion.needs_blanks(compiled, training=self.training):
            fused = entry.fusion.with_blanks(fused, parallel_dims_of(compiled).dp_cp)
            compiled = self.wrapper.bind(self._inputs, skips_padding=self._skips_padding, towers=fused.shapes)
        if self._shared is not None:
            compiled = self._shared.unfolded(compiled)
        given = {name: x for name, x in (self._host | self._named).items() if name not in (*self._labels, _COUNT)}
        self._on_device = device_batch(given, device)
        inputs = {name: replace(x, position_ids=to_device(x.position_ids, device)) for name, x in self._inputs.items()}
        masks = {name: x.mask(device) for name, x in inputs.items()}
        masks |= {name: self._on_device["attention_mask"] for name, x in inputs.items() if x.general_mask is not None}
        batch = HFBatch(
            last=entry.stacks[-1].stack.sequence,
            inputs=inputs,
            masks=masks,
            keywords=frozenset(given),
            skips_padding=self._skips_padding and self._task.predicting_padding is None,
            is_lenient=not entry.stacks[-1].known,
        )
        ctx = self._mode.context(forward, compiled, self.wrapper.layer_types, batch)
        ctx.head.chunked = self._task.chunked
        ctx.stacks.pending = {entry.module.base_model, *(found.module for found in entry.stacks)} - {entry.module}
        if entry.fusion and fused:
            ctx.stacks.embed_media = partial(entry.fusion.embedded, fused)
        if self._shared is not None:
            ctx.stacks.run_folded = self._shared.forward
            if self._head is not None and not self.wrapper.state.modes.has_user_code:
                ctx.head.same_tokens = self._shared.same_tokens(ctx)
        return ctx

    def call_model(self, ctx: HFContext) -> object:
        given = self._on_device if self.outer else map_tensors(as_input, self._on_device)
        if not self._entry.is_stack:
            given = self._for_model(ctx, given)
        with _numpy_stream(self.module, is_outermost=self.outer is None):
            return self._entry.run_inside(ctx, self.original, given)

    def _for_model(self, ctx: HFContext, given: Kwargs) -> Kwargs:
        stacks = self._entry.stacks
        head = self._head
        mask = ctx.batch.masks[ctx.last]
        given = {name: x for name, x in given.items() if name not in self._task.withheld} | {"return_dict": True}
        takes_mask = len(stacks) == 1 and "attention_mask" in stacks[0].stack.arguments
        if takes_mask and marks_only_padding(given.get("attention_mask")) and not isinstance(head, RowHead):
            given["attention_mask"] = mask
        if isinstance(head, TokenHead) and head.balanced and mask.ndim == 4:
            # The model would weigh its own balance loss, which is replaced, by this mask.
            ctx.stacks.extras["attention_mask"] = given.pop("attention_mask")
        return given

    def finish(self, ctx: HFContext, output: Any) -> object:
        head = self._head
        fields = {} if head is None else head.finish(self.module, ctx, output, self._task)
        if self.outer is None:
            output = self._whole(ctx, output, fields)
        else:
            self.outer.stacks.latest = ctx.stacks.latest or ctx
            output = type(output)(**dict(output) | fields) if fields else output
            output = map_tensors(to_whole, output) if self.outer.batch.wants_whole else output
        ctx.release()
        as_dict = self._named.get("return_dict", self.module.config.return_dict)
        return output.to_tuple() if hasattr(output, "to_tuple") and not as_dict else output

    def _whole(self, ctx: HFContext, output: Any, fields: Kwargs) -> object:
        """The head's losses, and logits that are built when read, are whole already."""
        if not fields:
            return self.wrapper.whole_outputs(ctx, output)
        losses = {name: x for name, x in fields.items() if name in ("loss", "aux_loss") or isinstance(x, Deferred)}
        others = {name: x for name, x in (dict(output) | fields).items() if name not in losses}
        whole = self.wrapper.whole_outputs(ctx, others, also=list(tensors_in(losses)))
        return type(output)(**cast(Kwargs, whole), **losses)


class OwnCodeCall(ModelCall[HFContext]):
    """Of any other code, which runs as it is, on shards. Each stack that it calls reads its own arguments.

    is_patch: `original` is a library's, and not the module's forward.
    """

    wrapper: HFWrapper
    module: PreTrainedModel

    def __init__(self, entry: Entry, original: Forward, args: Args, kwargs: Kwargs, is_patch: bool = False) -> None:
        super().__init__(entry.wrapper, entry.module, original, args, kwargs)
        self._entry = entry
        self._is_patch = is_patch

    def read_inputs(self) -> dict[str, object]:
        entry = self._entry
        arguments = by_keyword(self.original, *self.given)
        entry.check(arguments)
        if entry.is_stock and not self._is_patch:
            entry.check_names(arguments)
        self.arguments = _comparable(arguments)
        host = host_batch(arguments)
        self._starts = document_starts(host)
        if self._starts is not None and entry.stacks[1:]:
            raise ValueError("An encoder-decoder takes no packed documents. Give each pair a row of its own.")
        return _facts(entry, host)

    def make_context(self, forward: ForwardState) -> HFContext:
        last = self._entry.stacks[-1].stack.sequence
        # A subclass's own head may call any kernel.
        batch = HFBatch(last, wants_whole=not stock_name(self.wrapper.pretrained))
        ctx = HFContext(forward, self.wrapper.compiled, self.wrapper.layer_types, batch)
        ctx.stacks.document_starts = self._starts
        return ctx

    def call_model(self, ctx: HFContext) -> object:
        self._loss = OwnLoss(ctx, self.module, self.wrapper.state.modes.proof)
        with _numpy_stream(self.module, is_outermost=True), self._loss.activate():
            return super().call_model(ctx)

    def finish(self, ctx: HFContext, output: object) -> object:
        if self._starts is not None and ctx.stacks.latest is None:
            raise ValueError(
                f"{type(self.module).__name__} ran none of the layers that seqplan splits, so its packed documents "
                "would see each other. Give each document a row of its own."
            )
        output = self._loss.joined(output, had_labels="labels" in self.arguments, is_patch=self._is_patch)
        return self.wrapper.whole_outputs(ctx, output)


def _comparable(arguments: Kwargs) -> Kwargs:
    """The arguments whose floats the ranks compare."""
    return {name: x for name, x in arguments.items() if not name.endswith(("attention_mask", _COUNT))}


def _facts(entry: Entry, arguments: Kwargs) -> dict[str, object]:
    shapes = {name: x.shape for name, x in sorted(arguments.items()) if isinstance(x, Tensor)}
    return facts_of(entry.module, arguments) | {"the shape": shapes}


@contextmanager
def _numpy_stream(model: PreTrainedModel, *, is_outermost: bool) -> Iterator[None]:
    """Seed numpy's generator from torch's, which the ranks share here."""
    if not (is_outermost and model.training and getattr(model.config, "apply_spec_augment", False)):
        yield
        return
    state = np.random.get_state()
    np.random.seed(draw_seed() % (1 << 32))
    try:
        yield
    finally:
        np.random.set_state(state)
