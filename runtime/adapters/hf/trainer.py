"""Make a transformers Trainer count replicas where it counts ranks, and leave the gradients to the wrapped model."""

import os
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from planner.backend import Compiled, Loss
from runtime.base.patching import Forward, Override
from runtime.comm.dtensor import cut_like, holds_dtensors
from runtime.comm.mesh import ParallelDims, parallel_dims_of
from runtime.parallel.state_dict import on_host, whole_state

_IGNORED = -100


def check_trainer(compiled: Compiled, trainer: Any, *, wrapped: bool) -> None:
    """wrapped: its model is context-parallel already."""
    args, topology, parallel_dims = trainer.args, compiled.spec.topology, parallel_dims_of(compiled)
    loading, cuts = trainer.accelerator.dataloader_config, topology.weights == "sharded" or topology.tp > 1
    own_axes = "Remove it, and set topology.weights and topology.tp in the spec."
    refusals = {
        "is context-parallel already. Apply one plan to it.": isinstance(trainer, _OnReplicas),
        f"has fsdp. {own_axes}": trainer.is_fsdp_enabled,
        f"has deepspeed. {own_axes}": trainer.is_deepspeed_enabled,
        f"has a parallelism_config. {own_axes}": getattr(trainer.accelerator, "parallelism_config", None),
        f"has a model with a distributed_config. {own_axes}": getattr(trainer.model.config, "distributed_config", None),
        "has model_init, whose models would not be wrapped. Pass the model.": trainer.model_init,
        "has torch_compile, which takes the whole model. Call .compile() on each layer.": args.torch_compile,
        "has use_liger_kernel, which replaces the loss. Remove it.": args.use_liger_kernel,
        "has auto_find_batch_size, under which ranks would part ways. Remove it.": args.auto_find_batch_size,
        "has eval_use_gather_object, which counts a sample for each rank. Remove it.": args.eval_use_gather_object,
        "has dispatch_batches, which gives each rank its own batch. Remove it.": loading.dispatch_batches,
        "has even_batches off, so a replica may run out early. Turn it on.": parallel_dims.dp > 1
        and not loading.even_batches,
        "rebalances batches over all ranks. Use another train_sampling_strategy.": (
            getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
        ),
        "has average_tokens_across_devices off, but the loss is joined over replicas. Turn it on.": (
            parallel_dims.dp > 1 and not args.average_tokens_across_devices
        ),
        "counts the targets itself, which the spec's `loss` cannot change. Remove that section.": (
            compiled.spec.loss != Loss()
        ),
        "wraps no model for topology.weights: external. Use replicated or sharded.": topology.weights == "external",
        "has an optimizer of weights that are about to be cut. Apply the plan to the model before you make it.": (
            cuts and not wrapped and trainer.optimizer is not None
        ),
        f"would copy the model to {args.n_gpu} devices. Start one process for each, with torchrun.": args.n_gpu > 1,
        f"sees {args.world_size} of the {parallel_dims.world.size} ranks. Without an accelerator, pass use_cpu=True.": (
            args.world_size != parallel_dims.world.size
        ),
        "deals batches to runs of consecutive ranks. Put the mesh's dp axes first.": (
            parallel_dims.rank // parallel_dims.cp_tp.size != parallel_dims.dp_index
            or max(parallel_dims.cp_tp.members) - min(parallel_dims.cp_tp.members) >= parallel_dims.cp_tp.size
        ),
    }
    if reason := next((text for text, applies in refusals.items() if applies), None):
        raise ValueError(f"This {type(trainer).__name__} {reason}")


def fit_trainer(compiled: Compiled, trainer: Any) -> None:
    parallel_dims, accelerator, own = parallel_dims_of(compiled), trainer.accelerator, type(trainer)
    # The caller's subclass comes first, so that its calls of super() arrive here.
    trainer.__class__ = type(own.__name__, (_OnReplicas,) if own is Trainer else (own, _OnReplicas), {})
    trainer._seqplan_ranks = parallel_dims
    trainer.args.average_tokens_across_devices = True
    accelerator.prepare_model = Override(accelerator.prepare_model, _without_ddp)
    if parallel_dims.cp_tp.size > 1:
        grid = torch.arange(parallel_dims.world.size).view(parallel_dims.dp, -1)
        # accelerate reads only the sizes of these axes.
        handles: list[Any] = [parallel_dims.dp_cp.handle or parallel_dims.cp_tp.handle, parallel_dims.cp_tp.handle]
        mesh = DeviceMesh.from_group(handles, "cpu", grid, mesh_dim_names=("dp_replicate", "cp"))
        accelerator._prepare_device_mesh = lambda: mesh
        accelerator.dataloader_config.dispatch_batches = False
        accelerator.prepare_data_loader = Override(
            accelerator.prepare_data_loader, partial(_seeding_alike, parallel_dims)
        )
        accelerator.gather = Override(accelerator.gather, partial(_from_replicas, parallel_dims))


def _without_ddp(original: Forward, model: Any, device_placement: bool | None = None, **_: bool) -> Any:
    return original(model, device_placement=device_placement, evaluation_mode=True)


def _seeding_alike(parallel_dims: ParallelDims, original: Forward, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """The workers of a replica's ranks must make the same random changes to a sample."""
    if "rank" in getattr(loader.worker_init_fn, "keywords", ()):
        loader.worker_init_fn = partial(loader.worker_init_fn, rank=parallel_dims.dp_index)
    return original(loader, *args, **kwargs)


def _from_replicas(parallel_dims: ParallelDims, original: Forward, tensor: Any) -> Any:
    def first_of_each(x: Tensor) -> Tensor:
        return torch.cat(x.tensor_split(parallel_dims.world.size)[:: parallel_dims.cp_tp.size])

    return recursively_apply(first_of_each, original(tensor))


class _OnReplicas(Trainer):
    _seqplan_ranks: ParallelDims
    _seqplan_state: dict[str, Any] | None = None
    optimizer: Any
    lr_scheduler: Any
    model: Any

    def get_tp_size(self) -> int:
        """To Trainer, the ranks that share a batch. Its `get_cp_size` would also scale the loss."""
        return self._seqplan_ranks.cp_tp.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.get_tp_size()

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples:
            self._ignore_repeats(batch_samples[-1])
        count = super()._get_num_items_in_batch(batch_samples, device)
        # Trainer divides by this, but the gather has counted each replica only once.
        return None if count is None else torch.as_tensor(count * self.get_tp_size()).round()

    def _ignore_repeats(self, batch: Any) -> None:
        """accelerate fills the last batch of an epoch with samples from the first."""
        state, parallel_dims = self.accelerator.gradient_state, self._seqplan_ranks
        if parallel_dims.dp == 1 or not state.end_of_dataloader or state.remainder <= 0 or self.compute_loss_func:
            return
        for name in ("labels", "shift_labels"):
            if isinstance(labels := batch.get(name), Tensor) and labels.dtype == torch.int64 and len(labels):
                rows = state.active_dataloader.total_batch_size // parallel_dims.dp
                # A collator that packs the samples into one row leaves no row to ignore.
                if len(labels) == rows and getattr(self.model.config, "problem_type", None) != "regression":
                    batch[name] = labels.clone()
                    batch[name][max(state.remainder - parallel_dims.dp_index * rows, 0) :] = _IGNORED

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if num_items_in_batch is not None and self.compute_loss_func is None and self.label_smoother is None:
            # Trainer multiplies the loss by the replicas, as if it held only one's targets. It holds them all.
            num_items_in_batch = num_items_in_batch * self._seqplan_ranks.dp
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = super().create_optimizer(*args, **kwargs)
        for group in optimizer.param_groups:
            # One call of these kernels cannot take tensors of several meshes.
            if len({getattr(parameter, "device_mesh", None) for parameter in group["params"]}) > 1:
                group.update({key: False for key in ("fused", "foreach") if key in group})
                vars(optimizer).pop("_step_supports_amp_scaling", None)
        return optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if holds_dtensors(self.model):
            self._seqplan_state = whole_state(self.model, keep=self.args.should_save)
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self._seqplan_state = None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        super()._save(output_dir, self._seqplan_state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saved = self.optimizer.state_dict()
        if holds_dtensors(self.model):
            whole = partial(on_host, keep=self.args.should_save)
            saved["state"] = {key: {n: whole(x) for n, x in own.items()} for key, own in saved["state"].items()}
        with patch.object(self.optimizer, "state_dict", lambda: saved):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        paths = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if checkpoint]
        if not (paths and holds_dtensors(self.model) and all(map(os.path.isfile, paths))):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        saved, schedule = (torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in paths)
        for ours, theirs in zip(self.optimizer.param_groups, saved["param_groups"], strict=True):
            theirs |= {key: ours[key] for key in ("fused", "foreach") if key in ours}
            for parameter, key in zip(ours["params"], theirs["params"], strict=True):
                own = saved["state"].get(key, {})
                own |= {name: cut_like(x.clone(), parameter) for name, x in own.items() if isinstance(x, Tensor)}
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(schedule)
