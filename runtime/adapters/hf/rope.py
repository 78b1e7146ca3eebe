"""Rotary embeddings that choose their frequencies from the largest position that they are given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def global_reach(model: nn.Module, position_ids: Tensor) -> Iterator[None]:
    """Show each such module the batch's largest position, as one more token that is then dropped."""

    def extended(local: Tensor) -> Tensor:
        return torch.cat([local, position_ids.max().expand(*local.shape[:-1], 1)], dim=-1)

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
        return (args[0], extended(args[1]), *args[2:]), kwargs

    def after(module: nn.Module, args: object, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(table[:, :-1] for table in tables)

    with ExitStack() as hooks:
        for module in model.children():
            kinds = str(getattr(module, "rope_type", ""))
            if "dynamic" in kinds or "longrope" in kinds:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        yield
