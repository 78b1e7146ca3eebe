"""What each step of a schedule asks of each rank, whenever it runs."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.counts import Figures
from planner.cost.machine import Floats, Machine, Work, sum_by
from planner.ir.ranges import Ints
from planner.ir.steps import Attend, Holding, Merge, Tiles, Transfer, Value


class Traffic(NamedTuple):
    """One transfer. The first three have an entry for each message between two ranks, the others for each rank.

    packed: bytes copied into buffers before they are sent. landed: bytes that arrive in buffers of their own.
    lends: the rank sends straight from its tensors, which must outlive the transfer.
    start, finish: the rank's own seconds to post the transfer and to take it in. wire: the seconds of its links.
    """

    sender: Ints
    receiver: Ints
    size: Floats
    sent: Floats
    packed: Floats
    landed: Floats
    lends: NDArray[np.bool_]
    start: Floats
    wire: Floats
    lost: Floats
    finish: Floats


class Loads:
    def __init__(self, figures: Figures, machine: Machine) -> None:
        self.figures, self.machine, self.ranks = figures, machine, figures.ranks
        self.traffic: Callable[[Transfer], Traffic] = cache(self._traffic)
        self.cells: Callable[[Holding], Floats] = cache(self._cells)
        self._work: dict[Tiles, Work] = {}

    def elements(self, value: Value) -> Floats:
        return self.cells(value.holding) * self.figures.sizes.width(value.tensor)

    def wire_item(self, tensor: str) -> int:
        return self.machine.wide if tensor.endswith("lse") else self.machine.item

    def work(self, step: Attend) -> Work:
        if step.tiles not in self._work:
            heads, kv_heads = (held.heads[:, 1] - held.heads[:, 0] for held in (step.queries, step.keys))
            tiles, strip = self.figures.tiles(step), self.machine.hardware.strip
            self._work[step.tiles] = Work.of(tiles, heads, kv_heads, rows=self.figures.rows, strip=strip)
        return self._work[step.tiles]

    def seconds(self, step: Attend | Merge) -> Floats:
        machine = self.machine
        if isinstance(step, Attend):
            spent = machine.kernel_seconds(self.work(step), self.figures.sizes, backward=step.backward)
        else:
            spent = machine.copy_seconds(self.elements(step.reads[0]) * (machine.wide + machine.item))
        return spent + machine.step_seconds

    def _cells(self, holding: Holding) -> Floats:
        """The (row, token, head) triples that each rank holds."""
        heads = holding.heads[:, 1] - holding.heads[:, 0]
        return holding.table().sizes().astype(np.float64) * heads * self.figures.rows

    def _traffic(self, step: Transfer) -> Traffic:
        machine, ranks, messages = self.machine, self.ranks, step.messages()[0]
        sender, receiver = messages.sender, messages.receiver
        cells, away = messages.cells().astype(np.float64) * self.figures.rows, sender != receiver
        size = cells * sum(self.figures.sizes.width(tensor) * self.wire_item(tensor) for tensor in step.tensors)
        one_run = (np.bincount(messages.tokens.row, minlength=len(cells)) == 1) & (self.figures.rows == 1)

        def contiguous(holding: Holding, rank: Ints) -> NDArray[np.bool_]:
            all_heads = (messages.heads == holding.heads[rank]).all(axis=1)
            result: NDArray[np.bool_] = (cells == self.cells(holding)[rank]) | (one_run & all_heads)
            return result

        # Sums are kept wide, and are rounded into a buffer to travel.
        rounded = machine.item < machine.wide and step.tensors[0] in ("part", "dq", "dk")
        lent = contiguous(step.source, sender) & (not rounded)
        in_place = contiguous(step.target, receiver) & (step.combine == "copy") & away
        packed = sum_by(sender, size * (away & ~lent), ranks)
        written = sum_by(receiver, size * ~in_place, ranks)
        posted = (sum_by(sender, away, ranks) + sum_by(receiver, away, ranks)) * len(step.tensors)
        wire, lost = machine.wire_seconds(sender[away], receiver[away], size[away])
        passes = 2 if step.combine == "copy" else 1 + 2 * machine.wide / machine.item
        return Traffic(
            *(sender[away], receiver[away], size[away]),
            sent=sum_by(sender, size * away, ranks),
            packed=packed,
            landed=sum_by(receiver, size * (away & ~in_place), ranks),
            lends=sum_by(sender, lent | ~away, ranks) > 0,
            start=machine.step_seconds + posted * machine.hardware.message_us * 1e-6 + machine.copy_seconds(2 * packed),
            wire=wire,
            lost=lost,
            finish=machine.copy_seconds(passes * written),
        )
