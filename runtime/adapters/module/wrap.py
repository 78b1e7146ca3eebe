"""The forward of a wrapped plain model, and the modules where its split begins or is suspended."""

import inspect
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.module import inputs
from runtime.adapters.module.layer_types import PlainBatch
from runtime.adapters.module.match_spec import Structure
from runtime.base.patching import Forward, override_forward
from runtime.base.torch_internals import in_backward, not_traced
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.sharded_tensor.boundary import as_input, to_whole
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.batch_metadata import batch_device
from runtime.wrapper.context import Batch
from runtime.wrapper.forward import Wrapper, facts_of
from runtime.wrapper.gathered import GatheredModule
from runtime.wrapper.hooks import LocalShapeHook
from runtime.wrapper.module_calls import ModuleRule
from runtime.wrapper.module_modes import MakeRegion, Policy
from runtime.wrapper.multihead import NoWeights
from runtime.wrapper.regions import Args, Kwargs, VouchedRegion


def wrap_plain(compiled: Compiled, model: nn.Module) -> None:
    Structure.of(compiled, model)
    wrapper = PlainModel(compiled, model)
    wrapper.install()
    override_forward(model, wrapper.forward)


class PlainModel(Wrapper):
    def policy(self) -> Policy:
        self._structure = Structure.of(self.compiled, self.model)
        return _PlainPolicy(self._structure)

    @cached_property
    def _fingerprint(self) -> str:
        masks = {name: mask.digest for name, mask in self.compiled.masks.items()}
        return f"{self.compiled.spec.model_dump_json()} {self.compiled.shapes} {masks}"

    @not_traced
    def forward(self, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        model, training = self.model, self.model.training and torch.is_grad_enabled()
        with agreement(parallel_dims_of(self.compiled), with_replicas=training) as agreed:
            self.refresh()
            call = inspect.signature(original).bind(*map_tensors(to_whole, args), **map_tensors(to_whole, kwargs))
            arguments = {name: value for name, value in (call.arguments | call.kwargs).items() if value is not None}
            compiled = inputs.bind(self.compiled, arguments)
            agreed.facts |= {"the plan": self._fingerprint, **facts_of(model, arguments)}
        device = batch_device(model, arguments)
        with self.forward_pass(agreed.seed, arguments, device, with_replicas=training, training=training) as forward:
            batch = PlainBatch(forward, compiled, self._structure.layer_types)
            with self.using(batch), batch.guarding_whole_attention(self._structure.gathered):
                for name, value in call.arguments.items():
                    many = call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                    entered = {k: _enter(batch, k, v) for k, v in (value if many else {name: value}).items()}
                    call.arguments[name] = entered if many else entered[name]
                output = self.whole_outputs(batch, original(*call.args, **call.kwargs), _refuse_weights)
            if not forward.attended:
                cause = ", ".join(map(str, forward.gathered.values()))
                raise ValueError(
                    f"The attention of {type(model).__name__} cannot be found: it made no call of "
                    "F.scaled_dot_product_attention over the sequences of the spec's `attention`. "
                    f"{f'It calls {cause} on the whole sequence. ' if cause else ''}"
                    "Call that function, check `tensors` and `modules`, or call runtime.attention in the model."
                )
        return output


def _enter(batch: Batch, name: str, value: Any) -> Any:
    """An argument as the model gets it. Masks stay whole, since attention needs all of them."""
    spec, value = batch.compiled.spec, map_tensors(as_input, value)
    dims = inputs.token_dims(batch.compiled, name) if name in spec.tensors and value is not None else {}
    if len(dims) != 1 or value.dtype == torch.bool or "mask" in name:
        return value
    [(dim, sequence)] = dims.items()
    return value if spec.sequences[sequence].modules else batch.distribute(value, dim, sequence)


def _refuse_weights(value: object) -> None:
    if isinstance(value, NoWeights):
        value.refuse()


class _PlainPolicy(Policy):
    hook_class = LocalShapeHook

    def __init__(self, structure: Structure) -> None:
        self._structure = structure

    def rule(self, module: nn.Module) -> ModuleRule:
        structure, rule = self._structure, ModuleRule()
        if module in structure.gathered:
            rule.body, rule.inside_hooks = GatheredModule(structure.gathered[module]), True
        if module in structure.sharded:
            rule.cut = partial(_first_float, structure.sharded[module])
        if module in structure.layer_types:
            rule.after = partial(_check_attended, module)
        return rule

    def vouched(self, module: nn.Module) -> MakeRegion | None:
        return VouchedRegion if module in self._structure.local else None


def _first_float(sequence: str, batch: Batch, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int, Placement]]:
    """The split begins at the first float argument. The others are cut where they meet it."""
    given, compiled = list(tensors_in((args, kwargs))), batch.compiled
    x = next((x for x in given if x.is_floating_point()), next(iter(given), None))
    if x is None or split_dim(x) is not None or sequence not in compiled.shapes:
        return []
    # Where several dims have the sequence's length, that of the model's arguments wins.
    length, names = compiled.shape(sequence).length, compiled.spec.tensors
    listed = [dim for name in names for dim, own in inputs.token_dims(compiled, name).items() if own == sequence]
    for dim in (*listed, 1, *range(x.ndim)):
        if dim < x.ndim and x.shape[dim] == length:
            return [(x, dim, batch.placement(sequence))]
    raise ValueError(
        f"{batch.monitor.where()} takes a tensor of shape {list(x.shape)}, but {sequence} has {length} tokens. If the "
        f"model adds or merges tokens before it, give sequences.{sequence}.length and leave it out of `tensors`."
    )


def _check_attended(module: nn.Module, batch: Batch, output: Any) -> Any:
    if not in_backward() and module not in batch.forward.attended:
        raise ValueError(
            f"{batch.monitor.where()} is named in attention.{batch.layer_types[module]}.modules, but its attention "
            "cannot be found: it made no call of F.scaled_dot_product_attention on a shard of its sequences. "
            "Check `sequence`, `kv_sequence` and where the split begins."
        )
    return output
