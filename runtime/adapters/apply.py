"""`runtime.apply`: make a model, or a Trainer and its model, context-parallel in place."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from torch import nn

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.adapters.module.wrap import wrap_plain
from runtime.base.patching import is_wrapped
from runtime.base.versions import require_for_wrapping
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.parallel.grad_sync import Averager

Target = TypeVar("Target")


@overload
def apply(plan: Plan) -> Callable[[Target], Target]: ...
@overload
def apply(plan: Plan, model: Target) -> Target: ...
def apply(plan: Plan, model: Any = None) -> Any:
    """Make `model` context-parallel in place, and return it. Without a model, return the function that does.

    The model then takes the whole batch on every rank of a CP group, and gives the loss, outputs and
    gradients of one device. All ranks get the first rank's weights, cut as `topology.tp` and `topology.weights` ask.
    A model that cannot be split correctly is refused with a `ValueError`, and left as it was.

    `model` may also be a transformers `Trainer`, which then trains its model under the plan.
    """
    compiled = compiled_of(plan)
    if model is None:
        return partial(apply, plan)
    require_for_wrapping(model)
    if isinstance(model, nn.Module):
        _wrap(compiled, model)
    elif "transformers.trainer" in sys.modules and isinstance(model, sys.modules["transformers.trainer"].Trainer):
        _wrap_trainer(compiled, model)
    else:
        raise ValueError(f"model is {type(model).__name__}. Pass an nn.Module, or a transformers Trainer.")
    return model


def _wrap(compiled: Compiled, model: nn.Module) -> None:
    if any(map(is_wrapped, model.modules())):
        raise ValueError(f"This {type(model).__name__} is context-parallel already. Apply one plan to a model.")
    topology, pretrained, cut = compiled.spec.topology, None, None
    if topology.weights == "replicated" and any(map(is_fully_sharded, model.modules())):
        raise ValueError("fully_shard has been applied to this model. Set topology.weights to external.")
    # transformers is optional, and a model of its making has imported it already.
    if "transformers" in sys.modules:
        from runtime.adapters.hf.wrap import find_pretrained, wrap_pretrained

        pretrained = next(iter(find_pretrained(model)), None)
    if pretrained is None and (towers := [name for name, each in compiled.spec.sequences.items() if each.feeds]):
        raise ValueError(
            f"sequences.{towers[0]}.feeds describes the tower of a transformers model. In {type(model).__name__} the "
            f"tower's result is gathered after sequences.{towers[0]}.modules. Remove the key."
        )
    if topology.tp > 1 or topology.weights == "sharded":
        from runtime.adapters.shard_weights import prepare  # FSDP2 and DTensor are slow to import.

        cut = prepare(compiled, model, pretrained)
    (wrap_plain if pretrained is None else wrap_pretrained)(compiled, model)
    if cut is not None:
        cut()


def _wrap_trainer(compiled: Compiled, trainer: Any) -> None:
    from runtime.adapters.hf.trainer import check_trainer, fit_trainer

    applied = Averager.plan_of(trainer.model)
    if applied is not None and parallel_dims_of(applied) is not parallel_dims_of(compiled):
        raise ValueError("The Trainer's model was wrapped with another topology. Apply the same plan to both.")
    check_trainer(applied or compiled, trainer, wrapped=applied is not None)
    if applied is None:
        _wrap(compiled, trainer.model)
    fit_trainer(compiled, trainer)
