"""Run a tower on this rank's tokens, and hand each feature to the rank that holds its placeholder."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.backend import FeatureRouting, Features, Transfer
from runtime.adapters.hf.context import Run
from runtime.adapters.hf.mixing_probe import refuse_mixing_layers
from runtime.adapters.hf.multimodal.tower_schema import Arguments, LayerCall, Packed, Tower
from runtime.comm.collectives import Route, move
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import local_positions

_PROBED_TOKENS = 9


@dataclass(eq=False)
class SplitTower:
    """layers: by name. kinds: the kind of each attention module in them."""

    tower: Tower
    layers: dict[str, nn.Module]
    kinds: dict[nn.Module, str] = field(default_factory=dict)
    _probed: bool = False

    def features(
        self, run: Run, packed: Packed, placed: Features, arguments: Arguments, device: torch.device
    ) -> Tensor:
        """[placeholders, levels, width] for this rank's placeholders, row after row.

        A rank with no token or no feature works on a filler, so that backward meets every transfer on every rank.
        """
        sequence, group = self.tower.sequence, parallel_dims_of(run.compiled).cp
        routing = FeatureRouting.of(run.compiled, sequence, placed)

        def carried(step: Transfer, x: Tensor) -> Tensor:
            return move(Route(step, group.index), group, x.flatten(1)[None, :, None]).view(-1, *x.shape[1:])

        if not self._probed:
            self._probe(run, packed, arguments, device)
        taps = run.without_filler(self._taps(run, packed, arguments, device), 0, sequence)
        groups = carried(routing.collect, taps).unflatten(0, (-1, packed.merge))
        with run.streams.own():
            filled = groups if len(groups) else F.pad(groups, (0, 0, 0, 0, 0, 0, 0, 1))
            rows = torch.stack(packed.project(list(filled.unbind(2))), dim=1)
        order = np.argsort(placed.placeholder_idx[routing.src_rank == group.index])
        return carried(routing.deliver, rows[torch.from_numpy(order).to(device)])

    def _taps(self, run: Run, packed: Packed, arguments: Arguments, device: torch.device) -> Tensor:
        """[tokens, taps, width]."""
        held = local_positions(run.compiled, self.tower.sequence, device)
        with run.streams.own():
            x, call = packed.embed(arguments, held if len(held) else held.new_zeros(1))
        found = {0: x}
        for depth, layer in enumerate(list(self.layers.values())[: max(packed.taps)], 1):
            # This draw is from the stream that the ranks share, so they skip the same layers.
            if not (packed.layerdrop and torch.rand([], device="cpu") < packed.layerdrop):
                with run.streams.own():
                    x = call(layer, x, run)
                run.check_attended(module for module in layer.modules() if module in self.kinds)
            if depth in packed.taps:
                found[depth] = x
        return torch.stack([found[tap] for tap in packed.taps], dim=1)

    def _probe(self, run: Run, packed: Packed, arguments: Arguments, device: torch.device) -> None:
        def tiny_input() -> tuple[Tensor, LayerCall]:
            return packed.embed(arguments, torch.zeros(_PROBED_TOKENS, dtype=torch.int64, device=device))

        refuse_mixing_layers(self.layers, tiny_input, run)
        self._probed = True
