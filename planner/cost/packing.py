"""Pack documents into rows of a fixed size, and group the rows into steps whose replicas take equally long.

A row that holds one very long document costs several times the mean, and no choice of its neighbours can mend that.
So a whole epoch is packed at once, and rows of like cost share a step.
"""

import heapq
from bisect import bisect_left
from functools import cached_property
from operator import mul
from typing import NamedTuple

import numpy as np

from planner.cost.machine import Floats
from planner.ir.ranges import Ints, ints
from planner.layouts.by_document import PAIRS_A_WIDTH
from planner.spec.resolve import Heads, heads_of
from planner.spec.schema import Attention, Spec

# For a spec that leaves its layers to the model.
_ASSUMED = Attention(heads=32, head_dim=128, mask="causal")
# How far the order of the documents may stray from longest first. Without that, every epoch would have the same rows.
_JITTERS = (0.2, 0.05, 0.0)


class Decoder(NamedTuple):
    """The attention layers over the decoder's tokens. Costs are in pairs of one head's one dim."""

    layers: list[tuple[Attention, Heads]]

    @classmethod
    def of(cls, spec: Spec) -> "Decoder":
        layers = [
            layer
            for layer in spec.attention.values()
            if layer.sequence == layer.kv_sequence and not spec.sequences[str(layer.sequence)].feeds
        ]
        return cls([(layer, heads_of(layer, 1) or Heads(32, 32, 128, 128)) for layer in layers or [_ASSUMED]])

    @property
    def pair_costs(self) -> list[int]:
        return [(layer.layers or 1) * size.heads * (size.head_dim + size.value_dim) for layer, size in self.layers]

    @property
    def token_cost(self) -> int:
        """In the linear layers."""
        widths = (size.heads * size.head_dim for _, size in self.layers)
        return PAIRS_A_WIDTH * sum(map(mul, self.pair_costs, widths))

    def attention_costs(self, lengths: Ints) -> Floats:
        tokens, costs = lengths.astype(np.float64), np.zeros(len(lengths))
        for (layer, _), cost in zip(self.layers, self.pair_costs, strict=True):
            reach = np.minimum(tokens, reach_of(layer))
            costs += cost * reach * (tokens - reach / 2) * (2 if layer.mask == "full" else 1)
        return costs


def reach_of(layer: Attention) -> float:
    return min(layer.window_size or np.inf, layer.chunk or np.inf)


def document_costs(spec: Spec, lengths: Ints) -> Floats:
    """The predicted work of each document in the decoder's layers, attention and linear, in arbitrary units."""
    decoder = Decoder.of(spec)
    return decoder.attention_costs(lengths) + float(decoder.token_cost) * lengths


class Packer:
    """lengths: none is above `tokens`, which is the size of a row. costs: the predicted work of each document."""

    def __init__(self, lengths: Ints, costs: Floats, *, tokens: int, replicas: int) -> None:
        self._lengths, self._costs, self._tokens, self._replicas = lengths, costs, tokens, replicas

    @cached_property
    def steps(self) -> int:
        """The fewest steps that were found to hold all documents. Every epoch has as many."""
        order = np.argsort(-self._lengths, kind="stable")

        def fits(steps: int) -> bool:
            return self._rows(order, steps * self._replicas) is not None

        too_few, more = -(-int(self._lengths.sum()) // (self._tokens * self._replicas)) - 1, 1
        while not fits(too_few + more):
            too_few, more = too_few + more, 2 * more
        return too_few + 1 + bisect_left(range(too_few + 1, too_few + more), True, key=fits)

    def epoch(self, seed: tuple[int, ...]) -> list[list[list[int]]]:
        """For each step and replica, its documents. Rows are empty only where there are more of them than documents."""
        random, count = np.random.default_rng(seed), self.steps * self._replicas
        shuffled = random.permutation(len(self._lengths))
        orders = (
            shuffled[np.argsort(-self._lengths[shuffled] * (1 + jitter * random.random(len(shuffled))), kind="stable")]
            for jitter in _JITTERS
        )
        row_of = next(found for order in orders if (found := self._rows(order, count)) is not None)
        rows: list[list[int]] = [[] for _ in range(count)]
        for document, row in zip(shuffled.tolist(), row_of[shuffled].tolist(), strict=True):
            rows[row].append(document)
        by_cost = np.argsort(-np.bincount(row_of, self._costs, count), kind="stable").reshape(self.steps, -1)
        steps = random.permuted(random.permutation(by_cost), axis=1)
        return [[rows[row] for row in step] for step in steps.tolist()]

    def _rows(self, order: Ints, count: int) -> Ints | None:
        """The row of each document, when each in turn joins the emptiest. None if one does not fit."""
        filled, found = [(0, row) for row in range(count)], []
        for length in self._lengths[order].tolist():
            used, row = filled[0]
            if used + length > self._tokens:
                return None
            heapq.heapreplace(filled, (used + length, row))
            found.append(row)
        return ints(found)[np.argsort(order)]
