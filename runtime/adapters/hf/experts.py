"""`topology.ep`: split a model's experts over ranks, by transformers' own plan and all-to-all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from planner.backend import Compiled
from runtime.adapters.hf.internals import expert_plan, split_experts
from runtime.base.patching import Forward, Override
from runtime.base.torch_internals import not_traced
from runtime.comm.mesh import ParallelDims, parallel_dims_of
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CPContext
from runtime.wrapper.regions import ExpertsRegion

_DISPATCH = "ep_dispatch_experts"


def prepare_experts(parallel_dims: ParallelDims, pretrained: Any) -> Callable[[], None]:
    """Refuse what cannot be split, and return the function that splits it."""
    plan, ep, label = expert_plan(pretrained), parallel_dims.ep, type(pretrained).__name__
    experts = {name: pretrained.get_submodule(name) for name, style in plan.items() if style == _DISPATCH}
    if not experts:
        raise ValueError(
            f"topology.ep is {ep}, but transformers has no plan that splits experts of {label}. Remove it."
        )
    for name, module in experts.items():
        if module.num_experts % ep:
            raise ValueError(f"topology.ep is {ep}, which does not divide the {module.num_experts} experts of {name}.")
        if other := next((own for own, _ in module.named_parameters(name) if own not in plan), None):
            raise ValueError(
                f"topology.ep cannot split {other}, as of an adapter or a quantised weight. Remove either."
            )

    def split() -> None:
        split_experts(pretrained, plan, parallel_dims.experts_mesh["ep"], alone=parallel_dims.experts_mesh["tp"])
        for module in experts.values():
            _dispatch_own_tokens(module, ep)

    return split


def as_transformers_cut_it(compiled: Compiled, pretrained: PreTrainedModel) -> Compiled:
    """The plan for a model that `from_pretrained` has split by expert and sharded. Any other keeps its plan."""
    given, topology = getattr(pretrained.config, "distributed_config", None), compiled.user_spec.topology
    if getattr(given, "ep_size", 1) == 1 or given is None or given.tp_size > 1:
        return compiled
    if topology.ep not in (None, given.ep_size):
        raise ValueError(
            f"topology.ep is {topology.ep}, but the model was loaded with {given.ep_size}. Make them equal."
        )
    if given.dp_size != (ranks := parallel_dims_of(compiled).dp_cp.size):
        raise ValueError(f"The model was loaded for {given.dp_size} ranks, but dp x cp is {ranks}. Make them equal.")
    topology = topology.model_copy(update={"ep": given.ep_size, "weights": "external"})
    return compiled.with_spec(compiled.user_spec.model_copy(update={"topology": topology}))


def adopt_experts(pretrained: Any) -> None:
    """transformers has seen to the scale of their gradients. Its Trainer would treat the model apart."""
    pretrained._is_distributed_loading_by_transformers = False
    for name, style in expert_plan(pretrained).items():
        if style == _DISPATCH:
            _dispatch_own_tokens(pretrained.get_submodule(name), 1)


def _dispatch_own_tokens(module: nn.Module, ranks: int) -> None:
    """It is no override that `without_cp` turns off, since the experts stay split."""
    module.forward = Override(module.forward, partial(_dispatch, ranks))


@not_traced
def _dispatch(
    ranks: int, original: Forward, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> object:
    """An expert's gradient adds up the tokens of so many ranks, and must be their mean."""

    def run(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        output = original(_scaled_gradient(x, ranks), index, _scaled_gradient(weights, ranks))
        return _scaled_gradient(output, 1 / ranks)

    if isinstance(hidden_states, ShardedTensor) and isinstance(ctx := hidden_states.context, CPContext):
        return ExpertsRegion()(ctx, run, (hidden_states, top_k_index, top_k_weights), {})
    return run(hidden_states, top_k_index, top_k_weights)


def _scaled_gradient(x: Tensor, factor: float) -> Tensor:
    scaled: Tensor = x if factor == 1 else _ScaledGradient.apply(x, factor)  # type: ignore[no-untyped-call]
    return scaled


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
