"""The forward of a wrapped plain model, and of the modules where its split begins or is suspended."""

import inspect
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.common.forward_context import Batch
from runtime.adapters.common.gathered import run_gathered
from runtime.adapters.module import inputs
from runtime.adapters.module.match_spec import Structure
from runtime.adapters.module.op_call import mapped, tensors_in
from runtime.adapters.module.outputs import whole_outputs
from runtime.adapters.module.placement import Place, Run
from runtime.adapters.module.recompute_context import RecomputeContext
from runtime.adapters.module.sdpa_guard import guard
from runtime.adapters.module.sharded_tensor import NOT_COMPILED, Shard, local, placed, split, whole, whole_shape
from runtime.base.patching import Forward, override_forward
from runtime.base.rng import stream
from runtime.base.torch_internals import in_backward, under_compile
from runtime.comm.collectives import shared_input
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel.grad_sync import Averager
from runtime.parallel.weight_sync import Weights


def wrap_plain(compiled: Compiled, model: nn.Module) -> None:
    wrapper = PlainModel(compiled, model, Structure.of(compiled, model))
    wrapper.install()


class PlainModel:
    def __init__(self, compiled: Compiled, model: nn.Module, structure: Structure) -> None:
        self._compiled, self._model, self._structure = compiled, model, structure
        self._weights, self._recall = Weights(compiled, model), RecomputeContext()

    def install(self) -> None:
        self._weights.share()
        self._averager = Averager.of(self._compiled, self._model)
        for module in self._structure.gathered:
            override_forward(module, partial(self._gathered, module))
        for module in self._structure.sharded:
            override_forward(module, partial(self._sharded, module))
        for module in self._structure.kinds:
            override_forward(module, partial(self._attending, module))
        override_forward(self._model, self._forward)

    @cached_property
    def _fingerprint(self) -> str:
        masks = {name: mask.digest for name, mask in self._compiled.masks.items()}
        return f"{self._compiled.spec.model_dump_json()} {self._compiled.shapes} {masks}"

    def _forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if under_compile():
            raise ValueError(NOT_COMPILED)
        model, parallel_dims = self._model, parallel_dims_of(self._compiled)
        training = model.training and torch.is_grad_enabled()
        with agreement(parallel_dims, with_replicas=training) as agreed:
            call = inspect.signature(original).bind(*mapped(whole, args), **mapped(whole, kwargs))
            arguments = {name: value for name, value in (call.arguments | call.kwargs).items() if value is not None}
            compiled = inputs.bind(self._compiled, arguments)
            agreed.facts |= {"the plan": self._fingerprint, "training mode": model.training}
            agreed.facts |= {"grad mode": torch.is_grad_enabled(), **_facts(arguments)}
        if training:
            self._weights.share()
        names = {module: name for name, module in model.named_modules()}
        run = Run(Batch(compiled, self._structure.kinds), names, self._recall.count)
        device = next(chain(model.parameters(), tensors_in(arguments), [torch.empty(0)])).device
        found: list[Tensor] = []
        # Code that sees whole tensors is replicated, so it draws from a stream that the group shares.
        with self._recall.running(run), stream(agreed.seed, device), guard(run, self._structure.gathered):
            for name, value in call.arguments.items():
                many = call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                entered = {k: self._enter(run, k, v) for k, v in (value if many else {name: value}).items()}
                call.arguments[name] = entered if many else entered[name]
            output = whole_outputs(original(*call.args, **call.kwargs), found)
        self._check(run)
        # The graph keeps the run alive, for the recomputations that look it up.
        for node in {x.grad_fn for x in found} - {None}:
            node.metadata[run] = None  # type: ignore[union-attr,index]
        self._averager.watch_outputs(found)
        return output

    def _enter(self, run: Run, name: str, value: Any) -> Any:
        """An argument as the model gets it. Masks stay whole, since attention needs all of them."""
        compiled = run.batch.compiled
        if any(x.requires_grad for x in tensors_in(value)):
            value = mapped(partial(shared_input, parallel_dims_of(compiled).cp), value)
        dims = inputs.token_dims(compiled, name) if name in compiled.spec.tensors and value is not None else {}
        if len(dims) != 1 or value.dtype == torch.bool or "mask" in name:
            return value
        [(dim, sequence)] = dims.items()
        return value if compiled.spec.sequences[sequence].modules else split(value, Place(run, sequence, dim))

    def _check(self, run: Run) -> None:
        if not run.attended:
            cause = f" It calls {', '.join(run.mixed.values())} on the whole sequence." if run.mixed else ""
            raise ValueError(
                f"The attention of {type(self._model).__name__} cannot be found: it made no call of "
                f"F.scaled_dot_product_attention over the sequences of the spec's `attention`.{cause} "
                "Call that function, check `tensors` and `modules`, or call runtime.attention in the model."
            )
        for witness, version, where in run.borrowed:
            if witness._version != version:
                raise ValueError(
                    f"{where} takes some tokens of a shard and later changes them in place, which would change only "
                    "a copy. Assign to the tensor itself, or write the operation out of place."
                )

    def _sharded(self, module: nn.Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The split begins at the first float argument. The others are cut where they meet it."""
        run, sequence = self._recall.current(), self._structure.sharded[module]
        given = list(tensors_in((args, kwargs)))
        x = next((x for x in given if x.is_floating_point()), next(iter(given), None))
        if run is None or x is None or isinstance(x, Shard) or sequence not in run.batch.compiled.shapes:
            return original(*args, **kwargs)
        shard = split(x, Place(run, sequence, self._token_dim(run, module, sequence, x)))
        args, kwargs = mapped(lambda each: shard if each is x else each, (args, kwargs))
        return original(*args, **kwargs)

    def _token_dim(self, run: Run, module: nn.Module, sequence: str, x: Tensor) -> int:
        """Where several dims have the sequence's length, that of the model's arguments wins."""
        compiled = run.batch.compiled
        length = compiled.shape(sequence).length
        listed = [
            d for name in compiled.spec.tensors for d, s in inputs.token_dims(compiled, name).items() if s == sequence
        ]
        for dim in (*listed, 1, *range(x.ndim)):
            if dim < x.ndim and x.shape[dim] == length:
                return dim
        raise ValueError(
            f"{run.names[module]} takes a tensor of shape {list(x.shape)}, but {sequence} has {length} tokens. If the "
            f"model adds or merges tokens before it, give sequences.{sequence}.length and leave it out of `tensors`."
        )

    def _attending(self, module: nn.Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        result, run = original(*args, **kwargs), self._recall.current()
        if run is not None and not in_backward() and module not in run.batch.attended:
            raise ValueError(
                f"{run.names[module]} ({type(module).__name__}) is named in attention.{self._structure.kinds[module]}"
                ".modules, but its attention cannot be found: it made no call of F.scaled_dot_product_attention on a "
                "shard of that kind's sequences. Check `sequence`, `kv_sequence` and where the split begins."
            )
        return result

    def _gathered(self, module: nn.Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        shards = [x for x in tensors_in((args, kwargs)) if isinstance(x, Shard)]
        run, sequence = shards[0].place.run if shards else self._recall.current(), self._structure.gathered[module]
        if run is None or sequence not in run.batch.compiled.shapes:
            return original(*args, **kwargs)
        label = f"{run.names[module]} ({type(module).__name__})"
        if not run.is_packed(sequence):
            result = original(*mapped(whole, args), **mapped(whole, kwargs))
            if not shards:
                return result
            place, dims = shards[0].place, len(whole_shape(shards[0]))
            return mapped(
                lambda x: split(x, place) if x.ndim == dims and x.shape[place.dim] == place.size else x, result
            )
        if not shards or any(x.place != Place(run, sequence, shards[0].place.dim) for x in shards):
            raise ValueError(
                f"{label} must run on each packed document, but is not given shards of {sequence} with the tokens in a "
                "dim of their own. Gather around a module that contains it, and begin the split before that."
            )

        def on_document(pieces: list[Tensor], _: Tensor | None) -> object:
            own = dict(zip(map(id, shards), pieces, strict=True))
            own_args, own_kwargs = mapped(lambda x: own.get(id(x), x), (args, kwargs))
            return original(*own_args, **own_kwargs)

        place, dims = shards[0].place, len(whole_shape(shards[0]))
        rows = None if dims < 3 else int(place.dim == 0)
        result = run_gathered(
            run.batch,
            sequence,
            label,
            on_document,
            [*map(local, shards)],
            dim=place.dim,
            batch_dim=rows,
            training=False,
        )
        return placed(run.batch.without_filler(result, place.dim, sequence), place)


def _facts(arguments: dict[str, Any]) -> dict[str, object]:
    """What the ranks compare. Other objects have no text that is the same in every process."""
    facts: dict[str, object] = {}
    for name, value in arguments.items():
        facts[name] = value if isinstance(value, Tensor | bool | int | float | str) else type(value).__name__
        if not isinstance(value, Tensor):
            facts |= {f"{name}[{index}]": x for index, x in enumerate(tensors_in(value))}
    return facts
