"""What sentence-transformers needs beyond Trainer: losses that gather over replicas, and evaluators on all ranks."""

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.hf.find_parts import find_pretrained
from runtime.adapters.remove import without_cp
from runtime.adapters.trainers.hf_trainer import check_trainer, fit_trainer
from runtime.adapters.trainers.internals import require_names
from runtime.adapters.trainers.models import Wrap, average_the_rest
from runtime.base.patching import Forward, Override, patched
from runtime.comm.collectives import summed
from runtime.comm.mesh import ParallelDims


def apply_to_sentence_transformers(compiled: Compiled, trainer: Any, wrap: Wrap) -> None:
    require_names(trainer, "sentence-transformers")
    topology, model = compiled.spec.topology, trainer.model
    refusals: dict[str, object] = {
        "saves its model on one rank, so the weights must be whole. Set topology.weights to replicated, and tp to 1.": (
            topology.cuts_weights
        ),
        "has a model without a transformer, so there is no sequence to split.": not find_pretrained(model),
    }
    check_trainer(compiled, trainer, refusals)
    fit_trainer(compiled, trainer, partial(_wrap_encoders, wrap))
    losses = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
    # A loss may have weights of its own, such as a classifier.
    average_the_rest(compiled, model, [loss for loss in losses if isinstance(loss, nn.Module)])
    trainer.compute_loss = Override(trainer.compute_loss, partial(_gathering_over_replicas, trainer.accelerator))
    trainer.evaluation_loop = Override(trainer.evaluation_loop, _on_all_ranks)
    # Its model card encodes a few sentences, on the one rank that saves.
    model.save = Override(model.save, partial(_alone, model))


def _wrap_encoders(wrap: Wrap, compiled: Compiled, model: nn.Module) -> None:
    encoders = find_pretrained(model)
    for each in encoders if encoders[1:] else [model]:
        wrap(compiled, each)


def _gathering_over_replicas(accelerator: Accelerator, original: Forward, /, *args: object, **kwargs: object) -> object:
    """Every loss with `gather_across_devices` gets its rank and its gathers from this one module."""
    parallel_dims = accelerator.parallel_dims
    module = sys.modules["sentence_transformers.util.distributed"]
    stock = module.all_gather

    def gather_into(parts: list[Tensor], x: Tensor) -> None:
        parts[:] = _gathered(parallel_dims, x.detach()).chunk(parallel_dims.dp)

    def all_gather(tensor: Tensor, with_grad: bool = False) -> object:
        return _gathered(parallel_dims, tensor) if with_grad else stock(tensor)

    view: dict[str, Forward] = {"all_gather": gather_into}
    view |= {"get_rank": lambda: parallel_dims.dp_index, "get_world_size": lambda: parallel_dims.dp}
    replicas = SimpleNamespace(**view, all_reduce=dist.all_reduce, ReduceOp=dist.ReduceOp)
    with patched(module, "dist", replicas), patched(module, "all_gather", all_gather):
        return original(*args, **kwargs)


def _gathered(parallel_dims: ParallelDims, x: Tensor) -> Tensor:
    """The rows of all replicas. Its backward adds up the gradients that the replicas give each row."""
    if parallel_dims.dp == 1:
        return x
    parts = [x if index == parallel_dims.dp_index else torch.zeros_like(x) for index in range(parallel_dims.dp)]
    table, replicas = torch.cat(parts), parallel_dims.replicas
    return summed(replicas, table) if x.is_floating_point() else replicas.all_reduce(table.long()).to(x.dtype)


def _on_all_ranks(original: Forward, /, *args: object, **kwargs: object) -> object:
    """An evaluator would split its texts over the ranks. As under FSDP, every rank now runs it on all of them."""
    module = sys.modules["sentence_transformers.base.trainer"]
    stock = module.distributed_evaluation
    with patched(module, "distributed_evaluation", lambda model, enabled=True: stock(model, enabled=False)):
        return original(*args, **kwargs)


def _alone(model: nn.Module, original: Forward, /, *args: object, **kwargs: object) -> object:
    with without_cp(model):
        return original(*args, **kwargs)
