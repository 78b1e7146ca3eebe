"""What each step of a schedule asks of each rank, whenever it runs."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.counts import LayerStats
from planner.cost.machine import Floats, Machine, Work, sum_by
from planner.ir.ranges import Ints
from planner.ir.steps import Attend, Merge, ShardSpec, Tiles, Transfer, Value


class Traffic(NamedTuple):
    """One transfer. The first three have an entry for each message between two ranks, the others for each rank.

    packed: bytes copied into buffers before they are sent. landed: bytes that arrive in buffers of their own.
    in_place: the rank sends straight from its tensors, which must outlive the transfer.
    start, finish: the rank's own seconds to post the transfer and to take it in. wire: the seconds of its links.
    """

    sender: Ints
    receiver: Ints
    size: Floats
    sent: Floats
    packed: Floats
    landed: Floats
    in_place: NDArray[np.bool_]
    start: Floats
    wire: Floats
    lost: Floats
    finish: Floats


class StepCosts:
    def __init__(self, stats: LayerStats, machine: Machine) -> None:
        self.stats, self.machine, self.ranks = stats, machine, stats.ranks
        self.traffic: Callable[[Transfer], Traffic] = cache(self._traffic)
        self.cells: Callable[[ShardSpec], Floats] = cache(self._cells)
        self._work: dict[Tiles, Work] = {}

    def elements(self, value: Value) -> Floats:
        return self.cells(value.shard_spec) * self.stats.sizes.width(value.tensor)

    def wire_item(self, tensor: str) -> int:
        return self.machine.accum_item if tensor.endswith("lse") else self.machine.item

    def work(self, step: Attend) -> Work:
        if step.tiles not in self._work:
            heads, kv_heads = (held.heads[:, 1] - held.heads[:, 0] for held in (step.queries, step.keys))
            tiles, strip = self.stats.tiles(step), self.machine.hardware.strip
            self._work[step.tiles] = Work.of(tiles, heads, kv_heads, rows=self.stats.rows, strip=strip)
        return self._work[step.tiles]

    def seconds(self, step: Attend | Merge) -> Floats:
        machine = self.machine
        if isinstance(step, Attend):
            spent = machine.kernel_seconds(self.work(step), self.stats.sizes, backward=step.backward)
        else:
            spent = machine.copy_seconds(self.elements(step.reads[0]) * (machine.accum_item + machine.item))
        return spent + machine.step_seconds

    def _cells(self, shard_spec: ShardSpec) -> Floats:
        """The (row, token, head) triples that each rank holds."""
        heads = shard_spec.heads[:, 1] - shard_spec.heads[:, 0]
        return shard_spec.table().sizes().astype(np.float64) * heads * self.stats.rows

    def _traffic(self, step: Transfer) -> Traffic:
        machine, ranks, messages = self.machine, self.ranks, step.messages()[0]
        sender, receiver = messages.sender, messages.receiver
        cells, away = messages.cells().astype(np.float64) * self.stats.rows, sender != receiver
        size = cells * sum(self.stats.sizes.width(tensor) * self.wire_item(tensor) for tensor in step.tensors)
        one_run = (np.bincount(messages.tokens.row, minlength=len(cells)) == 1) & (self.stats.rows == 1)

        def contiguous(shard_spec: ShardSpec, rank: Ints) -> NDArray[np.bool_]:
            all_heads = (messages.heads == shard_spec.heads[rank]).all(axis=1)
            result: NDArray[np.bool_] = (cells == self.cells(shard_spec)[rank]) | (one_run & all_heads)
            return result

        # Sums are kept wide, and are rounded into a buffer to travel.
        rounded = machine.item < machine.accum_item and step.tensors[0] in ("part", "dq", "dk")
        still_in_use = contiguous(step.source, sender) & (not rounded)
        in_place = contiguous(step.target, receiver) & (step.combine == "copy") & away
        packed = sum_by(sender, size * (away & ~still_in_use), ranks)
        written = sum_by(receiver, size * ~in_place, ranks)
        posted = (sum_by(sender, away, ranks) + sum_by(receiver, away, ranks)) * len(step.tensors)
        wire, lost = machine.wire_seconds(sender[away], receiver[away], size[away], batched=step.kind != "all-to-all")
        passes = 2 if step.combine == "copy" else 1 + 2 * machine.accum_item / machine.item
        return Traffic(
            *(sender[away], receiver[away], size[away]),
            sent=sum_by(sender, size * away, ranks),
            packed=packed,
            landed=sum_by(receiver, size * (away & ~in_place), ranks),
            in_place=sum_by(sender, still_in_use | ~away, ranks) > 0,
            start=machine.step_seconds + posted * machine.hardware.message_us * 1e-6 + machine.copy_seconds(2 * packed),
            wire=wire,
            lost=lost,
            finish=machine.copy_seconds(passes * written),
        )
