"""Differentiable collectives. The backward of each is its exact adjoint."""

from typing import Any

import torch
from torch import Tensor

from planner.backend import Transfer
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import traced
from runtime.comm.exchange import Exchange, Wire
from runtime.comm.transport import Group
from runtime.comm.wire import Format, RankTransfer


class Route:
    """One rank's part in a transfer of one tensor, and in its adjoint."""

    def __init__(self, step: Transfer, rank: int) -> None:
        adjoint = step.adjoint(f"{step.name} backward", step.tensors, "add")
        self._transfers = (RankTransfer.of(step, rank), RankTransfer.of(adjoint, rank))
        self._exchanges: dict[tuple[bool, Format], Exchange] = {}

    def redistribute(self, group: Wire, source: Tensor, *, adjoint: bool) -> Tensor:
        transfer, form = self._transfers[adjoint], Format(len(source), (source.shape[3],), (source.dtype,))
        shape = (len(source), *transfer.target_size, source.shape[3])
        target = source.new_zeros(shape, dtype=accum_dtype(source.dtype)) if adjoint else source.new_empty(shape)
        if len(source) and source.shape[3]:
            if (adjoint, form) not in self._exchanges:
                self._exchanges[adjoint, form] = Exchange(transfer, form)
            with traced(transfer.step.name):
                self._exchanges[adjoint, form].start(group, [source], [] if adjoint else [target])([target])
        return target.to(source.dtype)


def move(route: Route, group: Group, x: Tensor) -> Tensor:
    """Carry a [batch, tokens, heads, dim] tensor along a route."""
    moved: Tensor = _Move.apply(route, group, False, x)
    return moved


def summed(group: Group, x: Tensor) -> Tensor:
    """The sum over the group, on every rank."""
    total: Tensor = _Sum.apply(group, x)
    return total


def shared_input(group: Group, x: Tensor) -> Tensor:
    """Mark a tensor that is the same on all ranks of the group: its gradient is averaged over them."""
    marked: Tensor = _SharedInput.apply(group, x) if x.requires_grad and group.size > 1 else x
    return marked


def _all_reduce(group: Group, x: Tensor) -> Tensor:
    return group.all_reduce(x.to(accum_dtype(x.dtype), copy=True))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, adjoint: bool, x: Tensor) -> Tensor:
        ctx.back = (route, group, not adjoint)
        return route.redistribute(group, x, adjoint=adjoint)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, _Move.apply(*ctx.back, gradient)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, x: Tensor) -> Tensor:
        ctx.group = group
        return _all_reduce(group, x).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, summed(ctx.group, gradient)


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, x: Tensor) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, (_all_reduce(ctx.group, gradient) / ctx.group.size).to(gradient.dtype)
