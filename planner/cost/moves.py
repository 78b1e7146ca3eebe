"""Under `inputs: local`, price a placement against leaving every token at home, and take the faster."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.moves import home_layout, move_steps
from planner.cost.machine import Floats, Machine, machine_of, sum_by
from planner.cost.packing import Decoder, reach_of
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, distinct, expand, ints
from planner.layouts.near_home import place
from planner.layouts.unplaced import Document, Piece
from planner.spec.schema import Spec

# The price is a rough one, so a move must promise this much.
_MARGIN = 1.05
# A unit of `Decoder` is 2 flops in forward. Backward takes twice as many in a linear layer, and 2.5 times in attention.
_LINEAR_FLOPS, _ATTENTION_FLOPS = 6, 7
# Keys travel in forward and again in backward, and so do their gradients.
_KEY_PASSES = 3
# To pack, to unpack, and to attend in more steps than at home.
_LAUNCHES_OF_A_FETCH = 8


def on_device(spec: Spec, device: str) -> Spec:
    """With the hardware of this type of device, unless it names its own.

    CPU ranks are for trying things at small sizes, so they get no fixed costs, and move tokens as a large job would.
    """
    if spec.topology.hardware is not None or device not in ("cpu", "npu"):
        return spec
    hardware = Machine.of(
        spec.model_copy(update={"topology": spec.topology.model_copy(update={"kernel": device})})
    ).hardware
    if device == "cpu":
        link = hardware.inside_node.model_copy(update={"latency_us": 0})
        hardware = hardware.model_copy(
            update={"step_us": 0, "message_us": 0, "inside_node": link, "between_nodes": link}
        )
    return spec.model_copy(update={"topology": spec.topology.model_copy(update={"hardware": hardware})})


def move_seconds(bound: BoundPlan, sequence: str, width: int) -> float:
    """Of a hidden state of this width there and back, in forward and in backward."""
    sends, machine = move_steps(bound, sequence)[0].messages()[0], machine_of(bound)
    away = sends.sender != sends.receiver
    sizes = sends.cells()[away] * float(width * machine.item)
    return 4 * float(machine.wire_seconds(sends.sender[away], sends.receiver[away], sizes, batched=True)[0].max())


def local_layout(spec: Spec, shape: Shape) -> RangeTable:
    batch = _Batch(spec, shape)
    at_home, node = batch.seconds_at_home(), batch.machine.node
    best, limit = home_layout(shape), at_home.max() / _MARGIN
    # Where the links between nodes are slow, each node may still even out its own ranks.
    for group in (np.zeros_like(node), node) if node.any() else (node,):
        if_even = sum_by(group, at_home, 0) / np.bincount(group)
        if if_even.max() < limit and (seconds := batch.seconds(pieces := batch.placed(group))) < limit:
            best, limit = RangeTable.of(len(node), pieces.rank, pieces.start, pieces.stop), seconds
    return best


class _Pieces(NamedTuple):
    """The columns of a placement, in the order of the tokens. first: where the piece's document starts."""

    start: Ints
    stop: Ints
    first: Ints
    home: Ints
    rank: Ints
    work: Floats

    @classmethod
    def of(cls, placed: Iterable[tuple[int, Piece]]) -> "_Pieces":
        rows = sorted(
            (piece.start, piece.stop, piece.document.start, piece.document.home, rank, piece.work)
            for rank, piece in placed
            if piece.tokens
        )
        *columns, work = zip(*rows, strict=True)
        start, stop, first, home, rank = map(ints, columns)
        return cls(start, stop, first, home, rank, np.array(work, dtype=np.float64))


class _Batch:
    """A run of padding counts as a document of its own, which has no attention work."""

    def __init__(self, spec: Spec, shape: Shape) -> None:
        self.machine, self._decoder, self._spec = Machine.of(spec), Decoder.of(spec), spec
        (row,), self._ranks = shape.rows, len(shape.homes)
        padding = ints(row.padding).reshape(-1)
        ends = distinct(np.concatenate([[0], np.cumsum(row.documents), padding]))
        is_real = padding.searchsorted(ends[:-1], "right") % 2 == 0
        homes = np.cumsum(shape.homes).searchsorted(ends[:-1], "right")
        prefixes = ints(row.prefixes or [0] * len(row.documents))
        prefixes = prefixes[np.cumsum(row.documents).searchsorted(ends[:-1], "right")]
        layers = [
            _LayerCost(cost, int(min(reach_of(layer), ends[-1])), layer.mask)
            for (layer, _), cost in zip(self._decoder.layers, self._decoder.pair_costs, strict=True)
        ]
        columns = (column.tolist() for column in (ends[:-1], ends[1:], homes, is_real, prefixes))
        self._documents = [
            Document(start, stop, home, partial(_work_before, layers if real else [], stop - start, prefix))
            for start, stop, home, real, prefix in zip(*columns, strict=True)
        ]
        # A mixer's layer has as many linear layers as an attention layer.
        count = sum(layer.layers or 1 for layer, _ in self._decoder.layers)
        mixers = sum(mixer.layers or 1 for mixer in spec.mixers.values())
        self._token_work = self._decoder.token_cost * (count + mixers) // count

    def placed(self, group: Ints) -> _Pieces:
        """group: that of each rank. No token leaves its group."""
        placed: dict[int, list[Piece]] = {}
        groups, nodes = group.tolist(), self.machine.node.tolist()
        for index in range(groups[-1] + 1):
            ranks = {rank: node for rank, node in enumerate(nodes) if groups[rank] == index}
            placed |= place([each for each in self._documents if each.home in ranks], ranks, self._token_work)
        return _Pieces.of((rank, piece) for rank, pieces in placed.items() for piece in pieces)

    def seconds_at_home(self) -> Floats:
        whole = _Pieces.of((each.home, Piece.of(each, each.start, each.stop)) for each in self._documents)
        linear, attention = self._computing(whole)
        return linear + attention

    def seconds(self, pieces: _Pieces) -> float:
        """Ranks that share a document wait for each other before attention, and after it."""
        linear, attention = self._computing(pieces)
        busy, lost = self._fetching(pieces)
        width = max(size.heads * size.head_dim for _, size in self._decoder.layers)
        moving = 4 * self._wire(pieces.home, pieces.rank, (pieces.stop - pieces.start) * float(width))[0]
        return float(linear.max() + np.maximum(attention + lost, busy).max() + moving.max())

    def _computing(self, pieces: _Pieces) -> tuple[Floats, Floats]:
        speeds, unit = self.machine.hardware.kernel.nearest(self._spec.dtype)[1], 1e-12 / self._spec.topology.tp
        tokens = sum_by(pieces.rank, pieces.stop - pieces.start, self._ranks)
        work = sum_by(pieces.rank, pieces.work, self._ranks)
        linear = tokens * self._token_work * unit * _LINEAR_FLOPS / (speeds.matmul_tflops or speeds.forward.tflops)
        return linear, work * unit * _ATTENTION_FLOPS / (speeds.backward.ragged_tflops or speeds.backward.tflops)

    def _fetching(self, pieces: _Pieces) -> tuple[Floats, Floats]:
        """The readers of a piece in another node share its way there, and relay their parts to each other."""
        start, stop, first = pieces.start, pieces.stop, pieces.first
        needing, sending = expand(first.searchsorted(first), first.searchsorted(first, "right"))
        sender, receiver, node = pieces.rank[sending], pieces.rank[needing], self.machine.node
        way = sending * (node[-1] + 1) + node[receiver]
        busy, lost = np.zeros(self._ranks), np.zeros(self._ranks)
        for layer, size in self._decoder.layers:
            low = start[needing] - reach_of(layer)
            high = stop[needing] + (0 if layer.mask == "causal" else reach_of(layer))
            keys = (np.minimum(stop[sending], high) - np.maximum(start[sending], low)) * (pieces.work[needing] > 0)
            width = size.latent_dim + size.rope_dim or size.kv_heads * (size.head_dim + size.value_dim)
            numbers = keys * (width / self._spec.topology.tp)
            readers = np.maximum(sum_by(way, (keys > 0) & (node[sender] != node[receiver]), 0), 1)[way]
            own_busy, own_lost = self._wire(sender, receiver, numbers / readers)
            relayed = sum_by(receiver, numbers - numbers / readers, self._ranks) * self.machine.item
            own_busy += relayed / (self.machine.hardware.inside_node.rate(True) * 1e9)
            if (sent := (keys > 0) & (sender != receiver)).any():
                messages = sum_by(sender, sent, self._ranks) + sum_by(receiver, sent, self._ranks)
                hops = 1 + int(readers.max() > 1)
                own_lost += hops * self.machine.host_seconds(launches=_LAUNCHES_OF_A_FETCH, messages=messages)
            passes = _KEY_PASSES * (layer.layers or 1)
            busy, lost = busy + passes * own_busy, lost + passes * own_lost
        return busy, lost

    def _wire(self, sender: Ints, receiver: Ints, numbers: Floats) -> tuple[Floats, Floats]:
        away = (sender != receiver) & (numbers > 0)
        return self.machine.wire_seconds(sender[away], receiver[away], numbers[away] * self.machine.item, batched=True)


class _LayerCost(NamedTuple):
    pair: int
    reach: int
    mask: str | None


def _work_before(layers: list[_LayerCost], length: int, prefix: int, position: int) -> int:
    """The attention work of a document's first tokens, in the units of `Decoder`."""
    twice = 0
    for pair, reach, mask in layers:
        twice += pair * _twice_causal(position, reach)
        # Where tokens see ahead, they mirror what the last ones see behind.
        if mask in ("full", "prefix_lm"):
            ahead = length if mask == "full" else min(prefix, length)
            twice += pair * (_twice_causal(ahead, reach) - _twice_causal(max(ahead - position, 0), reach))
    return twice // 2


def _twice_causal(tokens: int, reach: int) -> int:
    """Twice the pairs of so many tokens under a causal window."""
    seen = min(tokens, reach)
    return seen * (2 * tokens - seen)
