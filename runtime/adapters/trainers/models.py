"""Wrap the models that a trainer is handed, and keep their optimizers right where that cuts the weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from planner.backend import Compiled
from runtime.base.patching import Forward, override_forward, overrides_in
from runtime.comm.dtensor import cut_like
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel.fsdp_internals import compute_in
from runtime.parallel.grad_sync import Averager
from runtime.parallel.state_dict import on_host
from runtime.parallel.weight_sync import WeightSync

_REST = "_seqplan_rest"

Wrap = Callable[[Compiled, nn.Module], None]
"""What `runtime.apply` does to a module."""


def wrapped_parts(model: nn.Module) -> dict[nn.Module, Compiled]:
    return {module: plan for module in model.modules() if (plan := Averager.plan_of(module)) is not None}


def applied_plan(compiled: Compiled, model: nn.Module) -> Compiled | None:
    """The plan that the model or a part of it has already, which must run on the same ranks as `compiled`."""
    plans = wrapped_parts(model).values()
    if any(parallel_dims_of(plan).world is not parallel_dims_of(compiled).world for plan in plans):
        raise ValueError(f"This {type(model).__name__} was wrapped with another topology. Apply the same plan to both.")
    return next(iter(plans), None)


def refuse(host: object, reasons: Mapping[str, object]) -> None:
    """reasons: why a trainer cannot run the plan, each with whether it holds."""
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"This {type(host).__name__} {reason}")


def weight_refusals(compiled: Compiled, *, has_deepspeed: bool) -> dict[str, object]:
    return {
        "has deepspeed, which cuts the weights itself. Set topology.weights to replicated, and tp and ep to 1.": (
            has_deepspeed and compiled.spec.topology.cuts_weights
        ),
        "wraps no model for topology.weights: external. Use replicated or sharded.": (
            compiled.spec.topology.weights == "external" and not has_deepspeed
        ),
    }


class Wrapping:
    """Wraps models. It keeps the parameters that cutting the weights replaces, for optimizers that were made before."""

    def __init__(self, wrap: Wrap) -> None:
        self._wrap = wrap
        self._new = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._wrap,)

    def wrap(self, compiled: Compiled, model: nn.Module) -> None:
        before = dict(model.named_parameters())
        self._wrap(compiled, model)
        after = dict(model.named_parameters(remove_duplicate=False))
        self._new.update((old, after[name]) for name, old in before.items() if after[name] is not old)

    def update(self, optimizer: Optimizer) -> None:
        """Point the optimizer to the new parameters, and cut the state that it has."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if (new := self._new.get(old)) is not None:
                    group["params"][index] = new
                    if old in optimizer.state:
                        optimizer.state[new] = _cut(optimizer.state.pop(old), new)
        fit_optimizer(optimizer)


def fit_optimizer(optimizer: Optimizer) -> None:
    """Let an optimizer of cut weights step, and load a state that was saved whole."""
    meshes = [{getattr(p, "device_mesh", None) for p in group["params"]} for group in optimizer.param_groups]
    for group, own in zip(optimizer.param_groups, meshes, strict=True):
        # One call of these kernels cannot take tensors of several meshes.
        if len(own) > 1:
            group.update({key: False for key in ("fused", "foreach") if key in group})
            vars(optimizer).pop("_step_supports_amp_scaling", None)
    if any(own - {None} for own in meshes):
        optimizer.register_load_state_dict_pre_hook(_cut_on_load)


def join_equal_groups(model: nn.Module, optimizer: Optimizer) -> None:
    """Trainer makes a group for each mesh, with which a checkpoint would fit only its own topology."""
    place, groups = {parameter: index for index, parameter in enumerate(model.parameters())}, []
    for options, alike in groupby(optimizer.param_groups, lambda group: group | {"params": None}):
        parameters = [parameter for group in alike for parameter in group["params"]]
        groups.append(options | {"params": sorted(parameters, key=place.__getitem__)})
    optimizer.param_groups = groups


def whole_optimizer_state(saved: dict[str, Any], *, keep: bool) -> dict[str, Any]:
    """An optimizer's state dict on the host, for the ranks that keep it. Every rank calls this."""
    state = {key: {name: on_host(x, keep=keep) for name, x in own.items()} for key, own in saved["state"].items()}
    return saved | {"state": state}


def save_in_parts(model: nn.Module, optimizer: Optimizer, folder: str) -> None:
    """Each rank writes its own part of an optimizer's state, as a distributed checkpoint of torch. Collective."""
    from torch.distributed.checkpoint.state_dict_saver import save

    save(_state_by_name(model, optimizer), checkpoint_id=folder)


def load_in_parts(model: nn.Module, optimizer: Optimizer, folder: str) -> None:
    """At any topology. Collective."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    optimizer, parameters = getattr(optimizer, "optimizer", optimizer), dict(model.named_parameters())
    saved: Any
    for key, saved in FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        name, _, kind = key.rpartition(".")
        parameter = parameters[name]
        like = parameter if saved.size == parameter.shape else torch.empty(saved.size, device="cpu")
        optimizer.state[parameter][kind] = torch.zeros_like(like, dtype=saved.properties.dtype)
    load(_state_by_name(model, optimizer), checkpoint_id=folder)


def _state_by_name(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    states = ((name, optimizer.state.get(parameter, {})) for name, parameter in model.named_parameters())
    return {f"{name}.{kind}": x for name, state in states for kind, x in state.items()}


def fit_model(compiled: Compiled, model: nn.Module, precision: str) -> None:
    """Give a wrapped model's loss the meaning that code written for DDP expects, where that differs from one process.

    precision: a trainer's name for the dtype of its autocast. Sharded weights then travel in that dtype.
    """
    if not any(getattr(override.run, "func", None) is _with_ddp_losses for override in overrides_in(model)):
        override_forward(model, partial(_with_ddp_losses, compiled))
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "16": torch.float16}.get(precision)
    if dtype is not None and compiled.spec.topology.weights == "sharded":
        compute_in(model, dtype)


def _with_ddp_losses(compiled: Compiled, original: Forward, /, *args: object, **kwargs: object) -> object:
    parallel_dims = parallel_dims_of(compiled)
    context, before = parallel_dims.losses, parallel_dims.losses.averages_replicas
    joined_before, context.averages_replicas, context.was_joined = context.was_joined, True, False
    try:
        output = original(*args, **kwargs)
        is_joined = context.was_joined
    finally:
        context.averages_replicas, context.was_joined = before, context.was_joined or joined_before
    if not is_joined or parallel_dims.dp == 1 or kwargs.get("num_items_in_batch") is None:
        return output
    # Whoever passes this count takes the loss for one replica's part, and multiplies it by the number of replicas.
    if isinstance(output, dict):
        output["loss"] = output["loss"] / parallel_dims.dp
        return output
    return output[0] / parallel_dims.dp, *output[1:]


def average_the_rest(compiled: Compiled, model: nn.Module, others: Iterable[nn.Module] = ()) -> None:
    """Average the gradients that no wrapped part does, such as a head's. Those weights stay whole. Collective.

    others: modules outside the model that are trained with it.
    """
    modules = nn.ModuleList([model, *others])
    owned = {id(p) for part in wrapped_parts(modules) for p in part.parameters()}
    rest = nn.ParameterList(p for p in modules.parameters() if id(p) not in owned and p.requires_grad)
    if not rest or _REST in vars(model):
        return
    topology = compiled.user_spec.topology.model_copy(update={"weights": "replicated"})
    replicated = compiled.with_spec(compiled.user_spec.model_copy(update={"topology": topology}))
    WeightSync(replicated, rest).share()
    Averager.of(replicated, rest).watch_parameters()
    vars(model)[_REST] = rest


@contextmanager
def no_sync_of_parts(model: nn.Module) -> Iterator[None]:
    """`no_sync` for a module whose parts are wrapped."""
    with ExitStack() as stack:
        for module in (*model.modules(), vars(model).get(_REST)):
            if module is not None and Averager.plan_of(module) is not None and "no_sync" in vars(module):
                stack.enter_context(vars(module)["no_sync"]())
        yield


def _cut_on_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, object]:
    state, groups = dict(saved["state"]), []
    for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        groups.append(theirs | {key: ours[key] for key in ("fused", "foreach") if key in ours})
        for parameter, key in zip(ours["params"], theirs["params"], strict=True):
            if key in state:
                state[key] = _cut(state[key], parameter)
    return saved | {"state": state, "param_groups": groups}


def _cut(state: dict[str, object], parameter: Tensor) -> dict[str, object]:
    return {name: cut_like(x.clone(), parameter) if isinstance(x, Tensor) else x for name, x in state.items()}
