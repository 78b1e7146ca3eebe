"""A schedule, lowered once for a rank and a binding to flat lists of instructions. Every layer replays them."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from planner.backend import Pass, Value
from runtime.attn.lowering.base import Frame, Instruction, Lowering
from runtime.attn.lowering.torch_ops import TorchLowering
from runtime.attn.rank_schedule import RankSchedule
from runtime.base.torch_internals import traced
from runtime.kernels.accumulators import Workspace
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice


class Program:
    def __init__(self, rank_schedule: RankSchedule, kernels: KernelChoice, traits: Traits, batch: int) -> None:
        self.rank_schedule, self.schedule, self.traits = rank_schedule, rank_schedule.schedule, traits
        self._lowering: Lowering
        if kernels.triton:
            from runtime.attn.lowering.triton_ops import TritonLowering  # Triton is optional.

            self._lowering = TritonLowering(rank_schedule, kernels, traits, batch)
        else:
            self._lowering = TorchLowering(rank_schedule, kernels, traits, batch)
        self._instructions: dict[Pass, list[Instruction]] = {}

    def instructions(self, steps: Pass) -> list[Instruction]:
        """A pass is lowered when it first runs, so that inference never pays for backward."""
        if steps not in self._instructions:
            self._instructions[steps] = self._lowering.lower(steps)
        return self._instructions[steps]

    def workspace(self, steps: Pass, inputs: Sequence[Tensor]) -> Workspace:
        tensors = dict(zip(steps.inputs, map(self._lowering.readable, inputs), strict=True))
        return Workspace(tensors, self._lowering.shape, self.traits.dtype, self.traits.device)

    def run(self, steps: Pass, frame: Frame) -> dict[Value, Tensor]:
        """The one loop that runs every strategy, forward and backward."""
        device, direction = self.traits.device, "backward" if steps is self.schedule.backward else "forward"
        with frame.wire.turn(), frame.wire.meter.in_attention(device), ExitStack() as context:
            if device.type != "meta" and torch.is_autocast_enabled(device.type):
                context.enter_context(torch.autocast(device.type, enabled=False))
            if device.type == "cuda":  # Triton launches on the current device.
                context.enter_context(torch.cuda.device(device))
            context.enter_context(traced(f"{self.rank_schedule.name} {direction}"))
            for name, ops, frees in self.instructions(steps):
                with traced(name):
                    for op in ops:
                        op(frame)
                for value in frees:
                    frame.workspace.free(value)
        return {value: frame.workspace.read(value) for value in steps.outputs}
