"""What each step of a schedule asks of each rank, whenever it runs."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.cost.counts import LayerStats
from planner.cost.machine import Floats, Machine, Work, sum_by
from planner.ir.ranges import Ints
from planner.ir.steps import Attend, Expand, Merge, ShardSpec, Tiles, Transfer, Value


class Traffic(NamedTuple):
    """One transfer. The first three have an entry for each message between two ranks, the others for each rank.

    packed: bytes copied into buffers before they are sent. landed: bytes that arrive in buffers of their own.
    in_place: the rank sends straight from its tensors, which must outlive the transfer.
    start, finish: the seconds of the copies before and after it. wire: those of the rank's links. host: the host's.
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
    host: Floats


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
            tiles, rows, packed = self.stats.tiles(step), self.stats.rows, self.stats.packed
            self._work[step.tiles] = self.machine.work(tiles, heads, kv_heads, rows=rows, packed=packed)
        return self._work[step.tiles]

    def seconds(self, step: Attend | Merge | Expand) -> Floats:
        """Without the host's time. Triton's kernels close the softmax themselves, so their merge is free."""
        machine = self.machine
        if isinstance(step, Attend):
            return machine.kernel_seconds(self.work(step), self.stats.sizes, backward=step.backward)
        if isinstance(step, Expand):
            sizes, cells = self.stats.sizes, self.cells(step.keys)
            flops = 2 * cells * sizes.latent_dim * (sizes.head_dim - sizes.rope_dim + sizes.value_dim)
            rate = 1e12 * machine.hardware.kernel.nearest(machine.dtype)[1].forward.tflops
            copies = machine.copy_seconds(2 * cells * (sizes.head_dim + sizes.value_dim) * machine.item)
            return flops * (1 + step.backward) / rate + copies
        moved = self.elements(step.reads[0]) * (machine.accum_item + machine.item)
        return machine.copy_seconds(moved * (not machine.triton))

    def host_seconds(self, step: Attend | Merge | Expand) -> Floats:
        if isinstance(step, Expand):
            return self.machine.host_seconds(launches=6 if step.backward else 4)
        if isinstance(step, Merge):
            return self.machine.host_seconds(launches=0 if self.machine.triton else 3)
        launches = self.work(step).launches(backward=step.backward, triton=self.machine.triton)
        return self.machine.host_seconds(launches=launches)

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

        def mirrors(shard_spec: ShardSpec, rank: Ints) -> NDArray[np.bool_]:
            """For each rank, whether its messages are its tensors, or runs of the bytes of its only tensor."""
            held = self.cells(shard_spec)
            is_run = one_run & (messages.heads == shard_spec.heads[rank]).all(axis=1) & (len(step.tensors) == 1)
            all_whole, all_runs = (sum_by(rank, ~each, ranks) == 0 for each in (cells == held[rank], is_run))
            covered = sum_by(rank, cells, ranks)
            result: NDArray[np.bool_] = (covered > 0) & (all_whole | (all_runs & (covered >= held)))
            return result

        # What a rank keeps for itself goes through the buffers of an all-to-all, and through Triton's.
        buffered = away | step.is_collective | machine.triton
        whole = sum((self.elements(value) * self.wire_item(value.tensor) for value in step.reads), np.zeros(ranks))
        # Several tensors are one buffer if they arrived as one, or if Triton wrote them for a message.
        copies, is_remote = step.combine == "copy", step.source.remote is not None
        one_buffer = len(step.tensors) == 1 or (is_remote and (copies or machine.triton))
        # torch keeps sums wide, and rounds them into a buffer to travel.
        rounded = machine.item < machine.accum_item and step.tensors[0] in ("part", "dq", "dk") and not machine.triton
        sends_whole, lands_in_place = mirrors(step.source, sender), mirrors(step.target, receiver) & copies
        in_place = sends_whole & one_buffer & (not rounded)
        packed = np.where(sends_whole, whole * ~in_place, sum_by(sender, size * buffered, ranks))
        written = sum_by(receiver, size, ranks) * ~lands_in_place
        posted = np.ones(ranks) if step.is_collective else sum_by(sender, away, ranks) + sum_by(receiver, away, ranks)
        wire, lost = machine.wire_seconds(sender[away], receiver[away], size[away], batched=not step.is_collective)
        passes = 2 if copies else 1 + 2 * machine.accum_item / machine.item
        unpacks = 1 if machine.triton else sum_by(receiver, np.full(len(size), len(step.tensors)), ranks)
        return Traffic(
            *(sender[away], receiver[away], size[away]),
            sent=sum_by(sender, size * away, ranks),
            packed=packed,
            landed=sum_by(receiver, size * buffered, ranks) * ~lands_in_place,
            in_place=in_place | (sum_by(sender, ~buffered, ranks) > 0),
            start=machine.copy_seconds(2 * packed),
            wire=wire,
            lost=lost,
            finish=machine.copy_seconds(passes * written),
            host=machine.host_seconds(launches=np.sign(packed) + np.sign(written) * unpacks, messages=posted),
        )
