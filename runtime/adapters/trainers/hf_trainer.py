"""Make a transformers Trainer count replicas where it counts ranks, and leave the gradients to the wrapped model."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from planner.backend import Compiled, Keys, Loss
from runtime.adapters.stats import measured
from runtime.adapters.trainers.accelerator import OnReplicas, accelerator_refusals, fit_accelerator
from runtime.adapters.trainers.internals import require_names
from runtime.adapters.trainers.loaders import ReplicaStream, Sizes, current_sizes
from runtime.adapters.trainers.models import (
    Wrap,
    applied_plan,
    fit_optimizer,
    join_equal_groups,
    load_in_parts,
    refuse,
    save_in_parts,
    whole_optimizer_state,
)
from runtime.base.patching import Forward, Override, patched
from runtime.comm.dtensor import holds_dtensors, is_split_by_expert
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import broadcast_rng_state
from runtime.parallel.state_dict import whole_state
from runtime.wrapper.forward import Wrapper
from runtime.wrapper.stock import is_stock_experts

_IGNORED = -100
_OWN_NAMES = {"save_original_format": False}
_OPTIMIZER_PARTS = "optimizer"
# By a word in its name, what the spec calls an optimizer.
_OPTIMIZERS = {"8bit": "adamw_8bit", "adafactor": "adafactor", "muon": "muon", "sgd": "sgd", "adam": "adamw"}


def check_trainer(compiled: Compiled, trainer: Any, refusals: dict[str, object] | None = None) -> None:
    """refusals: those of a library that builds on Trainer, each with whether it holds."""
    require_names(trainer, "transformers")
    require_names(trainer.accelerator, "accelerate")
    applied = applied_plan(compiled, trainer.model)
    refuse(trainer, _refusals(applied or compiled, trainer, applied is not None) | (refusals or {}))


def fit_trainer(compiled: Compiled, trainer: Any, wrap: Wrap) -> None:
    if trainer.args.use_liger_kernel:
        _use_liger_now(trainer)
    if applied_plan(compiled, trainer.model) is None:
        wrap(compiled, trainer.model)
    for wrapper in Wrapper.within(trainer.model):
        vars(wrapper)["ranks_read_together"] = True
        wrapper.trainer_keys = _training_keys(trainer)
    fit_accelerator(compiled, trainer.accelerator, wrap)
    trainer.accelerator.weighs_short_steps = False
    trainer.accelerator.split_model(trainer.model)
    own, trainer.is_distributed_loading_by_transformers = type(trainer), False
    # The caller's subclass comes first, so that its calls of super() arrive here.
    bases = (_OnReplicas,) if own is Trainer else (own, _OnReplicas)
    trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    if compiled.spec.inputs != "local":
        trainer.args.average_tokens_across_devices = True
    trainer._seqplan_short_steps = {}
    trainer.gather_function = partial(
        trainer.accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    # These go around the subclass's methods, which need not call super().
    trainer.training_step = Override(trainer.training_step, trainer._seqplan_training_step)
    trainer.prediction_step = Override(trainer.prediction_step, trainer._seqplan_prediction_step)
    trainer.compute_loss = Override(trainer.compute_loss, trainer._seqplan_compute_loss)


def _has_split_experts(model: Any) -> bool:
    return any(map(is_split_by_expert, model.parameters()))


def _renames_experts(model: nn.Module) -> bool:
    """Their files have a tensor for each expert, but Trainer resumes by the names that weights have in memory."""
    save = getattr(type(model), "save_pretrained", None)
    has_option = save is not None and _OWN_NAMES.keys() <= inspect.signature(save).parameters.keys()
    return has_option and any(map(is_stock_experts, model.modules()))


def _training_keys(trainer: Trainer) -> Keys:
    keys: Keys = {("training", "micro_batches"): trainer.args.gradient_accumulation_steps}
    name = _optimizer_name(trainer)
    kind = next((kind for word, kind in _OPTIMIZERS.items() if word in name), None)
    return keys if kind is None else {**keys, ("training", "optimizer"): kind}


def _optimizer_name(trainer: Trainer) -> str:
    return str(trainer.args.optim if trainer.optimizer is None else type(trainer.optimizer).__name__).lower()


def _use_liger_now(trainer: Trainer) -> None:
    """Trainer would put Liger's forward in the place of the wrapped one. Its loss is left to our chunked one."""
    options = (trainer.args.liger_kernel_config or {}) | {"fused_linear_cross_entropy": False}
    if find_spec("transformers.integrations.liger") is None:
        raise ValueError("With this transformers, use_liger_kernel has replaced the loss. Turn it off, or upgrade.")
    import_module("transformers.integrations.liger").apply_liger_kernel(trainer.model, options)
    trainer.args.use_liger_kernel = False


def _refusals(compiled: Compiled, trainer: Trainer, is_wrapped: bool) -> dict[str, object]:
    args, topology, replicas = trainer.args, compiled.spec.topology, parallel_dims_of(compiled).dp
    cuts, config = topology.cuts_weights, getattr(trainer.model, "config", None)
    own_axes = "Remove it, and set topology.weights and topology.tp in the spec."
    return {
        "is context-parallel already. Apply one plan to it.": isinstance(trainer, _OnReplicas),
        f"has fsdp. {own_axes}": trainer.is_fsdp_enabled,
        f"has a model with a distributed_config. {own_axes}": (
            getattr(config, "distributed_config", None) and not _has_split_experts(trainer.model)
        ),
        "has model_init, whose models would not be wrapped. Pass the model.": trainer.model_init,
        "has auto_find_batch_size, under which ranks would part ways. Remove it.": args.auto_find_batch_size,
        "rebalances batches over all ranks. Use another train_sampling_strategy.": (
            getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
        ),
        "has average_tokens_across_devices off, but the loss is joined over replicas. Turn it on.": (
            replicas > 1 and not args.average_tokens_across_devices and compiled.spec.inputs != "local"
        ),
        "counts the targets itself, which the spec's `loss` cannot change. Remove that section.": (
            compiled.spec.loss != Loss()
        ),
        "has an optimizer of weights that are about to be cut. Apply the plan to the model before you make it.": (
            cuts and not is_wrapped and trainer.optimizer is not None
        ),
        "has Adafactor, which cannot step weights that are cut. Use another optim, or replicated weights and tp 1.": (
            cuts and trainer.optimizer is None and "adafactor" in _optimizer_name(trainer)
        ),
        f"would copy the model to {args.n_gpu} devices. Start one process for each, with torchrun.": args.n_gpu > 1,
    } | accelerator_refusals(compiled, trainer.accelerator)


class _OnReplicas(Trainer):
    """The accelerator counts replicas already. This corrects what Trainer counts itself, and weighs a short step.

    _seqplan_short_steps: the sizes of the batches in hand that are short, by the batch's id.
    _seqplan_sizes: those of the batch that is running.
    """

    accelerator: OnReplicas
    _seqplan_short_steps: dict[int, Sizes]
    _seqplan_sizes: Sizes = None
    _seqplan_state: dict[str, Any] | None = None
    _seqplan_is_part_of_a_sum = False
    optimizer: Any
    lr_scheduler: Any
    model: Any

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        wrappers = Wrapper.within(self.model)
        if "loss" in logs and wrappers and (step := wrappers[0].state.steps.last(training=True)) is not None:
            logs = logs | {f"seqplan/{name}": value for name, value in measured(step).items()}
        super().log(logs, *args, **kwargs)

    def get_tp_size(self) -> int:
        """Trainer divides the accelerator's counts by this, and they are of replicas already."""
        return 1

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator.parallel_dims.cp_tp.size

    def floating_point_ops(self, inputs: dict[str, object]) -> int:
        is_filler = self.accelerator.is_filler(self._seqplan_short_steps.get(id(inputs)))
        return 0 if is_filler else super().floating_point_ops(inputs) // self.accelerator.parallel_dims.cp_tp.size

    def num_examples(self, dataloader: object) -> int:
        stream = getattr(dataloader, "dataset", None)
        return len(stream.dataset) if isinstance(stream, ReplicaStream) else super().num_examples(dataloader)  # type: ignore[arg-type]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        output, stream = super().evaluation_loop(dataloader, *args, **kwargs), getattr(dataloader, "dataset", None)
        return output._replace(num_samples=stream.samples) if isinstance(stream, ReplicaStream) else output

    def get_batch_samples(self, epoch_iterator: Iterator[object], *args: Any, **kwargs: Any) -> Any:
        def noting_sizes() -> Iterator[object]:
            for batch in epoch_iterator:
                if sizes := current_sizes(self.accelerator.gradient_state.active_dataloader):
                    self._seqplan_short_steps[id(batch)] = sizes
                yield batch

        self._seqplan_short_steps.clear()
        return super().get_batch_samples(noting_sizes(), *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        def counted(batch: Any) -> Any:
            if not self.accelerator.is_filler(self._seqplan_sizes or self._seqplan_short_steps.get(id(batch))):
                return batch
            labels = {name: x for name in ("labels", "shift_labels") if isinstance(x := batch.get(name), Tensor)}
            return {**batch} | {name: x.new_full(x.shape, _IGNORED, dtype=torch.long) for name, x in labels.items()}

        return super()._get_num_items_in_batch([counted(batch) for batch in batch_samples], device)

    def _seqplan_uncount_fillers(self, inputs: Mapping[str, Tensor], sizes: Sizes) -> None:
        """Trainer counts the input tokens of every replica's batch, and so those of the fillers too."""
        mode, name = self.args.include_num_input_tokens_seen, getattr(self.model, "main_input_name", "input_ids")
        if sizes is None or all(sizes) or mode in ("no", False) or name not in inputs:
            return
        tokens = inputs[name]
        real, pad = torch.ones_like(tokens), getattr(self.processing_class, "pad_token_id", None)
        if mode == "non_padding":
            real = inputs.get("attention_mask", real if pad is None else tokens != pad)
        count = real.sum().long().to(self.args.device) * self.accelerator.is_filler(sizes)
        self.state.num_input_tokens_seen -= int(self.accelerator.gather(count).sum())

    @contextmanager
    def _seqplan_running(self, sizes: Sizes) -> Iterator[None]:
        filling = patched(self.accelerator.parallel_dims.losses, "is_filler", self.accelerator.is_filler(sizes))
        with filling, patched(self, "_seqplan_sizes", sizes), patched(self.accelerator, "given_sizes", (sizes,)):
            yield

    def _seqplan_training_step(
        self, original: Forward, model: nn.Module, inputs: Any, *args: object, **kwargs: object
    ) -> object:
        self._seqplan_uncount_fillers(inputs, sizes := self._seqplan_short_steps.get(id(inputs)))
        with self._seqplan_running(sizes):
            return original(model, inputs, *args, **kwargs)

    def _seqplan_prediction_step(self, original: Forward, *args: object, **kwargs: object) -> object:
        sizes, self._seqplan_is_part_of_a_sum = current_sizes(self.accelerator.gradient_state.active_dataloader), False
        with self._seqplan_running(sizes):
            loss, *others = original(*args, **kwargs)
        if sizes and loss is not None and self._seqplan_is_part_of_a_sum:
            # Trainer weighs each replica's loss by its samples, which suits a mean but not the parts of a sum.
            loss = self.accelerator.reduce(loss * (not self.accelerator.is_filler(sizes)), "mean")
        return loss, *others

    def _seqplan_compute_loss(self, original: Forward, model: nn.Module, *args: object, **kwargs: object) -> object:
        """In a short step, weigh each replica's loss so that their mean is the loss of one process."""
        parallel_dims, sizes = self.accelerator.parallel_dims, self._seqplan_sizes
        parallel_dims.losses.was_joined = False
        result = original(model, *args, **kwargs)
        if sizes is None or parallel_dims.losses.was_joined:
            return result
        divides_by_count = getattr(self, "loss_is_scaled_for_ga", None)
        if divides_by_count is None:
            divides_by_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        self._seqplan_is_part_of_a_sum = divides_by_count and kwargs.get("num_items_in_batch") is not None
        if not model.training:
            return result
        is_counted = not self.accelerator.is_filler(sizes)
        weight = float(is_counted) if self._seqplan_is_part_of_a_sum else self.accelerator.weight(sizes)
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    def create_optimizer(self, *args: object, **kwargs: object) -> Any:
        is_new = self.optimizer is None
        optimizer: Any = super().create_optimizer(*args, **kwargs)
        if is_new and _has_split_experts(self.model):
            join_equal_groups(self.model, optimizer)
        fit_optimizer(getattr(optimizer, "optimizer", optimizer))
        return optimizer

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Each rank loads its own file. In a run of another topology, those of a replica's ranks were not alike."""
        super()._load_rng_state(checkpoint)
        broadcast_rng_state(self.accelerator.parallel_dims.cp_tp, self.args.device)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model = self.model
        with ExitStack() as stack:
            if _internal_call and _renames_experts(model):
                stack.enter_context(patched(model, "save_pretrained", partial(model.save_pretrained, **_OWN_NAMES)))
            if _has_split_experts(model):
                model.save_pretrained(output_dir or self.args.output_dir)
                stack.enter_context(patched(model, "save_pretrained", lambda *args, **kwargs: None))
            elif holds_dtensors(model):
                stack.enter_context(patched(self, "_seqplan_state", whole_state(model, keep=self.args.should_save)))
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, object] | None = None) -> None:
        super()._save(output_dir, self._seqplan_state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not holds_dtensors(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        saved: dict[str, Any] = {}
        if _has_split_experts(self.model):
            save_in_parts(self.model, self.optimizer, os.path.join(output_dir, _OPTIMIZER_PARTS))
        else:
            saved = whole_optimizer_state(self.optimizer.state_dict(), keep=self.args.should_save)
        with patched(self.optimizer, "state_dict", lambda: saved):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        paths = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if checkpoint]
        if checkpoint and os.path.isdir(parts := os.path.join(checkpoint, _OPTIMIZER_PARTS)):
            load_in_parts(self.model, self.optimizer, parts)
            self.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))
            for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
            return
        if not (paths and holds_dtensors(self.model) and all(map(os.path.isfile, paths))):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # Trainer would load all of it onto the device. The optimizer cuts it as it loads.
        saved, schedule = (torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in paths)
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(schedule)
