"""Instructions that launch our Triton kernels. A round packs once, attends once, and adds in place.

Each pass is lowered in the order in which it runs, so a sum learns its writers in that order.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from planner.backend import Attend, Expand, Merge, Pass, Transfer, Value
from runtime.attn.lowering.base import Frame, Instruction, Lowering, Op
from runtime.attn.lowering.triton_copies import Copy
from runtime.attn.lowering.triton_sums import RunningSum
from runtime.attn.lowering.triton_tiles import StepTiles, statistics_value
from runtime.attn.rank_schedule import RankSchedule
from runtime.comm.wire import WireLayout, buffer_under, new_buffer
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice


class TritonLowering(Lowering):
    packs_own = True

    def __init__(self, schedule: RankSchedule, kernels: KernelChoice, traits: Traits, batch: int) -> None:
        super().__init__(schedule, kernels, traits, batch)
        self._copies: dict[WireLayout, Copy] = {}
        # These belong to the pass that is being lowered.
        self._sums: dict[tuple[Value, ...], RunningSum] = {}
        self._last_write: dict[RunningSum, list[Op]] = {}
        self._statistics: set[Value] = set()
        self._runs_with: dict[Attend, list[Attend]] = {}

    def lower(self, steps: Pass) -> list[Instruction]:
        self._sums, self._last_write, self._statistics = {}, {}, set()
        # Dropout draws by step, so forward must then keep to the steps of backward.
        self._runs_with = {} if self.traits.dropout else _joined_forward_steps(steps)
        instructions = super().lower(steps)
        for total, ops in self._last_write.items():
            ops.append(total.close)
        return [each._replace(frees=(*each.frees, *_statistics_of(each.frees))) for each in instructions]

    def readable(self, tensor: Tensor) -> Tensor:
        aligned = tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 16 == 0
        return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)

    def start(self, step: Transfer) -> list[Op]:
        exchange, device = self.exchange(step), self.traits.device
        outgoing = exchange.outgoing
        pack = None if exchange.sends_in_place else self._copy(outgoing, packs=True)
        if (total := self._sums.get(tuple(step.reads))) is not None:
            tokens = np.concatenate([np.arange(0), *(segment.token_list() for segment in outgoing.segments)])
            total.wanted = (np.arange(self.batch)[:, None] * outgoing.size[0] + tokens).ravel()

        def start(frame: Frame) -> None:
            sources, targets = [frame.workspace.tensors[value] for value in step.reads], []
            if exchange.sends_in_place:
                sent = buffer_under(sources, outgoing.nbytes)
            else:
                sent = new_buffer(outgoing.nbytes, device)
                if pack is not None:
                    pack(sources, sent)
            if step.combine == "copy":
                targets = exchange.new_targets(device)
                frame.workspace.tensors.update(zip(step.writes, targets, strict=True))
            received = exchange.landing_buffer(targets, device)
            frame.scratch[step] = exchange.post(frame.wire, sent, received), received

        return [start]

    def wait(self, step: Transfer) -> list[Op]:
        exchange, ops = self.exchange(step), list[Op]()
        unpack = add = None
        if step.combine != "copy":
            total = self._sum(step.writes, ops)
            add = total.adds_messages(exchange.incoming) if exchange.incoming.segments else None
        elif not exchange.lands_in_place:
            unpack = self._copy(exchange.incoming, packs=False)

        def wait(frame: Frame) -> None:
            wait_for_messages, received = frame.scratch.pop(step)
            wait_for_messages()
            if unpack is not None:
                unpack([frame.workspace.tensors[value] for value in step.writes], received)
            if add is not None:
                add(frame, [received.view(dtype) for dtype in exchange.form.dtypes])

        ops.append(wait)
        return ops

    def attend(self, step: Attend) -> list[Op]:
        together = self._runs_with.get(step, [step])
        if not together:
            return []
        tiles = StepTiles(self, step, [tile for each in together for tile in self.schedule.tiles(each)])
        ops: list[Op] = []
        if not step.backward:
            ops += tiles.forward(self._sum(step.writes, ops))
            return ops
        if tiles.own and statistics_value(step.queries) not in self._statistics:
            self._statistics.add(statistics_value(step.queries))
            ops.append(tiles.statistics())
        ops += tiles.backward(self._sum(step.writes[:1], ops), self._sum(step.writes[1:], ops))
        return ops

    def merge(self, step: Merge) -> list[Op]:
        """Each token's last writer has closed its softmax already."""

        def rename(frame: Frame) -> None:
            for part, whole in zip(step.reads, step.writes, strict=True):
                frame.workspace.tensors[whole] = frame.workspace.tensors[part]

        return [rename]

    def expand_backward(self, step: Expand) -> list[Op]:
        ops: list[Op] = []
        total = self._sum(step.writes, ops)
        if total.tokens:
            add = total.adds_tokens(slice(0, total.tokens))
            ops.append(lambda frame: add(frame, self.latent_gradients(step, frame)))
        return ops

    def _sum(self, values: Sequence[Value], ops: list[Op]) -> RunningSum:
        """The sum that an instruction writes. The first such instruction allocates it, and the last closes it."""
        key = tuple(values)
        if key not in self._sums:
            size, form = self.schedule.size(key[0].shard_spec), self.format([value.tensor for value in key])
            self._sums[key] = RunningSum(key, size, form, self.traits.device)
            ops.append(self._sums[key].open)
            if self._sums[key].is_remote:
                self.in_one_buffer.add(key)
        self._last_write[self._sums[key]] = ops
        return self._sums[key]

    def _copy(self, layout: WireLayout, *, packs: bool) -> Copy | None:
        if layout.segments and layout not in self._copies:
            self._copies[layout] = Copy(layout, self.traits.device, packs=packs)
        return self._copies.get(layout)


def _joined_forward_steps(steps: Pass) -> dict[Attend, list[Attend]]:
    """The steps whose tiles each step runs, where that differs from its own.

    A rank's own tiles are two steps, so that backward can hide a transfer behind each. Forward runs them as one.
    """
    joined: dict[Attend, list[Attend]] = {}
    for first, second in pairwise(steps.steps):
        if not isinstance(first, Attend) or not isinstance(second, Attend) or first.backward:
            continue
        if (first.queries, first.keys) == (second.queries, second.keys):
            joined[first], joined[second] = [], [*joined.get(first, [first]), second]
    return joined


def _statistics_of(frees: Sequence[Value]) -> list[Value]:
    """The statistics of some queries are freed with them."""
    return [statistics_value(value.shard_spec) for value in frees if value.tensor == "q"]
