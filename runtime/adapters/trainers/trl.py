"""What TRL needs beyond Trainer: its other models, its own gathers, and the sizes that it takes from the ranks."""

import sys
import warnings
from collections import deque
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any

import accelerate.utils
import torch
from torch import nn
from transformers import Trainer

from planner.backend import Compiled
from runtime.adapters.hf.find_parts import find_pretrained
from runtime.adapters.trainers.hf_trainer import check_trainer, fit_trainer
from runtime.adapters.trainers.internals import require_names
from runtime.adapters.trainers.models import Wrap
from runtime.adapters.trainers.trl_head import install_split_head, split_divergence, take_fused_forward
from runtime.base.patching import Forward, Override, patched
from runtime.base.versions import require
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import broadcast_rng_state


def apply_to_trl(compiled: Compiled, trainer: Any, wrap: Wrap) -> None:
    require("runtime.apply on a trainer of TRL", "trl", "0.24")
    require_names(trainer, "trl")
    if has_fused_head := hasattr(sys.modules["trl.trainer.utils"], "add_fused_lm_head"):
        require_names(trainer, "trl, fused head")
    if any(_is_a(trainer, name) for name in ("GRPOTrainer", "RLOOTrainer")):
        require_names(trainer, "trl, generating")
    replicas = parallel_dims_of(compiled).dp
    check_trainer(compiled, trainer, _refusals(trainer, replicas))
    models = (trainer.model, *_other_models(trainer))
    heads = {each: take_fused_forward(each) for model in models for each in find_pretrained(model)}
    try:
        fit_trainer(compiled, trainer, wrap)
        for model in models[1:]:
            trainer.accelerator.split_model(model)
    finally:
        for pretrained, fused in heads.items():
            install_split_head(compiled, pretrained, fused)
    for name in ("_prepare_inputs", "compute_loss"):
        setattr(trainer, name, Override(getattr(trainer, name), partial(_on_replicas, trainer)))
    if hasattr(trainer, "_generate_single_turn"):
        # It finds a replica's rewards among all of them by multiplying, so all batches must be of one size.
        trainer.accelerator.pads_batches = True
        trainer._generate_single_turn = Override(trainer._generate_single_turn, partial(_as_first_rank, trainer))
        _resize_generation_batch(trainer, replicas)
    if _is_a(trainer, "SFTTrainer") and has_fused_head and compiled.spec.inputs != "local":
        trainer.prediction_step = Override(trainer.prediction_step, partial(_by_targets, trainer))


def _is_a(trainer: Trainer, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def _other_models(trainer: Trainer) -> list[nn.Module]:
    """Reference, teacher and reward models, without the DeepSpeed engine that TRL may have put around each."""
    found = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model", "reward_model")]
    found += [*getattr(trainer, "teacher_models", {}).values(), *getattr(trainer, "reward_funcs", ())]
    models = [getattr(x, "module", x) if type(x).__name__ == "DeepSpeedEngine" else x for x in found]
    return list(dict.fromkeys(x for x in models if isinstance(x, nn.Module) and x is not trainer.model))


def _generation_batch_size(args: Any, replicas: int) -> int:
    return int(args.per_device_train_batch_size * replicas * args.steps_per_generation)


def _refusals(trainer: Any, replicas: int) -> dict[str, object]:
    args = trainer.args
    refusals: dict[str, object] = {
        "splits its rollouts over ranks itself. Use GRPOTrainer.": _is_a(trainer, "AsyncGRPOTrainer"),
        "generates by continuous batching, whose cache is not split. Turn off use_transformers_continuous_batching.": (
            getattr(args, "use_transformers_continuous_batching", False)
        ),
    }
    if getattr(args, "generation_batch_size", None) is None or not hasattr(args, "steps_per_generation"):
        return refusals
    size, group = _generation_batch_size(args, replicas), args.num_generations
    held_out = args.per_device_eval_batch_size * replicas
    held_out_group = getattr(args, "num_generations_eval", None) or group
    return refusals | {
        f"has {replicas} replicas, which generate {size} completions at a time, and num_generations ({group}) does "
        "not divide that. Raise per_device_train_batch_size, or steps_per_generation.": size % group,
        f"has {replicas} replicas, which evaluate {held_out} completions at a time, and the number of generations "
        f"({held_out_group}) does not divide that. Raise per_device_eval_batch_size.": (
            args.eval_strategy != "no" and held_out % held_out_group
        ),
    }


def _resize_generation_batch(trainer: Any, replicas: int) -> None:
    """TRL has multiplied by the number of ranks. It does not keep which of its two sizes the script gave."""
    args = trainer.args
    if getattr(args, "generation_batch_size", None) is None:
        size = args.per_device_train_batch_size * replicas * args.gradient_accumulation_steps
    elif (size := _generation_batch_size(args, replicas)) != (before := args.generation_batch_size):
        args.generation_batch_size = size
        if trainer.is_world_process_zero():
            warnings.warn(
                f"generation_batch_size is {size} and not {before}, since a CP group generates as one process. "
                f"If you asked for {before}, set steps_per_generation={args.steps_per_generation * before // size} "
                "in its place.",
                stacklevel=4,
            )
    for name, log in getattr(trainer, "_logs", {}).items():
        if isinstance(log, deque):
            trainer._logs[name] = deque(log, maxlen=size)


def _on_replicas(trainer: Trainer, original: Forward, /, *args: object, **kwargs: object) -> object:
    accelerator = trainer.accelerator
    if accelerator.pads_batches:
        # It shuffles what it has generated. After resuming at another topology, a replica's ranks would differ.
        broadcast_rng_state(accelerator.parallel_dims.cp_tp, accelerator.device)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("trl.")]
    with ExitStack() as stack:
        # TRL imports accelerate's gathers as plain functions, which count ranks. It gets the accelerator's.
        for name, module in product(("gather", "gather_object"), modules):
            if vars(module).get(name) is getattr(accelerate.utils, name):
                stack.enter_context(patched(module, name, getattr(accelerator, name)))
        if _is_a(trainer, "DistillationTrainer"):
            module = sys.modules["trl.trainer.distillation_trainer"]
            stack.enter_context(split_divergence(accelerator.parallel_dims.cp, module))
        return original(*args, **kwargs)


def _as_first_rank(trainer: Trainer, original: Forward, /, *args: object, **kwargs: object) -> object:
    """Each rank may have an engine of its own, as under vLLM, which samples with that rank's seed."""
    result, group = original(*args, **kwargs), trainer.accelerator.parallel_dims.cp_tp
    if not getattr(trainer, "use_vllm", False):
        return result
    return group.broadcast_object(result, "share the completions")


def _by_targets(
    trainer: Trainer, original: Forward, model: nn.Module, inputs: Any, *args: object, **kwargs: object
) -> object:
    """With its fused head, SFT evaluates a mean over one replica's targets. Join those to the mean over all targets."""
    loss, *others = original(model, inputs, *args, **kwargs)
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs.get("labels")
    if trainer.accelerator.num_processes == 1 or loss is None or labels is None or trainer.compute_loss_func:
        return loss, *others
    count = labels[:, 0 if "shift_labels" in inputs else 1 :].ne(-100).sum().to(loss)
    totals = trainer.accelerator.gather_for_metrics(torch.stack([loss * count, count])[None]).sum(0)
    return totals[0] / totals[1].clamp(min=1), *others
