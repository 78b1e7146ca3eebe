"""The terms in which the towers of a multimodal family are described. families.py holds the descriptions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from planner.backend import Ints, Row
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.inputs import Arguments
from runtime.base.trees import map_tensors
from runtime.sharded_tensor.boundary import from_local

LayerCall = Callable[[nn.Module, Tensor, HFContext], Tensor]
"""Run one layer on a shard of [tokens, width]."""


@dataclass(frozen=True, eq=False)
class PackedMedia:
    """The images or clips of one batch as one row of tokens, in which the tokens of a feature are consecutive.

    starts, merge: the first token of each feature, and how many it has.
    counts: the features for each kind of placeholder, by the config's key for its token id.
    slots: each feature's number in the model's own order, which runs through `counts`, where that is another order.
    embed: from the arguments and some tokens to their inputs to the first layer, and the way to call a layer on them.
    taps: what features are made of, where 0 is that input and i the result of i layers. Later layers do not run.
    project: from [features, merge, width] for each tap to [features, decoder's width] for each level.
    layerdrop: the probability with which a layer is skipped.
    """

    row: Row
    starts: Ints
    merge: int
    counts: Mapping[str, int]
    embed: Callable[[Arguments, Tensor], tuple[Tensor, LayerCall]]
    taps: tuple[int, ...]
    project: Callable[[list[Tensor]], list[Tensor]]
    slots: Ints | None = None
    layerdrop: float = 0.0


@dataclass(frozen=True)
class Tower:
    """An encoder whose features replace placeholder tokens.

    module: its name in the base model. layers: a pattern over the names of its layers, from there.
    placeholders: the config's key for each kind of placeholder, and the argument that brings its data.
    others: the other arguments that describe its sequence.
    pack: from the base model and the arguments. It sends nothing, and so may raise on one rank alone.
    blank: from the base model to the arguments of the smallest batch.
    """

    sequence: str
    module: str
    layers: str
    placeholders: Mapping[str, str]
    others: tuple[str, ...]
    pack: Callable[[PreTrainedModel, Arguments], PackedMedia | None]
    blank: Callable[[PreTrainedModel], Arguments]


@dataclass(frozen=True)
class Media:
    """rotary: where the base model computes multimodal rotary positions, the arguments that only those read.

    blocks: the argument that marks with 1 the runs of tokens that see each other both ways.
    """

    towers: tuple[Tower, ...]
    rotary: tuple[str, ...] | None = None
    blocks: str | None = None

    @property
    def arguments(self) -> list[str]:
        names = [name for tower in self.towers for name in (*tower.placeholders.values(), *tower.others)]
        return [*names, *(self.rotary or ()), *filter(None, [self.blocks])]


def call_with_mask(layer: nn.Module, x: Tensor, ctx: HFContext) -> Tensor:
    """For layers that take a batch. Some hand their attention nothing but the mask, so the run goes in its place."""
    output: Tensor = layer(x[None], ctx)
    return output[0]


def call_packed(layer: nn.Module, x: Any, ctx: HFContext, **tables: object) -> Tensor:
    """For layers that take packed tokens. Told of one document, they call attention once. tables: local ones."""
    ends = torch.tensor([0, len(x)], dtype=torch.int32, device="cpu")
    placement = ctx.placement(x.placement.table.sequence)
    tables = map_tensors(lambda table: from_local(ctx, table, 0, placement), tables)
    output: Tensor | tuple[Tensor] = layer(x, cu_seqlens=ends, **tables)
    return output if isinstance(output, Tensor) else output[0]
