"""What one layer of a layer type costs each rank, over the whole batch: pairs computed and bytes sent."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, total_by
from planner.ir.steps import Attend, Messages, Tiles, Transfer
from planner.schedule.passes import Pass
from planner.spec.schema import ITEM_BYTES


class LayerStats:
    def __init__(self, bound: BoundPlan, name: str) -> None:
        self.schedule, self.sizes = bound.schedule(name), bound.heads(name)
        self.ranks, self.rows = bound.spec.topology.cp, bound.batch_rows(name)
        self.packed = bound.is_packed(name)
        self._item_bytes, self._mask = ITEM_BYTES[bound.spec.dtype], bound.dense_mask(name)
        self._tiles: Callable[[Tiles], Bands] = cache(lambda tiles: tiles(None))
        self.step_bytes: Callable[[Transfer], Ints] = cache(self._step_bytes)
        self.step_pairs: Callable[[Attend], list[int]] = cache(self._step_pairs)

    @classmethod
    def of(cls, bound: BoundPlan, name: str) -> "LayerStats":
        return bound.derived(cls, name)

    @property
    def attends(self) -> list[Attend]:
        return [step for step in self.schedule.forward.steps if isinstance(step, Attend)]

    @cached_property
    def pairs(self) -> list[int]:
        """The visible (query, key, head) triples that each rank computes."""
        return [sum(own) for own in zip(*map(self.step_pairs, self.attends), strict=True)]

    def sent_bytes(self, plan: Pass) -> list[int]:
        transfers = (self.step_bytes(step) for step in plan.steps if isinstance(step, Transfer))
        totals: list[int] = sum(transfers, np.zeros(self.ranks, dtype=np.int64)).tolist()
        return totals

    def tiles(self, step: Attend) -> Bands:
        return self._tiles(step.tiles)

    def message_bytes(self, step: Transfer, messages: Messages) -> Ints:
        """A copy within a rank sends nothing."""
        cell = sum(
            self.sizes.width(tensor) * (max(self._item_bytes, 4) if tensor.endswith("lse") else self._item_bytes)
            for tensor in step.tensors
        )
        return np.where(messages.sender == messages.receiver, 0, messages.cells() * self.rows * cell)

    def _step_bytes(self, step: Transfer) -> Ints:
        sends = step.messages()[0]
        return total_by(sends.sender, self.message_bytes(step, sends), self.ranks)

    def _step_pairs(self, step: Attend) -> list[int]:
        tiles, heads = self.tiles(step), step.queries.heads.tolist()
        pairs = np.where(tiles.partial, 0, tiles.pairs())
        shared = total_by(tiles.rank, pairs * (tiles.row == ALL_ROWS), self.ranks).tolist()
        single = total_by(tiles.rank, pairs * (tiles.row != ALL_ROWS), self.ranks).tolist()
        # Python's integers, since long sequences with many heads pass 2 ** 63.
        totals = [
            (a * self.rows + b) * (last - first) for a, b, (first, last) in zip(shared, single, heads, strict=True)
        ]
        if self._mask is not None:
            for tile in np.stack(tiles.select(tiles.partial == 1), axis=1).tolist():
                totals[tile[-1]] += self._mask.count(tuple(tile), rows=self.rows, heads=range(*heads[tile[-1]]))
        return totals


def imbalance(amounts: list[int]) -> float:
    """The largest amount over the mean."""
    return max(amounts) * len(amounts) / sum(amounts) if any(amounts) else 1.0
