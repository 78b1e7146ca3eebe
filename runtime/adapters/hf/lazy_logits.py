"""The logits of a language model whose loss did without them. They are built only for code that reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.adapters.hf.context import HFContext
from runtime.base.rng import peek_seed, stream
from runtime.base.torch_internals import first_order_only
from runtime.comm.dtensor import own_part
from runtime.sharded_tensor.boundary import from_local, to_whole
from runtime.sharded_tensor.placement import reduce_scatter_mean
from runtime.sharded_tensor.tensor import whole
from runtime.wrapper.deferred import Deferred
from runtime.wrapper.steps import autocast_dtype, logger

_SAMPLED = 1024
_CHUNK = 2048

Project = Callable[..., Tensor]
"""From hidden states and some weights to logits."""


def lazy_logits(
    ctx: HFContext, hidden: Tensor, project: Project, weights: Sequence[Tensor], like: Tensor, *, read_alone: bool
) -> Tensor:
    """hidden: this rank's. like: has the logits' dtype and last dim.

    read_alone: gather the hidden states now, so that one rank may read the logits without the others.
    """
    recipe = _Recipe(ctx, project, autocast_dtype(hidden.device), peek_seed())
    logits: Tensor = _LazyLogits.apply(recipe, like.detach(), read_alone, hidden, *weights)
    return logits


@dataclass
class _Recipe:
    ctx: HFContext
    project: Project
    autocast: torch.dtype | None
    seed: int

    def __call__(self, hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Dropout in the head draws the same numbers each time."""
        autocast = torch.autocast(hidden.device.type, self.autocast, enabled=self.autocast is not None)
        with autocast, stream(self.seed + self.ctx.group.index, hidden.device):
            return self.project(hidden, *weights)


class _LazyLogits(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, recipe: _Recipe, like: Tensor, read_alone: bool, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx, node.recipe = recipe.ctx, recipe
        node.save_for_backward(hidden, *weights)
        placement, hidden = ctx.placement(ctx.last), hidden.detach()
        shape = (len(hidden), placement.size, like.shape[-1])
        if read_alone:
            hidden = to_whole(from_local(ctx, hidden, 1, placement))
        # FSDP2 frees its gathered weights when the forward ends.
        is_freed = ctx.compiled.spec.topology.weights != "replicated"
        kept = [each.detach().clone() if is_freed else each.detach() for each in weights]
        samples = [_sample(each).clone() for each in kept]

        def check_weights() -> None:
            if not all(torch.allclose(_sample(a), b, 0, 0, equal_nan=True) for a, b in zip(kept, samples, strict=True)):
                raise ValueError(
                    "The logits are built when they are first read, but the head's weights have changed since their "
                    "forward. Read them before the optimizer's step, as `logits.clone()` does."
                )

        def of_all_tokens(x: Tensor) -> Tensor:
            return x if read_alone else whole(from_local(ctx, x, 1, placement), "reading the logits")

        @torch.no_grad()
        def build() -> Tensor:
            check_weights()
            _log_cost(ctx, like.element_size() * torch.Size(shape).numel())
            return of_all_tokens(recipe(hidden, kept))

        @torch.no_grad()
        def best() -> Tensor:
            check_weights()
            return of_all_tokens(torch.cat([recipe(x, kept).argmax(-1) for x in hidden.split(_CHUNK, 1)], 1))

        return Deferred.of(build, shape, like.dtype, hidden.device, best)

    @staticmethod
    @first_order_only
    def backward(node: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx, needed = node.recipe.ctx, node.needs_input_grad[3:]
        ctx.entering_backward(communicates=True)
        own = reduce_scatter_mean(whole(gradient), 1, ctx.placement(ctx.last)) * ctx.group.size
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in zip(node.saved_tensors, needed, strict=True)]
        with torch.enable_grad():
            logits = node.recipe(inputs[0], inputs[1:])
        found = iter(torch.autograd.grad(logits, [x for x in inputs if x.requires_grad], own, allow_unused=True))
        return None, None, None, *(next(found) if wanted else None for wanted in needed)


def _sample(weight: Tensor) -> Tensor:
    """A fused optimizer does not count its writes, so a change is found by value."""
    flat = own_part(weight).flatten()
    return flat[:: len(flat) // _SAMPLED + 1]


class _Logged(set[bool]):
    """Empty until a plan has logged the cost of its logits."""


def _log_cost(ctx: HFContext, nbytes: int) -> None:
    logged = ctx.compiled.plan_state.get(_Logged)
    if not logged and ctx.group.index == 0 and ctx.group.size > 1:
        logger.warning(f"seqplan: the logits were read, so each rank builds all of them: {nbytes / 2**20:,.1f} MiB.")
    logged.add(True)
