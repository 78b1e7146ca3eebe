"""Make an accelerate `Accelerator` report the data-parallel rank and size, and shard and gather by those."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from planner.backend import Compiled
from runtime.adapters.trainers import loaders
from runtime.adapters.trainers.internals import require_names
from runtime.adapters.trainers.models import (
    Wrap,
    Wrapping,
    applied_plan,
    fit_model,
    refuse,
    weight_refusals,
    whole_optimizer_state,
)
from runtime.adapters.trainers.replicas import PlanMixin, gather_tensors, mix_in, seed_replicas
from runtime.base.patching import Forward, Override, override_forward, patched
from runtime.comm.dtensor import clip_grad_norm_, holds_dtensors, is_split_by_expert
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import broadcast_rng_state
from runtime.parallel.state_dict import whole_state


def accelerator_refusals(compiled: Compiled, accelerator: Accelerator) -> dict[str, object]:
    """Why an accelerator cannot run the plan, each reason with whether it holds."""
    ranks = parallel_dims_of(compiled).world.size
    kind, seen = accelerator.distributed_type, accelerator.state.num_processes
    own_axes = "Remove it, and set topology.weights and topology.tp in the spec."
    return {
        f"has fsdp. {own_axes}": kind == DistributedType.FSDP,
        "has Megatron-LM. Use runtime.core_attention there.": kind == DistributedType.MEGATRON_LM,
        f"has a parallelism_config. {own_axes}": accelerator.parallelism_config,
        **weight_refusals(compiled, has_deepspeed=kind == DistributedType.DEEPSPEED),
        "has dispatch_batches, which gives each rank its own batch. Remove it.": (
            accelerator.dispatch_batches and not _loads_by_rank(compiled)
        ),
        f"sees {seen} of the {ranks} ranks. Without an accelerator, pass use_cpu=True, or cpu=True.": seen < ranks,
        f"runs on {seen} ranks, but the plan's mesh has only {ranks}. Give the plan all of them.": seen > ranks,
    }


def _loads_by_rank(compiled: Compiled) -> bool:
    return compiled.spec.inputs == "local" and compiled.spec.topology.tp == 1


def apply_to_accelerator(compiled: Compiled, accelerator: Accelerator, wrap: Wrap) -> None:
    require_names(accelerator, "accelerate")
    refusals = {
        "is context-parallel already. Apply one plan to it.": isinstance(accelerator, OnReplicas),
        "has prepared objects for plain data parallelism. Apply the plan before you call prepare.": (
            accelerator._models or accelerator._dataloaders or accelerator._schedulers
        ),
    }
    refuse(accelerator, refusals | accelerator_refusals(compiled, accelerator))
    fit_accelerator(compiled, accelerator, wrap)


def fit_accelerator(compiled: Compiled, accelerator: Accelerator, wrap: Wrap) -> None:
    mix_in(accelerator, OnReplicas)
    accelerator._seqplan = compiled
    accelerator._seqplan_wrapping = Wrapping(wrap)
    accelerator._seqplan_watched, accelerator.pads_batches = set(), compiled.spec.inputs == "local"
    seed_replicas(parallel_dims_of(compiled), accelerator.device)


class OnReplicas(PlanMixin):
    """Mixed into an `Accelerator`. `state`, `is_main_process` and the `local_` names still speak of ranks.

    pads_batches: fill a short batch with repeats as accelerate does, for a trainer that needs equal batches.
    """

    _seqplan_watched: set[nn.Module]
    given_sizes: tuple[loaders.Sizes, ...] = ()
    """A trainer that reads several batches ahead puts the sizes of the one that runs here."""
    _seqplan_running: loaders.Sizes = None
    pads_batches = False
    weighs_short_steps = True
    """Off under a trainer that does so itself."""
    state: AcceleratorState
    device: torch.device
    gradient_state: GradientState
    dataloader_config: DataLoaderConfiguration
    distributed_type: DistributedType
    _models: list[nn.Module]
    _optimizers: list[Optimizer]
    _schedulers: list[AcceleratedScheduler]
    _dataloaders: list[object]

    @property
    def num_processes(self) -> int:
        return self.parallel_dims.dp

    @property
    def process_index(self) -> int:
        return self.parallel_dims.dp_index

    @property
    def is_last_process(self) -> bool:
        return bool(self.state.is_last_process)

    def prepare(self, *args: object, **kwargs: object) -> object:
        for model in (each for each in args if isinstance(each, nn.Module)):
            # The script may have seeded each rank since `apply`.
            seed_replicas(self.parallel_dims, self.device)
            self.split_model(model)
        if self.distributed_type == DistributedType.DEEPSPEED:
            _leave_total_batch_to_deepspeed(self.state.deepspeed_plugin.deepspeed_config, self.num_processes)
        prepared = self._stock.prepare(*args, **kwargs)
        for scheduler in self._schedulers:
            self._slow_down(scheduler)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> object:
        """A wrapped model averages its own gradients, so it is prepared as for evaluation, without DDP."""
        self.split_model(model)
        return self._stock.prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            self._seqplan_wrapping.update(optimizer)
        return self._stock.prepare_optimizer(optimizer, *args, **kwargs)

    def prepare_scheduler(self, scheduler: object) -> object:
        return self._slow_down(self._stock.prepare_scheduler(scheduler))

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: object = None
    ) -> object:
        if getattr(data_loader, "_is_accelerate_prepared", False) or _loads_by_rank(self._seqplan):
            return self._stock.prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        options, replicas, index = self.dataloader_config, self.num_processes, self.process_index
        # The workers of a replica's ranks must make the same random changes to a sample.
        if "rank" in getattr(data_loader.worker_init_fn, "keywords", ()):
            data_loader.worker_init_fn = partial(data_loader.worker_init_fn, rank=index)
        if isinstance(data_loader.dataset, IterableDataset) and not self.pads_batches:
            stream = loaders.ReplicaStream(data_loader, replicas, index, split_batches=options.split_batches)
            data_loader, replicas, index = DataLoader(stream, None, collate_fn=loaders.unchanged), 1, 0
        prepared = prepare_data_loader(
            data_loader,
            self.device,
            num_processes=replicas,
            process_index=index,
            split_batches=options.split_batches and replicas > 1,
            put_on_device=vars(self)["device_placement"] if device_placement is None else device_placement,
            rng_types=list(vars(self)["rng_types"]),
            dispatch_batches=False,
            use_seedable_sampler=options.use_seedable_sampler,
            data_seed=options.data_seed,
            non_blocking=options.non_blocking,
            use_stateful_dataloader=options.use_stateful_dataloader,
        )
        for sampler in (prepared.sampler, prepared.batch_sampler):
            if type(sampler) is BatchSamplerShard and not self.pads_batches:
                sampler.__class__ = loaders.ReplicaBatches
        prepared.begin = Override(prepared.begin, partial(_begin_epoch, self._seqplan, self.device))
        if self.weighs_short_steps:
            mix_in(prepared, loaders.NotesSizes)
        self._dataloaders.append(prepared)
        return prepared

    def backward(self, loss: Tensor, **kwargs: object) -> None:
        sizes, self._seqplan_running = self._seqplan_running, None
        if sizes is not None:
            loss = loss * self.weight(sizes)
        self._stock.backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> object:
        """torch's cannot take the weights of several meshes."""
        if not any(map(is_split_by_expert, parameters := list(parameters))):
            return self._stock.clip_grad_norm_(parameters, max_norm, norm_type)
        self._stock.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: object) -> Any:
        return self._gather(tensor, None)

    def gather_object(self, values: object) -> list[object]:
        """As `accelerate.utils.gather_object`: the lists of all replicas, joined."""
        dims = self.parallel_dims
        lists = dims.world.all_gather_objects(values if dims.cp_tp.index == 0 else None, "gather from the replicas")
        return [each for first in dims.first_ranks for each in lists[first]]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> object:
        """As `gather`, without the fillers and repeats of a short batch."""
        state = self.gradient_state
        sizes = self.given_sizes[-1] if self.given_sizes else loaders.current_sizes(state.active_dataloader)
        has_repeats = loaders.replica_source(state.active_dataloader) is None and state.end_of_dataloader
        kept = slice(state.remainder if has_repeats and state.remainder > 0 else None)
        leaves = tree_leaves(dict(input_data) if isinstance(input_data, Mapping) else input_data)
        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in leaves):
            return self.gather_object(list(input_data)[: sizes[self.process_index] if sizes else None])[kept]
        return recursively_apply(lambda x: x[kept], self._gather(input_data, sizes))

    def is_filler(self, sizes: loaders.Sizes) -> bool:
        """Whether this replica's batch only stands in for one that is missing."""
        return sizes is not None and not sizes[self.process_index]

    def weight(self, sizes: tuple[int, ...]) -> float:
        """The factor on this replica's own mean in a short step, with which each sample counts once."""
        return sizes[self.process_index] * len(sizes) / sum(sizes)

    def reduce(self, tensor: object, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(x: Tensor) -> Tensor:
            each = torch.cat(gather_tensors(self.parallel_dims, x[None]))
            total = each.amax(0) if reduction == "max" else each.sum(0, dtype=x.dtype)
            return total / self.num_processes if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def check_trigger(self) -> bool:
        """Any rank may have set it, not only the first of a replica."""
        with patched(self, "reduce", self._stock.reduce):
            return bool(self._stock.check_trigger())

    @contextmanager
    def split_between_processes(self, inputs: object, apply_padding: bool = False) -> Iterator[object]:
        # A view of accelerate's state that is not the shared one.
        state = object.__new__(PartialState)
        vars(state).update(vars(PartialState()), num_processes=self.num_processes, process_index=self.process_index)
        with state.split_between_processes(inputs, apply_padding=apply_padding) as own:
            yield own

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> object:
        if not holds_dtensors(model):
            return self._stock.get_state_dict(model, unwrap)
        return whole_state(self._stock.unwrap_model(model) if unwrap else model, keep=self.state.is_local_main_process)

    def save_state(self, *args: object, **kwargs: object) -> object:
        """Only a first rank writes an optimizer's state, so where the weights are cut it must get all of it."""
        if not any(map(holds_dtensors, self._models)):
            return self._stock.save_state(*args, **kwargs)
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                whole = whole_optimizer_state(optimizer.state_dict(), keep=self.state.is_local_main_process)
                stack.enter_context(patched(optimizer, "state_dict", partial(dict, whole)))
            return self._stock.save_state(*args, **kwargs)

    def load_state(self, *args: object, **kwargs: object) -> object:
        """safetensors looks for tied weights by their memory, which a cut weight does not show."""
        with ExitStack() as stack:
            for model in filter(holds_dtensors, self._models):
                state = model.state_dict(keep_vars=True)
                stand_ins = {id(x): torch.zeros(1) for x in state.values()}
                tied_alike = {name: stand_ins[id(x)] for name, x in state.items()}
                stack.enter_context(patched(model, "state_dict", partial(dict, tied_alike)))
            return self._stock.load_state(*args, **kwargs)

    def _gather(self, tensors: object, sizes: loaders.Sizes) -> object:
        def joined(x: Tensor) -> Tensor:
            parts = gather_tensors(self.parallel_dims, x)
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)] if sizes else parts)

        return recursively_apply(joined, tensors, error_on_other_type=True)

    def split_model(self, model: nn.Module) -> None:
        if applied_plan(self._seqplan, model) is None:
            self._seqplan_wrapping.wrap(self._seqplan, model)
        fit_model(self._seqplan, model, self.state.mixed_precision)
        if self.weighs_short_steps and model not in self._seqplan_watched:
            self._seqplan_watched.add(model)
            override_forward(model, _ShortSteps(self).forward)

    def _slow_down(self, scheduler: AcceleratedScheduler) -> object:
        if type(scheduler) is AcceleratedScheduler:
            mix_in(scheduler, _OncePerReplica)
            scheduler.replicas = self.num_processes
        return scheduler


class _ShortSteps:
    """Keeps a replica's filler out of a model's loss. A copy of the model has no accelerator, and does nothing."""

    def __init__(self, accelerator: OnReplicas | None = None) -> None:
        self._accelerator = accelerator

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def forward(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        if (accelerator := self._accelerator) is None:
            return original(*args, **kwargs)
        sizes = loaders.sizes_of(accelerator._dataloaders, accelerator.gradient_state.active_dataloader, (args, kwargs))
        losses = accelerator.parallel_dims.losses
        losses.was_joined = False
        with patched(losses, "is_filler", accelerator.is_filler(sizes)):
            output = original(*args, **kwargs)
        if torch.is_grad_enabled():
            accelerator._seqplan_running = None if losses.was_joined else sizes
        return output


class _OncePerReplica:
    """accelerate steps a schedule once for each rank, as it was sized for a loader that was not yet sharded."""

    replicas: int

    def step(self: Any, *args: object, **kwargs: object) -> None:
        stepped = self.gradient_state.sync_gradients and not any(each.step_was_skipped for each in self.optimizers)
        if not (self.step_with_optimizer and stepped) or self.split_batches:
            super().step(*args, **kwargs)  # type: ignore[misc]
            return
        for _ in range(self.replicas):
            # OneCycleLR raises beyond its end.
            if self.scheduler._step_count <= getattr(self.scheduler, "total_steps", float("inf")):
                self.scheduler.step(*args, **kwargs)


def _begin_epoch(compiled: Compiled, device: torch.device, original: Forward) -> None:
    """A rank that has drawn numbers alone, as for a log, would shuffle otherwise."""
    broadcast_rng_state(parallel_dims_of(compiled).cp_tp, device)
    original()


def _leave_total_batch_to_deepspeed(config: dict[str, object], replicas: int) -> None:
    """DeepSpeed insists that `train_batch_size` counts every rank, and works it out itself if it is missing."""
    total, micro = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    steps = config.get("gradient_accumulation_steps", 1)
    if total == "auto" or (isinstance(micro, int) and isinstance(steps, int) and total == micro * steps * replicas):
        del config["train_batch_size"]
