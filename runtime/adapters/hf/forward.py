"""The forward of a wrapped transformers model: agree on the batch, bind the plan, run the model, add the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.backend import Compiled
from runtime.adapters.hf.attention_interface import IMPLEMENTATION
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import PretrainedBatch
from runtime.adapters.hf.heads import Head, RowHead, Task, TokenHead, leaves_loss_to_model
from runtime.adapters.hf.inputs import (
    Arguments,
    argument_names,
    document_starts,
    flat_choices,
    read_sequences,
    read_unknown,
    with_decoder_ids,
    with_documents,
)
from runtime.adapters.hf.internals import OWN_LOSS, implementation_of
from runtime.adapters.hf.multimodal.fusion import Fused, Fusion
from runtime.adapters.hf.own_loss import OwnLoss
from runtime.adapters.hf.shared_prefixes import SharedPrefixes
from runtime.adapters.hf.wrapper import PretrainedModel
from runtime.base.patching import OWN_ATTENTION, Forward, by_keyword
from runtime.base.readback import to_device
from runtime.base.rng import draw_seed
from runtime.base.torch_internals import not_traced
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.loss.cross_entropy import check_count
from runtime.sharded_tensor.boundary import as_input, to_whole
from runtime.sharded_tensor.monitor import Event
from runtime.wrapper.batch_metadata import TextInputs, batch_device, device_batch, host_batch
from runtime.wrapper.context import ForwardPass, warn_once
from runtime.wrapper.forward import facts_of
from runtime.wrapper.gathered import by_document
from runtime.wrapper.stock import has_caller_hooks, has_transformers_forward

_OPTIONS = [
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_attentions",
    "output_router_logits",
    "is_causal",
]
_COUNT = "num_items_in_batch"
VARIANT_KEYWORD = "seqplan_variant"
"""Takes the `forward` of a `CPForward` that serves one call in place of the module's own, with another head or run.

It is not the entry itself, since FSDP2's mixed precision copies each dataclass among a module's arguments.
"""


@dataclass(eq=False)
class CPForward:
    """A module that a caller may call: the model, its base model or one of its stacks.

    stacks: those that it runs. head: its family's, if it has one. fusion: where it runs split towers before them.
    known: a family describes its class, so the whole batch can be read before it runs. Any other module runs as it
    is, and each stack that it calls reads its own arguments. shares_prefixes: where the spec asks for that.
    """

    wrapped: PretrainedModel
    module: Any
    stacks: list[SplitStack]
    known: bool
    head: Head | None = None
    make_run: Callable[..., PretrainedBatch] = PretrainedBatch
    fusion: Fusion | None = None
    shares_prefixes: bool = True

    @not_traced
    def forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if VARIANT_KEYWORD in kwargs:
            return kwargs.pop(VARIANT_KEYWORD)(original, *args, **kwargs)
        outer = self.wrapped.running()
        assert outer is None or isinstance(outer, PretrainedBatch)
        if outer is not None and self.module in outer.ahead:
            outer.ahead.remove(self.module)
            return self._inside(outer, original, by_keyword(original, args, kwargs))
        if self._is_stack or self.is_stock:
            arguments = by_keyword(original, args, kwargs)
            if outer is not None and "cache" in arguments and not arguments["cache"].get_seq_length():
                del arguments["cache"]  # The model around it has made an empty one.
            if self.head is None or not leaves_loss_to_model(arguments):
                return self._read_ahead(outer, original, arguments)
        return original(*args, **kwargs) if outer is not None else self.as_it_is(original, args, kwargs)

    @property
    def is_stock(self) -> bool:
        """Whether the code from here to the stacks, and the loss, are still those that the family describes."""
        parts = (self.module, self.module.base_model)
        return self.known and OWN_LOSS not in vars(self.module) and all(map(has_transformers_forward, parts))

    @property
    def _is_stack(self) -> bool:
        return self.module is self.stacks[0].module

    def _read_ahead(self, outer: PretrainedBatch | None, original: Forward, arguments: Arguments) -> Any:
        wrapped, model, head = self.wrapped, self.module, self.head
        parallel_dims, labels = parallel_dims_of(wrapped.compiled), () if head is None else head.labels
        training = model.training and torch.is_grad_enabled()
        with_replicas = training or any(name in arguments for name in labels)
        if outer is not None:
            arguments = map_tensors(lambda x: x if x.is_floating_point() else to_whole(x), arguments)
        with agreement(parallel_dims, with_replicas=with_replicas and outer is None) as agreed:
            self._check(arguments, is_outermost=outer is None)
            device, host = batch_device(model, arguments), host_batch(arguments)
            agreed.facts |= self._facts(host)
            fused = self.fusion.read(device_batch(arguments, device)) if self.fusion else None
            host, inputs, task = self._read(host, fused)
            if outer is not None and outer.document_starts is not None and not (fused and fused.text.starts.any()):
                inputs = {name: with_documents(each, outer.document_starts, host) for name, each in inputs.items()}
            agreed.facts["the images and clips"] = towers = fused.shapes if fused else {}
            skips_padding = not (task.reads_padding or wrapped.state.survey.foreign)
            bind = partial(wrapped.bind, inputs, skips_padding=skips_padding)
            compiled = bind(towers=towers)
            may_share = not (head is not None and task.reads_padding) and self.shares_prefixes
            shared = SharedPrefixes.of(wrapped, self.stacks[-1], host, inputs) if may_share else None
        if self.fusion and fused and self.fusion.needs_blanks(compiled, training=training):
            fused = self.fusion.with_blanks(fused, parallel_dims.dp_cp)
            compiled = bind(towers=fused.shapes)
        compiled = compiled if shared is None else shared.unfolded(compiled)
        given = device_batch({n: x for n, x in (host | arguments).items() if n not in (*labels, _COUNT)}, device)
        with self._forward_pass(outer, agreed.seed, arguments, device, with_replicas) as forward:
            run = self._run(forward, compiled, inputs, given, device)
            run.skips_padding, run.chunked = skips_padding, task.chunked
            if shared is not None:
                run.folded_stack = partial(shared.forward, run)
                run.same_tokens = None if head is None or wrapped.state.survey.foreign else shared.same_tokens(run)
            run.fuse = partial(self.fusion.embedded, fused) if self.fusion and fused else None
            given = map_tensors(as_input, given) if outer is None else given
            with wrapped.using(run):
                output = self._inside(run, original, self._for_model(run, given, task))
                fields = {} if head is None else head.finish(model, run, output, task, host.get(_COUNT))
                if outer is None:
                    output = self._whole(run, output, fields)
                else:
                    outer.latest = run.latest or run
                    output = type(output)(**dict(output) | fields) if fields else output
                    output = map_tensors(to_whole, output) if outer.wants_whole else output
            run.head_input, run.fuse, run.folded_stack, run.extras = None, None, None, {}
        as_dict = arguments.get("return_dict", model.config.return_dict)
        return output.to_tuple() if hasattr(output, "to_tuple") and not as_dict else output

    def as_it_is(self, original: Forward, args: tuple[Any, ...], kwargs: Arguments, *, is_patch: bool = False) -> Any:
        """Run the module's own code on shards. is_patch: `original` is a library's, and not the module's forward."""
        wrapped, model = self.wrapped, self.module
        training = model.training and torch.is_grad_enabled()
        with agreement(parallel_dims_of(wrapped.compiled), with_replicas=training) as agreed:
            arguments = by_keyword(original, args, kwargs)
            self._check(arguments, is_outermost=True, is_patch=is_patch)
            agreed.facts |= self._facts(host := host_batch(arguments))
            documents = document_starts(host)
            if documents is not None and self.stacks[1:]:
                raise ValueError("An encoder-decoder takes no packed documents. Give each pair a row of its own.")
        device = batch_device(model, arguments)
        args, kwargs = map_tensors(as_input, (args, kwargs))
        with self._forward_pass(None, agreed.seed, arguments, device, training) as forward:
            run = PretrainedBatch(forward, wrapped.compiled, wrapped.layer_types, {}, self.stacks[-1].stack.sequence)
            run.document_starts = documents
            # A subclass's own head may call any kernel.
            run.wants_whole = not wrapped.is_transformers_class
            loss = OwnLoss(run, model)
            with wrapped.using(run), loss.in_force():
                output = original(*args, **kwargs)
                if documents is not None and run.latest is None:
                    raise ValueError(
                        f"{type(model).__name__} ran none of the layers that seqplan splits, so its packed documents "
                        "would see each other. Give each document a row of its own."
                    )
                is_stock = wrapped.has_stock_loss() and not is_patch
                output = loss.joined(output, had_labels="labels" in arguments, is_stock=is_stock)
                return wrapped.whole_outputs(run, output)

    @contextmanager
    def _forward_pass(
        self, outer: PretrainedBatch | None, seed: int, arguments: Arguments, device: torch.device, with_replicas: bool
    ) -> Iterator[ForwardPass]:
        if outer is not None:
            yield outer.forward
            return
        training = self.module.training and torch.is_grad_enabled()
        floats = {name: x for name, x in arguments.items() if not name.endswith(("attention_mask", _COUNT))}
        with (
            self.wrapped.forward_pass(seed, floats, device, with_replicas=with_replicas, training=training) as forward,
            _numpy_stream(self.module),
        ):
            yield forward

    def _run(
        self, forward: ForwardPass, compiled: Compiled, inputs: dict[str, TextInputs], given: Arguments, device: Any
    ) -> PretrainedBatch:
        inputs = {name: replace(x, position_ids=to_device(x.position_ids, device)) for name, x in inputs.items()}
        run = self.make_run(forward, compiled, self.wrapped.layer_types, inputs, self.stacks[-1].stack.sequence)
        run.ahead = {self.module.base_model, *(found.module for found in self.stacks)} - {self.module}
        run.passing, run.is_lenient = set(given), not self.stacks[-1].known
        for name, each in inputs.items():
            if each.general_mask is not None:
                run.masks[name] = given["attention_mask"]
            elif each.real.all():
                run.masks[name] = torch.ones(1, 1, dtype=torch.bool, device=device).expand(each.real.shape)
            else:
                run.masks[name] = to_device(torch.from_numpy(each.real), device)
        return run

    def _for_model(self, run: PretrainedBatch, given: Arguments, task: Task) -> Arguments:
        if self._is_stack:
            return given
        given = {name: x for name, x in given.items() if name not in task.withheld} | {"return_dict": True}
        takes_mask = len(self.stacks) == 1 and "attention_mask" in self.stacks[0].stack.arguments
        if takes_mask and getattr(given.get("attention_mask"), "ndim", 2) == 2 and not isinstance(self.head, RowHead):
            given["attention_mask"] = run.masks[run.last]
        if isinstance(self.head, TokenHead) and self.head.balanced and run.masks[run.last].ndim == 4:
            # The model would weigh its own balance loss, which is replaced, by this mask.
            run.extras["attention_mask"] = given.pop("attention_mask")
        return given

    def _inside(self, run: PretrainedBatch, original: Forward, arguments: Arguments) -> Any:
        if self._is_stack:
            return self._stack(run, original, arguments)
        if run.fuse and self.fusion and self.module is self.fusion.base:
            arguments = run.fuse(run, arguments)
        if run.replicated:
            with run.forward.on_plain_tensors():
                return original(**arguments)
        return original(**arguments)

    def _stack(self, run: PretrainedBatch, original: Forward, arguments: Arguments) -> Any:
        found, wrapped = self.stacks[0], self.wrapped
        event = wrapped.crossing.get(found) if run.is_packed(found.stack.sequence) else None
        if run.folded_stack is not None:
            output, event = run.folded_stack(original, arguments), None
        elif event is None:
            output, event = found.crossing_documents(run, partial(found.forward, run, original, arguments))
        if run.unserved is not None:
            warn_once(run.compiled, "attention", f"{run.unserved}, so it runs its own attention on gathered keys.")
            wrapped.configs.switch_back(wrapped.pretrained)
            run.unserved = None
            return self._stack(run, original, arguments)
        if event is not None:
            return self._by_document(run, original, arguments, event)
        if found.known and found.stack.sequence == run.last:
            output["last_hidden_state"] = run.result(output["last_hidden_state"])
        return output

    def _by_document(self, run: PretrainedBatch, original: Forward, arguments: Arguments, event: Event) -> Any:
        """Unknown code that looks across tokens is given one packed document at a time."""
        found, compiled = self.stacks[0], run.compiled
        sequence, size = found.stack.sequence, run.inputs[found.stack.sequence].real.shape
        arguments = found.arguments(run, arguments)

        def piece(name: str, x: Any, rows: slice, tokens: slice) -> Any:
            if name == "position_ids":
                return x[..., rows if x.shape[-2] > 1 else slice(None), tokens]
            return x[rows, tokens].contiguous() if isinstance(x, Tensor) else x

        def of_document(rows: slice, tokens: slice) -> Any:
            output = self._read_ahead(run, original, {n: piece(n, x, rows, tokens) for n, x in arguments.items()})
            if any(x.ndim < 3 or x.shape[1] != tokens.stop - tokens.start for x in tensors_in(output)):
                raise ValueError(f"{refusal}, and returns more than a value for each token. {mend}")
            return output

        refusal = f"{event.module} mixes tokens outside attention, in {event.op}"
        mend = "Give each document a row of its own."
        others = [x for name, x in arguments.items() if name != "position_ids"]
        by_token = all(
            isinstance(x, Tensor) and x.shape[:2] == size for x in others if any(True for _ in tensors_in(x))
        )
        parallel_dims = parallel_dims_of(compiled)
        if self.wrapped.family is not None and not self.wrapped.family.mixing:
            raise ValueError(
                f"{refusal}, and so across packed documents. Name it in sequences.{sequence}.gather, to run it on "
                "each alone."
            )
        if not by_token or (compiled.spec.topology.weights != "replicated" and parallel_dims.dp > 1):
            raise ValueError(f"{refusal}, and so across packed documents. {mend}")
        self.wrapped.crossing[found] = event
        message = f"{event} may look across packed documents, so the model runs on one document at a time."
        warn_once(compiled, "documents", message)
        output = by_document(compiled.shape(sequence).rows, of_document, 1, 0)
        run.latest = None
        return output

    def _whole(self, run: PretrainedBatch, output: Any, fields: Arguments) -> Any:
        """The head's losses are whole already."""
        if not fields:
            return self.wrapped.whole_outputs(run, output)
        losses = {name: fields[name] for name in ("loss", "aux_loss") if name in fields}
        others = {name: x for name, x in (dict(output) | fields).items() if name not in losses}
        others = self.wrapped.whole_outputs(run, others, also=list(tensors_in(losses)))
        return type(output)(**others, **losses)

    def _facts(self, arguments: Arguments) -> dict[str, object]:
        tensors = {name: x for name, x in sorted(arguments.items()) if isinstance(x, Tensor)}
        shapes = {name: x.shape for name, x in tensors.items()}
        return {"the plan": self.wrapped.fingerprint, **facts_of(self.module, arguments), "the shape": shapes}

    def _check(self, arguments: Arguments, *, is_outermost: bool, is_patch: bool = False) -> None:
        """Refuse what cannot be honoured."""
        model, label = self.module, f"A context-parallel {type(self.module).__name__}"
        if is_outermost:
            self.wrapped.refresh()
        for module in (model, *(found.module for found in self.stacks)):
            if OWN_ATTENTION in vars(module) and (current := implementation_of(module.config)) != IMPLEMENTATION:
                raise ValueError(f"{label} had its attention switched to {current}, which would see only a shard.")
        if cache := [name for name in arguments if name in ("cache", "past_key_values", "cache_params", "mems")]:
            raise ValueError(f"{label} cannot take {cache[0]}. Call it inside runtime.without_cp(model).")
        if arguments.get("output_attentions", model.config.output_attentions):
            raise ValueError(f"{label} never builds the attention weights. Leave out output_attentions.")
        if is_patch or not (is_outermost and self.is_stock):
            return
        known = [*_OPTIONS, *argument_names([found.stack for found in self.stacks]), *self.wrapped.media_arguments]
        if self.head is not None:
            known += [*self.head.labels, *self.head.options, _COUNT]
        if unknown := [name for name in arguments if name not in known]:
            raise ValueError(f"{label} does not know how to split {', '.join(unknown)}. Leave it out of the batch.")
        check_count(self.wrapped.compiled, arguments.get(_COUNT))

    def _read(self, arguments: Arguments, fused: Fused | None) -> tuple[Arguments, dict[str, TextInputs], Task]:
        head, config, stacks = self.head, self.module.config, [each.stack for each in self.stacks]
        if self._is_stack and not self.stacks[0].known:
            return arguments, {stacks[0].sequence: read_unknown(arguments)}, Task(reads_padding=True)
        ignore_index = self.wrapped.compiled.spec.loss.ignore_index
        if head is not None and stacks[1:] and stacks[-1].memory:
            source = "labels" if isinstance(head, TokenHead) else "input_ids"
            arguments = with_decoder_ids(config, arguments, source, ignore_index)
        choices = isinstance(head, RowHead) and head.choices
        flat = flat_choices(arguments, stacks[0].arguments) if choices else arguments
        inputs = {stacks[0].sequence: fused.text} if fused else read_sequences(config, stacks, flat)
        if head is None:
            return arguments, inputs, Task(reads_padding=self.wrapped.running() is not None)
        task = head.read(self.module, arguments, inputs[stacks[-1].sequence], ignore_index)
        if task.drops_logits and (self.wrapped.keeps_logits or has_caller_hooks(self.module)):
            task = replace(task, chunked=False, drops_logits=False)
        return arguments, inputs, task


@contextmanager
def _numpy_stream(model: Any) -> Iterator[None]:
    """Seed numpy's generator from torch's, which the ranks share here."""
    if not (model.training and getattr(model.config, "apply_spec_augment", False)):
        yield
        return
    state = np.random.get_state()
    np.random.seed(draw_seed() % (1 << 32))
    try:
        yield
    finally:
        np.random.set_state(state)
