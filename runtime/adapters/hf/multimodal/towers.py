"""A tower runs on this rank's tokens, and hands each feature to the rank that holds its placeholder.

families.py describes the towers of each family in these terms.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from planner.backend import FeatureRouting, Features, Ints, Row, Transfer
from runtime.adapters.hf.context import HFContext
from runtime.base.patching import Kwargs
from runtime.base.trees import map_tensors
from runtime.comm.collectives import Route, move
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import local_positions
from runtime.sharded_tensor.boundary import from_local, with_filler

LayerCall = Callable[[nn.Module, Tensor, HFContext], Tensor]
"""Run one layer on a shard of [tokens, width]."""

Embed = Callable[[Kwargs, Tensor], tuple[Tensor, LayerCall]]
"""From the arguments and some tokens to their inputs to the first layer, and the way to call a layer on them."""


@dataclass(frozen=True, eq=False)
class PackedMedia:
    """The images or clips of one batch as one row of tokens, in which the tokens of a feature are consecutive.

    starts, merge: the first token of each feature, and how many it has.
    counts: the features for each kind of placeholder, by the config's key for its token id.
    slots: each feature's number in the model's own order, which runs through `counts`, where that is another order.
    taps: what features are made of, where 0 is that input and i the result of i layers. Later layers do not run.
    project: from [features, merge, width] for each tap to [features, decoder's width] for each level.
    layerdrop: the probability with which a layer is skipped.
    """

    row: Row
    starts: Ints
    merge: int
    counts: Mapping[str, int]
    embed: Embed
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
    pack: Callable[[PreTrainedModel, Kwargs], PackedMedia | None]
    blank: Callable[[PreTrainedModel], Kwargs]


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


@dataclass(eq=False)
class SplitTower:
    """A tower of a wrapped model. name: what a spec's patterns call its module."""

    tower: Tower
    module: nn.Module
    name: str

    def features(
        self, ctx: HFContext, packed: PackedMedia, placed: Features, arguments: Kwargs, device: torch.device
    ) -> Tensor:
        """[placeholders, levels, width] for this rank's placeholders, row after row.

        A rank with no token or no feature works on a filler, so that backward meets every transfer on every rank.
        """
        sequence, group = self.tower.sequence, parallel_dims_of(ctx.compiled).cp
        routing = FeatureRouting.of(ctx.compiled, sequence, placed)

        def carried(step: Transfer, x: Tensor) -> Tensor:
            return move(Route(step, group.index), group, x.flatten(1)[None, :, None]).view(-1, *x.shape[1:])

        taps = self._taps(ctx, packed, arguments, device)
        groups = carried(routing.collect, taps).unflatten(0, (-1, packed.merge))
        with ctx.on_own_tokens():
            filled = groups if len(groups) else with_filler(groups, 0)
            rows = torch.stack(packed.project(list(filled.unbind(2))), dim=1)
        order = np.argsort(placed.placeholder_idx[routing.src_rank == group.index])
        return carried(routing.deliver, rows[torch.from_numpy(order).to(device)])

    def _taps(self, ctx: HFContext, packed: PackedMedia, arguments: Kwargs, device: torch.device) -> Tensor:
        """[this rank's tokens, taps, width]."""
        sequence, layers = self.tower.sequence, self.module.get_submodule(self.tower.layers.removesuffix(".*"))
        positions = local_positions(ctx.compiled, sequence, device)
        with ctx.on_own_tokens():
            x, call = packed.embed(arguments, positions if len(positions) else positions.new_zeros(1))
        found = {0: (x := from_local(ctx, x, 0, ctx.placement(sequence)))}
        for depth, layer in enumerate(list(layers.children())[: max(packed.taps)], 1):
            # This draw is from the stream that the ranks share, so they skip the same layers.
            if not (packed.layerdrop and torch.rand([], device="cpu") < packed.layerdrop):
                x = call(layer, x, ctx)
            if depth in packed.taps:
                found[depth] = x
        if (event := ctx.monitor.mixed.pop(sequence, None)) is not None:
            raise ValueError(
                f"{event.module} mixes tokens outside attention, in {event.op}. A tower's layers get all images and "
                "clips in one row, and so may mix tokens only in attention."
            )
        return torch.stack([ctx.local(found[tap], 0, sequence) for tap in packed.taps], dim=1)
