"""`runtime.apply`: make a model, or a trainer and its models, context-parallel in place."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar, overload

from torch import nn

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.adapters.diffusion import find_diffusion_model, wrap_diffusion
from runtime.adapters.megatron.wrap import attention_slots, wrap_megatron
from runtime.adapters.module.wrap import wrap_plain
from runtime.base.patching import is_wrapped
from runtime.base.versions import require
from runtime.comm.dtensor import axes_within, is_dtensor
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.wrapper.memory.checkpoints import prepare_checkpoints
from runtime.wrapper.memory.tiles import prepare_tiles

Target = TypeVar("Target")

_LIGHTNING = (
    ("lightning.pytorch", "Trainer"),
    ("pytorch_lightning", "Trainer"),
    ("lightning.fabric", "Fabric"),
    ("lightning_fabric", "Fabric"),
)


@overload
def apply(plan: Plan) -> Callable[[Target], Target]: ...
@overload
def apply(plan: Plan, model: Target) -> Target: ...
def apply(plan: Plan, model: object = None) -> object:
    """Make a model, or the models of a trainer, context-parallel in place.

    The model then takes the whole batch on every rank of a CP group, and gives the loss, outputs and gradients of one
    device. Under `inputs: local` each rank passes its own batch, and gets what DDP would give it. All ranks get the
    first rank's weights, cut as `topology.tp`, `ep` and `weights` ask. Collective over all ranks.

    Args:
        plan: From `planner.compile`. It need not be bound: each batch binds it.
        model: An `nn.Module`. Or a `Trainer` of transformers, TRL, sentence-transformers or Lightning, an `Accelerator`
            or a `Fabric`, which then wraps the models that it is given, and counts a replica's ranks as one process.
            Or a Megatron or MindSpeed model, or its list of chunks, of which only the attention is replaced.

    Returns:
        `model` itself. Without one, the function that applies the plan.

    Raises:
        ValueError: The model cannot be split correctly. It is left as it was.

    Example:
        >>> model = runtime.apply(planner.compile({"topology": {"cp": 2}}), model)
    """
    compiled = compiled_of(plan).at_home()
    if model is None:
        return partial(apply, plan)
    if slots := attention_slots(model):
        _refuse_local_inputs(compiled, "a Megatron model")
        wrap_megatron(compiled, slots)
    elif isinstance(model, nn.Module):
        _wrap(compiled, model)
    elif _is_a(model, "transformers.trainer", "Trainer") and _comes_from(model, "trl"):
        from runtime.adapters.trainers.trl import apply_to_trl

        apply_to_trl(compiled, model, _wrap)
    elif _is_a(model, "sentence_transformers.base.trainer", "BaseTrainer"):
        from runtime.adapters.trainers.sentence_transformers import apply_to_sentence_transformers

        apply_to_sentence_transformers(compiled, model, _wrap)
    elif _is_a(model, "transformers.trainer", "Trainer"):
        if _comes_from(model, "sentence_transformers"):
            raise ValueError(
                f"This {type(model).__name__} is of an unknown release. Install sentence-transformers>=6.3,<7."
            )
        from runtime.adapters.trainers.hf_trainer import check_trainer, fit_trainer

        check_trainer(compiled, model)
        fit_trainer(compiled, model, _wrap)
    elif _is_a(model, "accelerate", "Accelerator"):
        from runtime.adapters.trainers.accelerator import apply_to_accelerator

        apply_to_accelerator(compiled, model, _wrap)
    elif any(_is_a(model, *each) for each in _LIGHTNING):
        from runtime.adapters.trainers.lightning import apply_to_lightning

        apply_to_lightning(compiled, model, _wrap)
    else:
        raise ValueError(
            f"model is {type(model).__name__}. Pass an nn.Module, a Trainer of transformers, TRL, "
            "sentence-transformers or Lightning, an Accelerator, or a Fabric."
        )
    return model


def _is_a(value: object, module: str, name: str) -> bool:
    """These libraries are optional, and whoever holds one of their objects has imported them already."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def _comes_from(value: object, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


def _wrap(compiled: Compiled, model: nn.Module) -> None:
    if any(map(is_wrapped, model.modules())):
        raise ValueError(f"This {type(model).__name__} is context-parallel already. Apply one plan to a model.")
    pretrained = None
    if any(_comes_from(module, "transformers") for module in model.modules()):
        require("runtime.apply on a transformers model", "transformers", "4.57")
        from runtime.adapters.hf.experts import as_transformers_cut_it
        from runtime.adapters.hf.find_parts import find_pretrained
        from runtime.adapters.hf.wrap import wrap_pretrained

        pretrained = next(iter(find_pretrained(model)), None)
        compiled = compiled if pretrained is None else as_transformers_cut_it(compiled, pretrained)
    topology = compiled.spec.topology
    if topology.weights == "replicated" and any(map(is_fully_sharded, model.modules())):
        raise ValueError("fully_shard has been applied to this model. Set topology.weights to external.")
    if (diffusion := find_diffusion_model(compiled, model)) is not None:
        _refuse_local_inputs(compiled, f"the diffusers model {type(model).__name__}")
    if pretrained is None:
        _refuse_local_inputs(compiled, f"the plain module {type(model).__name__}")
    _refuse_other_parallelism(compiled, model)
    if pretrained is None and (towers := [name for name, each in compiled.spec.sequences.items() if each.feeds]):
        raise ValueError(
            f"sequences.{towers[0]}.feeds describes the tower of a transformers model. In {type(model).__name__} the "
            f"tower's result is gathered after sequences.{towers[0]}.modules. Remove the key."
        )
    # Each `prepare` refuses what it cannot do, and returns the step that does it once the model is wrapped.
    steps = []
    if topology.cuts_weights:
        from runtime.adapters.shard_weights import prepare  # FSDP2 and DTensor are slow to import.

        steps.append(prepare(compiled, model, pretrained))
    if compiled.spec.memory.mlp_tiles > 1:
        steps.append(prepare_tiles(compiled, model if pretrained is None else pretrained))
    if compiled.spec.memory.checkpoint == "layers":
        steps.append(prepare_checkpoints(compiled, model, pretrained))
    if diffusion is not None:
        wrap_diffusion(compiled, model, diffusion)
    else:
        (wrap_plain if pretrained is None else wrap_pretrained)(compiled, model)
    for step in steps:
        step()


def _refuse_local_inputs(compiled: Compiled, model: str) -> None:
    if compiled.spec.inputs == "local":
        raise ValueError(
            f"`inputs: local` moves tokens between the layers of a transformers language model, and not in {model}. "
            "Use `inputs: shared`."
        )


def _refuse_other_parallelism(compiled: Compiled, model: nn.Module) -> None:
    """Tensor or expert parallelism takes all its ranks to hold the same tokens. FSDP2's DTensors are gathered."""
    gathered = {id(p) for module in filter(is_fully_sharded, model.modules()) for p in module.parameters()}
    for name, parameter in model.named_parameters():
        is_gathered = id(parameter) in gathered
        if not is_gathered and is_dtensor(parameter) and axes_within(parameter, parallel_dims_of(compiled).cp):
            raise ValueError(
                f"{name} is cut over ranks of one CP group, as by tp_size or a distributed_config, but those hold "
                "different tokens. Load the model whole, and set topology.tp."
            )
