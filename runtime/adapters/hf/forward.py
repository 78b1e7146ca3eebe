"""The forward of a wrapped transformers model: agree on the batch, bind the plan, run the model, add the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from planner.backend import Attention, Compiled, Row, Shape
from runtime.adapters.common.batch_metadata import TextInputs, batch_device, device_batch, host_batch
from runtime.adapters.common.rng_streams import Streams
from runtime.adapters.hf.attention_interface import IMPLEMENTATION
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import RUN_KEYWORD, Run
from runtime.adapters.hf.family_schema import Family
from runtime.adapters.hf.heads import Head, RowHead, Task, TokenHead
from runtime.adapters.hf.inputs import Arguments, argument_names, flat_choices, read_sequences, with_decoder_ids
from runtime.adapters.hf.mixing_probe import refuse_unseen_mixers
from runtime.adapters.hf.multimodal.fusion import Fused, Fusion
from runtime.adapters.hf.multimodal.towers import SplitTower
from runtime.base.patching import Forward, by_keyword
from runtime.base.readback import to_device
from runtime.base.rng import draw_seed, stream
from runtime.comm.collectives import shared_input
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.loss.cross_entropy import check_count
from runtime.parallel.grad_sync import Averager
from runtime.parallel.weight_sync import Weights

_OPTIONS = (
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_attentions",
    "output_router_logits",
    "is_causal",
)
_COUNT = "num_items_in_batch"
VARIANT_KEYWORD = "seqplan_variant"
"""Takes the `forward` of an `CPForward` that serves one call in place of the module's own, with another head or run.

It is not the entry itself, since FSDP2's mixed precision copies each dataclass among a module's arguments.
"""


@dataclass(eq=False)
class Wrapped:
    """What all the entries of one model share. own_head: its head is unknown, and so may read any position."""

    compiled: Compiled
    family: Family
    weights: Weights
    averager: Averager
    own_head: bool
    _general: dict[str, Compiled] = field(default_factory=dict)
    _probed: set[SplitStack] = field(default_factory=set)
    _probing: bool = False

    @cached_property
    def fingerprint(self) -> str:
        return self.compiled.spec.model_dump_json(exclude={"model"})

    def bind(self, inputs: dict[str, TextInputs], *, unpadded: str | None, towers: dict[str, Shape]) -> Compiled:
        """unpadded: the sequence, if any, whose padding is left to a mask."""
        shapes = {name: each.shape() for name, each in inputs.items()} | towers
        if self._probing:
            shapes = {name: Shape((Row((1,) * shape.length),)) for name, shape in shapes.items()}
        if unpadded is not None:
            shapes[unpadded] = Shape((Row((shapes[unpadded].length,)),), shapes[unpadded].batch)
        kinds = {name: layer for name, layer in self.compiled.spec.attention.items() if layer.sequence in inputs}
        for sequence, each in inputs.items():
            if each.general_mask is not None:
                return self._with_general_mask(sequence).bind_shapes(shapes, dict.fromkeys(kinds, each.general_mask))
        if self._probing:
            return self.compiled.bind_shapes(shapes, {name: np.ones((1, 1), dtype=bool) for name in _general(kinds)})
        if general := _general(kinds):
            raise ValueError(f"attention.{general[0]} has `mask: general`, so each batch needs a 4-D attention_mask.")
        return self.compiled.bind_shapes(shapes)

    def probe(self, stacks: list[SplitStack], arguments: Arguments) -> None:
        """Try each stack at its first use, and again for as long as it fails."""
        group = parallel_dims_of(self.compiled).cp
        for found in stacks:
            # A stack that does not take token ids can be tried only on the input that it is given.
            if (
                found not in self._probed
                and not self._probing
                and found.stack.arguments[0] in (*arguments, "input_ids")
            ):
                self._probing = True
                try:
                    prefix = ".".join(filter(None, (self.family.prefix, found.stack.module)))
                    refuse_unseen_mixers(found, prefix, arguments, group)
                finally:
                    self._probing = False
                self._probed.add(found)

    def _with_general_mask(self, sequence: str) -> Compiled:
        """The plan for batches that bring a 4-D mask, which replaces the model's own."""
        if sequence not in self._general:
            user_spec, update = self.compiled.user_spec, {"mask": "general", "window": None, "chunk": None}
            attention = {
                name: layer.model_copy(update=update if layer.sequence == sequence else {})
                for name, layer in user_spec.attention.items()
            }
            self._general[sequence] = self.compiled.with_spec(user_spec.model_copy(update={"attention": attention}))
        return self._general[sequence]


@dataclass(eq=False)
class CPForward:
    """A module that a caller may call: the model, its base model or one of its stacks.

    stacks: those that it runs. head: None where it has none. fusion: where it runs towers before them.
    """

    wrapped: Wrapped
    module: Any
    stacks: list[SplitStack]
    head: Head | None = None
    make_run: Callable[..., Run] = Run
    fusion: Fusion | None = None

    def forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if VARIANT_KEYWORD in kwargs:
            return kwargs.pop(VARIANT_KEYWORD)(original, *args, **kwargs)
        arguments = by_keyword(original, args, kwargs)
        if RUN_KEYWORD in arguments:
            return self._inside(arguments[RUN_KEYWORD], original, arguments)
        model, head, parallel_dims = self.module, self.head, parallel_dims_of(self.wrapped.compiled)
        labels = () if head is None else head.labels
        training = model.training and torch.is_grad_enabled()
        with agreement(parallel_dims, with_replicas=training or any(name in arguments for name in labels)) as agreed:
            self._check(arguments)
            device, host = batch_device(model, arguments), host_batch(arguments)
            agreed.facts |= _facts(self.wrapped, model, host)
            fused = self.fusion.read(device_batch(arguments, device)) if self.fusion else None
            host, inputs, task = self._read(host, fused)
            agreed.facts["the images and clips"] = towers = fused.shapes if fused else {}
            last = self.stacks[-1].stack.sequence
            bind = partial(self.wrapped.bind, inputs, unpadded=last if task.reads_padding else None)
            compiled = bind(towers=towers)
        if self.fusion and fused and self.fusion.needs_blanks(compiled, training=training):
            fused = self.fusion.with_blanks(fused, parallel_dims.dp_cp)
            compiled = bind(towers=fused.shapes)
        if training:
            self.wrapped.weights.share()
        arguments = device_batch({n: x for n, x in (host | arguments).items() if n not in (*labels, _COUNT)}, device)
        inputs = {name: replace(x, position_ids=to_device(x.position_ids, device)) for name, x in inputs.items()}
        self.wrapped.probe(self.stacks, arguments)
        run = self.make_run(
            compiled,
            {module: kind for part in self._parts for module, kind in part.kinds.items()},
            inputs=inputs,
            last=last,
            head_sees=task.sees,
            fuse=partial(self.fusion.embedded, fused) if self.fusion and fused else None,
            streams=Streams(agreed.seed, parallel_dims.dp_cp.index, device),
            key_masks={last: to_device(torch.from_numpy(inputs[last].real), device)} if task.reads_padding else {},
        )
        given = {name: self._shared(name, x) for name, x in arguments.items()}
        with run.streams.shared(), _numpy_stream(self.wrapped.family, model):
            with run.scope:
                output = self._inside(run, original, given | {"return_dict": True, RUN_KEYWORD: run})
            if head is not None:
                output = type(output)(**dict(output) | head.finish(model, run, output, task, host.get(_COUNT)))
        run.handed.clear()
        run.extras.clear()
        self.wrapped.averager.watch_outputs(output)
        return output if arguments.get("return_dict", model.config.return_dict) else output.to_tuple()

    @property
    def _parts(self) -> list[SplitStack | SplitTower]:
        return [*self.stacks, *(self.fusion.towers if self.fusion else ())]

    def _inside(self, run: Run, original: Forward, arguments: Arguments) -> Any:
        if self.module is self.stacks[0].module:
            return self.stacks[0].forward(run, original, arguments)
        if run.fuse and self.fusion and self.module is self.fusion.base:
            arguments = run.fuse(run, arguments)
        if isinstance(self.head, TokenHead) and self.head.balanced:
            # The model would weigh its own balance loss, which is replaced, by a mask that may be 4-D.
            arguments = {name: x for name, x in arguments.items() if name != "attention_mask"}
        return original(**arguments)

    def _check(self, arguments: Arguments) -> None:
        """Refuse what cannot be honoured."""
        model, label = self.module, f"A context-parallel {type(self.module).__name__}"
        for config in (model.config, *(stack.module.config for stack in self.stacks)):
            if (current := config._attn_implementation) != IMPLEMENTATION:
                raise ValueError(f"{label} had its attention switched to {current}, which would see only a shard.")
        if cache := {"cache", "past_key_values"} & arguments.keys():
            raise ValueError(f"{label} cannot take {cache.pop()}. Call it inside runtime.without_cp(model).")
        if arguments.get("output_attentions", model.config.output_attentions):
            raise ValueError(f"{label} never builds the attention weights. Leave out output_attentions.")
        known = [*_OPTIONS, *argument_names([each.stack for each in self.stacks])]
        known += self.fusion.media.arguments if self.fusion else ()
        if self.head is not None:
            known += [*self.head.labels, *self.head.options, _COUNT]
        if unknown := [name for name in arguments if name not in known]:
            raise ValueError(f"{label} does not know how to split {', '.join(unknown)}. Leave it out of the batch.")
        check_count(self.wrapped.compiled, arguments.get(_COUNT))

    def _read(self, arguments: Arguments, fused: Fused | None) -> tuple[Arguments, dict[str, TextInputs], Task]:
        head, config, stacks = self.head, self.module.config, [each.stack for each in self.stacks]
        ignore_index = self.wrapped.compiled.spec.loss.ignore_index
        if head is not None and stacks[1:] and stacks[-1].memory:
            source = "labels" if isinstance(head, TokenHead) else "input_ids"
            arguments = with_decoder_ids(config, arguments, source, ignore_index)
        choices = isinstance(head, RowHead) and head.choices
        flat = flat_choices(arguments, stacks[0].arguments) if choices else arguments
        inputs = {stacks[0].sequence: fused.text} if fused else read_sequences(config, stacks, flat)
        last = inputs[stacks[-1].sequence]
        if head is not None:
            return arguments, inputs, head.read(self.module, arguments, last, ignore_index)
        return (
            arguments,
            inputs,
            Task(reads_padding=self.wrapped.own_head and not (last.real.all() or last.starts.any())),
        )

    def _shared(self, name: str, value: Any) -> Any:
        if name == "encoder_outputs":
            return (self._shared("", value[0]), *value[1:])
        return shared_input(parallel_dims_of(self.wrapped.compiled).cp, value) if isinstance(value, Tensor) else value


@dataclass(eq=False)
class OwnHead:
    """A model whose head no family describes. It is replicated code, and each stack that it calls is an entry."""

    wrapped: Wrapped
    module: nn.Module

    def forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        model, parallel_dims = self.module, parallel_dims_of(self.wrapped.compiled)
        training = model.training and torch.is_grad_enabled()
        with agreement(parallel_dims, with_replicas=training) as agreed:
            arguments = by_keyword(original, args, kwargs)
            agreed.facts |= _facts(self.wrapped, model, {n: x for n, x in arguments.items() if isinstance(x, Tensor)})
            if "labels" in arguments:
                self._refuse_own_loss()
        if training:
            self.wrapped.weights.share()
        with stream(agreed.seed, next(model.parameters()).device), _numpy_stream(self.wrapped.family, model):
            output = original(*args, **kwargs)
        if isinstance(output, dict) and output.get("loss") is not None:
            self._refuse_own_loss()
        self.wrapped.averager.watch_outputs(output)
        return output

    def _refuse_own_loss(self) -> None:
        compiled, label = self.wrapped.compiled, f"{type(self.module).__name__} computes a loss of its own"
        if parallel_dims_of(compiled).dp_cp.size > parallel_dims_of(compiled).cp.size:
            raise ValueError(
                f"{label}, which cannot be joined over replicas. Compute it from the outputs, or use dp 1."
            )
        if compiled.spec.loss != type(compiled.spec.loss)():
            raise ValueError(f"{label}, which the spec's `loss` cannot change. Remove that section.")


def _general(kinds: dict[str, Attention]) -> list[str]:
    return [name for name, layer in kinds.items() if layer.mask == "general"]


def _facts(wrapped: Wrapped, model: nn.Module, arguments: Arguments) -> dict[str, object]:
    facts = {"the plan": wrapped.fingerprint, **arguments}
    if "encoder_outputs" in arguments:
        facts["encoder_outputs"] = arguments["encoder_outputs"][0]
    facts["the shape"] = {name: x.shape for name, x in sorted(facts.items()) if isinstance(x, Tensor)}
    return facts | {"training mode": model.training, "grad mode": torch.is_grad_enabled()}


@contextmanager
def _numpy_stream(family: Family, model: Any) -> Iterator[None]:
    """Seed numpy's generator from torch's, which the ranks share here."""
    if not (family.numpy_draws and model.training and getattr(model.config, family.numpy_draws, False)):
        yield
        return
    state = np.random.get_state()
    np.random.seed(draw_seed() % (1 << 32))
    try:
        yield
    finally:
        np.random.set_state(state)
