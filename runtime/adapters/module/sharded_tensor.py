"""A tensor that holds one rank's tokens, and stands for the whole one."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from planner import Plan
from runtime.adapters.module.placement import Place
from runtime.base.torch_internals import subclasses_off
from runtime.comm.sharding import gather

NOT_COMPILED = (
    "torch.compile cannot trace the shards of a plain model that runtime.apply has wrapped. "
    "Leave it out, or call runtime.shard and runtime.attention in the model."
)


class Shard(Tensor):
    """Autograd sees the rank's own tensor, so a shard's gradient is a plain tensor of the rank's tokens."""

    place: Place

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from runtime.adapters.module.dispatch import dispatch  # It needs this class.

        return dispatch(func, args, kwargs or {})


def placed(x: Tensor, place: Place) -> Shard:
    """Mark a new tensor of this rank's tokens. `as_subclass` would give a view, which limits writes in place."""
    x.__class__ = Shard
    shard = cast(Shard, x)
    shard.place = place
    return shard


def local(x: Tensor) -> Tensor:
    """A shard's own tokens, as a plain tensor."""
    with subclasses_off():
        return x.as_subclass(Tensor) if isinstance(x, Shard) else x


def whole_shape(x: Tensor) -> torch.Size:
    with subclasses_off():
        shape = list(x.shape)
    if isinstance(x, Shard):
        shape[x.place.dim] = x.place.size
    return torch.Size(shape)


def whole(x: Tensor) -> Tensor:
    """The tensor that a shard stands for. This is collective."""
    if not isinstance(x, Shard):
        return x
    place, own = x.place, local(x)
    tokens = own.unflatten(place.dim, (place.outer, len(place.positions(own.device)), place.inner))
    tokens = torch.view_as_real(tokens.resolve_conj()) if own.is_complex() else tokens
    joined = gather(Plan(place.run.batch.compiled), tokens, place.dim + 1, sequence=place.sequence)
    return (torch.view_as_complex(joined) if own.is_complex() else joined).flatten(place.dim, place.dim + 2)


def split(x: Tensor, place: Place) -> Shard:
    """This rank's tokens of a whole tensor, or of a shard that lies otherwise."""
    if isinstance(x, Shard) and x.place == place:
        return x
    tokens = whole(x).unflatten(place.dim, (place.outer, place.length, place.inner))
    own = tokens.index_select(place.dim + 1, place.positions(tokens.device))
    return placed(own.flatten(place.dim, place.dim + 2), place)
