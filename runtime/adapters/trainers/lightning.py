"""Make Lightning's `Trainer` and `Fabric` count replicas, and wrap the model where they would put DDP around it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import SequentialSampler

from planner.backend import Compiled
from runtime.adapters.trainers.internals import require_names
from runtime.adapters.trainers.models import (
    Wrap,
    Wrapping,
    applied_plan,
    average_the_rest,
    fit_model,
    fit_optimizer,
    no_sync_of_parts,
    refuse,
    weight_refusals,
    whole_optimizer_state,
    wrapped_parts,
)
from runtime.adapters.trainers.replicas import PlanMixin, gather_tensors, mix_in, seed_replicas
from runtime.base.patching import Forward, Override, patched
from runtime.comm.dtensor import holds_dtensors
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import broadcast_rng_state
from runtime.parallel.state_dict import whole_state


def apply_to_lightning(compiled: Compiled, host: Any, wrap: Wrap) -> None:
    """host: a `Trainer` or a `Fabric`. It may not have started its ranks yet, so nothing here is collective."""
    require_names(host, "lightning" if hasattr(host, "fit") else "fabric")
    strategy, topology = host.strategy, compiled.spec.topology
    kinds = {cls.__name__ for cls in type(strategy).__mro__}
    has_deepspeed, replica = "DeepSpeedStrategy" in kinds, topology.cp * topology.tp
    refusals = {
        "is context-parallel already. Apply one plan to it.": isinstance(host, _CountsReplicas),
        f"has a {type(strategy).__name__}. Use strategy='ddp', and set topology.weights and topology.tp in the spec.": (
            not kinds & {"DDPStrategy", "SingleDeviceStrategy"}
        ),
        f"runs on {_devices(strategy)} devices, but the spec's topology needs a multiple of {replica}.": (
            _devices(strategy) % replica
        ),
        **weight_refusals(compiled, has_deepspeed=has_deepspeed),
        "has a DDP communication hook, but seqplan averages the gradients. Remove it.": (
            getattr(strategy, "_ddp_comm_hook", None)
        ),
        "has set up a model for plain data parallelism. Apply the plan before you call setup.": (
            getattr(host, "_models_setup", 0)
        ),
    }
    refuse(host, refusals)
    mix_in(host, _CountsReplicas)
    mix_in(strategy, _TrainerStrategy if hasattr(host, "fit") else _FabricStrategy)
    strategy._seqplan = compiled
    strategy._seqplan_wrapping = Wrapping(wrap)
    strategy._seqplan_has_engine = has_deepspeed
    if not has_deepspeed and not hasattr(host, "fit"):
        strategy._backward_sync_control = _NoSync()


def _devices(strategy: object) -> int:
    return int(getattr(strategy, "num_nodes", 1) * getattr(strategy, "num_processes", 1))


class _CountsReplicas:
    """Mixed into a `Trainer` or a `Fabric`. `is_global_zero` and `local_rank` still speak of ranks."""

    strategy: Any

    @property
    def world_size(self) -> int:
        return _devices(self.strategy) // self._replica_size

    @property
    def global_rank(self) -> int:
        if dist.is_initialized():
            return int(self.strategy.parallel_dims.dp_index)
        return int(getattr(self.strategy, "global_rank", 0)) // self._replica_size

    @property
    def _replica_size(self) -> int:
        topology = self.strategy._seqplan.spec.topology
        return int(topology.cp * topology.tp)


class _Strategy(PlanMixin):
    """What the strategies of `Trainer` and `Fabric` share."""

    _seqplan_has_engine: bool
    root_device: torch.device
    is_global_zero: bool

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """One replica keeps the loader's own sampler, and so its order."""
        dims = self.parallel_dims
        return {"num_replicas": dims.dp, "rank": dims.dp_index} if dims.dp > 1 else None

    def process_dataloader(self, dataloader: object) -> object:
        broadcast_rng_state(self.parallel_dims.cp_tp, self.root_device)
        return self._stock.process_dataloader(dataloader)

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> object:
        if (group := self._across_replicas(group)) is None:
            return tensor[None] if sync_grads else tensor.detach()[None]
        return self._stock.all_gather(tensor, group=group, sync_grads=sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = {row[0] for row in self.parallel_dims.world.all_gather([bool(decision)])}
        return votes == {1} if all else 1 in votes

    def _across_replicas(self, group: object) -> object:
        """The group that stands for the whole job. None where that is one replica."""
        if group is not None and group is not dist.group.WORLD:
            return group
        replicas = self.parallel_dims.replicas
        replicas.reopen("gather from the replicas")
        return replicas.handle

    def _autocast_name(self: Any) -> str:
        name = str((self.precision_plugin if hasattr(self, "precision_plugin") else self.precision).precision)
        return name.removesuffix("-mixed") if name.endswith("-mixed") else ""

    def _split(self, model: nn.Module, *, is_container: bool) -> None:
        """Wrap the model. is_container: its steps may call its parts, and never its own forward."""
        compiled = self._seqplan
        seed_replicas(self.parallel_dims, self.root_device)
        if applied_plan(compiled, model) is None:
            for part in _networks(model) if is_container else [model]:
                self._seqplan_wrapping.wrap(compiled, part)
        for part in wrapped_parts(model):
            fit_model(compiled, part, self._autocast_name())
        average_the_rest(compiled, model)
        metrics = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        for metric in (each for each in model.modules() if isinstance(each, metrics)):
            if metric.dist_sync_fn is None and metric.process_group is None:
                metric.dist_sync_fn = partial(_from_each_replica, compiled)


class _TrainerStrategy(_Strategy):
    lightning_module: nn.Module
    optimizers: list[Optimizer]
    accelerator: Any
    precision_plugin: Any

    def setup(self, trainer: Any) -> None:
        connector = trainer._data_connector
        if self.parallel_dims.dp == 1:
            trainer._accelerator_connector.use_distributed_sampler = False
        elif not (self.parallel_dims.is_local or isinstance(connector._resolve_sampler, Override)):
            connector._resolve_sampler = Override(connector._resolve_sampler, _shuffled_only_if_asked)
        if self._seqplan.spec.topology.weights == "sharded":
            # The weights must have their dtype before FSDP2 takes them.
            self.precision_plugin.convert_module(self.lightning_module)
        else:
            self.model_to_device()
        self._split(self.lightning_module, is_container=True)
        if holds_dtensors(self.lightning_module) and trainer.state.fn != "fit":
            # The stock setup would broadcast the shards of the first rank.
            self.accelerator.setup(trainer)
            self.model_to_device()
            self._stock.setup_precision_plugin()
            return
        self._stock.setup(trainer)
        for optimizer in self.optimizers:
            fit_optimizer(optimizer)

    def model_to_device(self) -> None:
        if not self._seqplan_has_engine:
            with _cut_weights_in_place(self.lightning_module):
                self._stock.model_to_device()

    def teardown(self) -> None:
        with _cut_weights_in_place(self.lightning_module):
            self._stock.teardown()

    def configure_ddp(self) -> None:
        """The wrapped model averages its own gradients."""

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return nullcontext() if self._seqplan_has_engine else no_sync_of_parts(self.lightning_module)

    def reduce(self, tensor: object, group: object = None, reduce_op: object = "mean") -> object:
        group = self._across_replicas(group)
        return tensor if group is None else self._stock.reduce(tensor, group, reduce_op)

    def lightning_module_state_dict(self) -> object:
        if not holds_dtensors(self.lightning_module):
            return self._stock.lightning_module_state_dict()
        return whole_state(self.lightning_module, keep=self.is_global_zero)

    def optimizer_state(self, optimizer: object) -> object:
        state = self._stock.optimizer_state(optimizer)
        if not holds_dtensors(self.lightning_module):
            return state
        return whole_optimizer_state(state, keep=self.is_global_zero)


class _FabricStrategy(_Strategy):
    def setup_module(self, module: nn.Module) -> object:
        self._split(module, is_container=hasattr(module, "training_step"))
        return self._stock.setup_module(module) if self._seqplan_has_engine else module

    def setup_module_and_optimizers(self, module: nn.Module, *args: object, **kwargs: object) -> object:
        self._split(module, is_container=hasattr(module, "training_step"))
        return self._stock.setup_module_and_optimizers(module, *args, **kwargs)

    def setup_optimizer(self, optimizer: Optimizer) -> object:
        self._seqplan_wrapping.update(optimizer)
        return self._stock.setup_optimizer(optimizer)

    def all_reduce(self, tensor: object, group: object = None, reduce_op: object = "mean") -> object:
        group = self._across_replicas(group)
        return tensor if group is None else self._stock.all_reduce(tensor, group, reduce_op)

    def get_module_state_dict(self, module: nn.Module) -> object:
        if not holds_dtensors(module):
            return self._stock.get_module_state_dict(module)
        return whole_state(module, keep=self.is_global_zero)

    def get_optimizer_state(self, optimizer: object) -> object:
        return whole_optimizer_state(self._stock.get_optimizer_state(optimizer), keep=self.is_global_zero)


class _NoSync:
    """What `Fabric.no_backward_sync` calls."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return no_sync_of_parts(module) if enabled else nullcontext()


@contextmanager
def _cut_weights_in_place(model: nn.Module | None) -> Iterator[None]:
    """Inside, `.to` and `.cpu` pass over the parts with cut weights, which belong on the device of their mesh."""
    parts = [] if model is None else wrapped_parts(model)
    with ExitStack() as stack:
        for part in filter(holds_dtensors, parts):
            stack.enter_context(patched(part, "_apply", lambda *args, part=part, **kwargs: part))
        yield


def _from_each_replica(compiled: Compiled, state: Tensor, group: object = None) -> list[Tensor]:
    """torchmetrics would add up the state of every rank."""
    return [each if state.ndim else each[0] for each in gather_tensors(parallel_dims_of(compiled), state)]


def _shuffled_only_if_asked(original: Forward, dataloader: object, shuffle: bool, **options: object) -> object:
    """On several ranks Lightning shuffles every training loader, and in one process only those that ask for it."""
    is_in_order = isinstance(getattr(dataloader, "sampler", None), SequentialSampler)
    return original(dataloader, shuffle=shuffle and not is_in_order, **options)


def _networks(module: nn.Module) -> list[nn.Module]:
    """The parts of a LightningModule to split: its pretrained models, or else itself, or else its one network."""
    libraries = (("transformers.modeling_utils", "PreTrainedModel"), ("diffusers.models.modeling_utils", "ModelMixin"))
    pretrained = tuple(getattr(sys.modules[name], cls) for name, cls in libraries if name in sys.modules)

    def outermost(parent: nn.Module) -> list[nn.Module]:
        return [parent] if isinstance(parent, pretrained) else [x for c in parent.children() for x in outermost(c)]

    if found := list(dict.fromkeys(outermost(module))):
        return found
    children = [child for child in module.children() if list(child.parameters())]
    if len(children) == 1 and type(children[0]).forward is not nn.Module.forward:
        return children
    if type(module).forward.__module__.partition(".")[0] in ("lightning", "pytorch_lightning"):
        raise ValueError(
            f"{type(module).__name__} has no forward, and it is not clear which of its modules is the network. "
            "Call runtime.apply(plan, self.network) in its configure_model or setup."
        )
    return [module]
