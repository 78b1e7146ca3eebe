"""Run a tower on this rank's tokens, and hand each feature to the rank that holds its placeholder."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.backend import FeatureRouting, Features, Transfer
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.inputs import Arguments
from runtime.adapters.hf.multimodal.tower_schema import PackedMedia, Tower
from runtime.comm.collectives import Route, move
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import local_positions
from runtime.sharded_tensor.boundary import from_local


@dataclass(eq=False)
class SplitTower:
    """name: what a spec's patterns call its module."""

    tower: Tower
    module: nn.Module
    name: str

    def features(
        self, ctx: HFContext, packed: PackedMedia, placed: Features, arguments: Arguments, device: torch.device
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
            filled = groups if len(groups) else F.pad(groups, (0, 0, 0, 0, 0, 0, 0, 1))
            rows = torch.stack(packed.project(list(filled.unbind(2))), dim=1)
        order = np.argsort(placed.placeholder_idx[routing.src_rank == group.index])
        return carried(routing.deliver, rows[torch.from_numpy(order).to(device)])

    def _taps(self, ctx: HFContext, packed: PackedMedia, arguments: Arguments, device: torch.device) -> Tensor:
        """[this rank's tokens, taps, width]."""
        sequence, layers = self.tower.sequence, self.module.get_submodule(self.tower.layers.removesuffix(".*"))
        held = local_positions(ctx.compiled, sequence, device)
        with ctx.on_own_tokens():
            x, call = packed.embed(arguments, held if len(held) else held.new_zeros(1))
        found = {0: (x := from_local(ctx, x, 0, ctx.placement(sequence)))}
        for depth, layer in enumerate(list(layers.children())[: max(packed.taps)], 1):
            # This draw is from the stream that the ranks share, so they skip the same layers.
            if not (packed.layerdrop and torch.rand([], device="cpu") < packed.layerdrop):
                x = call(layer, x, ctx)
            if depth in packed.taps:
                found[depth] = x
        if (event := ctx.forward.mixed.pop(sequence, None)) is not None:
            raise ValueError(
                f"{event.module} mixes tokens outside attention, in {event.op}. A tower's layers get all images and "
                "clips in one row, and so may mix tokens only in attention."
            )
        return torch.stack([ctx.local(found[tap], 0, sequence) for tap in packed.taps], dim=1)
