"""Under `inputs: local`, price a placement against leaving every token at home, and take the faster."""

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.moves import home_layout, move_steps
from planner.cost.machine import Floats, Machine, machine_of, sum_by
from planner.cost.packing import Decoder, reach_of
from planner.ir.batch_shape import Shape
from planner.ir.ranges import Ints, RangeTable, distinct, expand, ints
from planner.layouts.near_home import Documents, Pieces, layout_of, place
from planner.spec.schema import Spec

# The price is a rough one, so a move must promise this much.
_MARGIN = 1.05
_GOOD_ENOUGH = 1.3
# A unit of `Decoder` is 2 flops in forward. Backward takes twice as many in a linear layer, and 2.5 times in attention.
_LINEAR_FLOPS, _ATTENTION_FLOPS = 6, 7
# Keys travel in forward and again in backward, and so do their gradients.
_KEY_PASSES = 3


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
    at_home = batch.seconds_at_home().tolist()
    best, limit, ideal = None, max(at_home) / _MARGIN, sum(at_home) / len(at_home)
    # Where the links between nodes are slow, each node may still even out its own ranks.
    for across_nodes in (True, False)[: 1 + bool(batch.machine.node.any())]:
        if limit <= ideal * (1 if best is None else _GOOD_ENOUGH):
            break
        pieces = place(batch.documents, batch.machine.node, batch.token_work, across_nodes=across_nodes)
        if (seconds := batch.seconds(pieces)) < limit:
            best, limit = pieces, seconds
    return home_layout(shape) if best is None else layout_of(best, batch.documents.sizes, batch.folds, len(shape.homes))


class _Batch:
    """A run of padding counts as a document of its own, which has no attention work."""

    def __init__(self, spec: Spec, shape: Shape) -> None:
        self.machine, self._decoder, self._spec = Machine.of(spec), Decoder.of(spec), spec
        (row,), self._ranks = shape.rows, len(shape.homes)
        padding = ints(row.padding).reshape(-1)
        ends = distinct(np.concatenate([[0], np.cumsum(row.documents), padding]))
        sizes, is_real = np.diff(ends), padding.searchsorted(ends[:-1], "right") % 2 == 0
        self._unit = sum(self._decoder.pair_costs)
        density = np.ceil(self._decoder.attention_costs(sizes) / (sizes * self._unit)).astype(np.int64) * is_real
        self.documents = Documents(sizes, density, np.cumsum(shape.homes).searchsorted(ends[:-1], "right"))
        # A mixer's layer has as many linear layers as an attention layer.
        self._layers = sum(layer.layers or 1 for layer, _ in self._decoder.layers)
        mixers = sum(mixer.layers or 1 for mixer in spec.mixers.values())
        self.token_work = self._decoder.token_cost * (self._layers + mixers) // (self._layers * self._unit)
        reach = max((reach_of(layer) for layer in spec.attention.values() if layer.mask != "full"), default=0)
        self.folds: Ints = ints(sizes <= 2 * reach)

    def seconds_at_home(self) -> Floats:
        sizes, _, home = self.documents
        linear, attention = self._computing(Pieces(np.arange(len(sizes)), home, sizes))
        return linear + attention

    def seconds(self, pieces: Pieces) -> float:
        """Ranks that share a document wait for each other before attention, and after it."""
        linear, attention = self._computing(pieces)
        busy, lost = self._fetching(pieces)
        home, width = self.documents.home[pieces.document], max(s.heads * s.head_dim for _, s in self._decoder.layers)
        moving = 4 * self._wire(home, pieces.rank, pieces.sizes.astype(np.float64) * width)[0]
        return float(linear.max() + np.maximum(attention + lost, busy).max() + moving.max())

    def _computing(self, pieces: Pieces) -> tuple[Floats, Floats]:
        speeds = self.machine.hardware.kernel.nearest(self._spec.dtype)[1]
        unit = self._unit / self._spec.topology.tp * 1e-12
        tokens = sum_by(pieces.rank, pieces.sizes, self._ranks)
        work = sum_by(pieces.rank, pieces.sizes * self.documents.density[pieces.document], self._ranks)
        linear = tokens * self.token_work * unit * _LINEAR_FLOPS / (speeds.matmul_tflops or speeds.forward.tflops)
        return linear, work * unit * _ATTENTION_FLOPS / (speeds.backward.ragged_tflops or speeds.backward.tflops)

    def _fetching(self, pieces: Pieces) -> tuple[Floats, Floats]:
        """Each piece of a document is taken to need all the others, as far as it sees."""
        document, rank, sizes = pieces
        needing, sending = expand(document.searchsorted(document), document.searchsorted(document, "right"))
        others = (self.documents.sizes[document] - sizes)[needing] * (self.documents.density[document] > 0)[needing]
        busy, lost = np.zeros(self._ranks), np.zeros(self._ranks)
        host = 0 if self.machine.host_runs_ahead else self.machine.host_seconds(messages=2)
        for layer, size in self._decoder.layers:
            keys = sizes[sending] * np.minimum(others, 2 * reach_of(layer)) / np.maximum(others, 1)
            width = size.latent_dim + size.rope_dim or size.kv_heads * (size.head_dim + size.value_dim)
            own = self._wire(rank[sending], rank[needing], keys * width / self._spec.topology.tp)
            passes = _KEY_PASSES * (layer.layers or 1)
            busy, lost = busy + passes * own[0], lost + passes * (own[1] + host)
        return busy, lost

    def _wire(self, sender: Ints, receiver: Ints, numbers: Floats) -> tuple[Floats, Floats]:
        away = (sender != receiver) & (numbers > 0)
        return self.machine.wire_seconds(sender[away], receiver[away], numbers[away] * self.machine.item, batched=True)
