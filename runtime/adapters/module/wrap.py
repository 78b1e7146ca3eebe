"""The forward of a wrapped plain model, and the modules where its split begins or is suspended."""

import inspect
from functools import partial

import torch
from torch import nn

from planner.backend import Compiled
from runtime.adapters.module import inputs
from runtime.adapters.module.layer_types import PlainContext
from runtime.adapters.module.match_spec import PatternPolicy, check_entries
from runtime.base.patching import Args, Forward, Kwargs, override_forward
from runtime.base.torch_internals import in_backward, not_traced
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import as_input, to_whole
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.context import CPContext, ForwardState
from runtime.wrapper.forward import ModelCall, Wrapper, facts_of
from runtime.wrapper.module_calls import Cuts
from runtime.wrapper.module_modes import Policy
from runtime.wrapper.proof import Proof
from runtime.wrapper.sdpa import NoWeights


def wrap_plain(compiled: Compiled, model: nn.Module) -> None:
    wrapper = PlainModel(compiled, model)
    wrapper.install()
    override_forward(model, wrapper.call)


class PlainModel(Wrapper):
    def policy(self, proof: Proof) -> Policy:
        check_entries(self.compiled, self.model)
        self.named = policy = PatternPolicy(self.compiled.spec, self.model)
        policy.check_overlaps(self.model)
        for module, sequence in policy.sharded.items():
            policy.rules[module].shard_inputs = partial(_first_float, sequence)
        for module in policy.layer_types:
            policy.rules[module].post_process = partial(_check_attended, module)
        return policy

    @not_traced
    def call(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        return self.forward(_PlainCall(self, self.model, original, args, kwargs))


class _PlainCall(ModelCall[PlainContext]):
    wrapper: PlainModel

    def read_inputs(self) -> dict[str, object]:
        args, kwargs = map_tensors(to_whole, self.given)
        self._call = call = inspect.signature(self.original).bind(*args, **kwargs)
        self.arguments = {name: value for name, value in (call.arguments | call.kwargs).items() if value is not None}
        self._compiled = inputs.bind(self.wrapper.compiled, self.arguments)
        return facts_of(self.module, self.arguments)

    def make_context(self, forward: ForwardState) -> PlainContext:
        return PlainContext(forward, self._compiled, self.wrapper.named.layer_types)

    def call_model(self, ctx: PlainContext) -> object:
        call = self._call
        with ctx.guarding_whole_attention(self.wrapper.named.gathered):
            for name, value in call.arguments.items():
                if call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                    call.arguments[name] = {key: _enter(ctx, key, each) for key, each in value.items()}
                else:
                    call.arguments[name] = _enter(ctx, name, value)
            return self.original(*call.args, **call.kwargs)

    def finish(self, ctx: PlainContext, output: object) -> object:
        output = self.wrapper.whole_outputs(ctx, output, _refuse_weights)
        if ctx.forward.attended:
            return output
        cause = ", ".join(map(str, ctx.monitor.gathered.values()))
        raise ValueError(
            f"The attention of {type(self.module).__name__} cannot be found: it made no call of "
            "F.scaled_dot_product_attention over the sequences of the spec's `attention`. "
            f"{f'It calls {cause} on the whole sequence. ' if cause else ''}"
            "Call that function, check `tensors` and `modules`, or call runtime.attention in the model."
        )


def _enter(ctx: CPContext, name: str, value: object) -> object:
    """An argument as the model gets it. Masks stay whole, since attention needs all of them."""
    spec, value = ctx.compiled.spec, map_tensors(as_input, value)
    dims = inputs.token_dims(ctx.compiled, name) if name in spec.tensors and value is not None else {}
    if len(dims) != 1 or value.dtype == torch.bool or "mask" in name:
        return value
    [(dim, sequence)] = dims.items()
    return value if spec.sequences[sequence].modules else ctx.distribute(value, dim, sequence)


def _refuse_weights(value: object) -> None:
    if isinstance(value, NoWeights):
        value.refuse()


def _first_float(sequence: str, ctx: CPContext, args: Args, kwargs: Kwargs) -> Cuts:
    """The split begins at the first float argument. The others are cut where they meet it."""
    given, compiled = list(tensors_in((args, kwargs))), ctx.compiled
    x = next((x for x in given if x.is_floating_point()), next(iter(given), None))
    if x is None or split_dim(x) is not None or sequence not in compiled.shapes:
        return []
    # Where several dims have the sequence's length, that of the model's arguments wins.
    length, names = compiled.shape(sequence).length, compiled.spec.tensors
    listed = [dim for name in names for dim, own in inputs.token_dims(compiled, name).items() if own == sequence]
    for dim in (*listed, 1, *range(x.ndim)):
        if dim < x.ndim and x.shape[dim] == length:
            return [(x, dim, ctx.placement(sequence))]
    raise ValueError(
        f"{ctx.monitor.where()} takes a tensor of shape {list(x.shape)}, but {sequence} has {length} tokens. If the "
        f"model adds or merges tokens before it, give sequences.{sequence}.length and leave it out of `tensors`."
    )


def _check_attended(module: nn.Module, ctx: CPContext, output: object) -> object:
    if not in_backward() and module not in ctx.forward.attended:
        raise ValueError(
            f"{ctx.monitor.where()} is named in attention.{ctx.layer_types[module]}.modules, but its attention "
            "cannot be found: it made no call of F.scaled_dot_product_attention on a shard of its sequences. "
            "Check `sequence`, `kv_sequence` and where the split begins."
        )
    return output
