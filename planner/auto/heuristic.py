"""The choice that needs no prediction, for a sequence so short that fixed costs would hide any imbalance.

- Strategy: what a given `ulysses` or `buffer_tokens` implies. Otherwise `ring`, which is even for any head count.
- The degree of `hybrid`: the largest divisor of cp below cp that divides the KV heads, up to 8.
- Layout: `contiguous` where that is already even, which is under Ulysses, with a full mask over one document, or
  with a window of at most an eighth of a rank's share. Otherwise `zigzag`, or `balanced` if the documents are too
  short to be cut for every rank. Mixers take `balanced` too, which cuts few documents and counts an indexer's work.
"""

from planner.auto import options
from planner.auto.options import Option, asked, given_degree, layer_types_of
from planner.ir.batch_shape import Shape
from planner.layouts.named import named_layout
from planner.spec.resolve import cp_of, divisors
from planner.spec.schema import Attention, Spec

FEW_TOKENS_A_RANK = 128
_RANKS_IN_A_NODE = 8


def by_rule(spec: Spec, sequence: str, shape: Shape) -> Option:
    cp, layers = cp_of(spec, sequence), list(layer_types_of(spec, sequence).values())
    hybrids = [layer for layer in layers if asked(spec, layer) == "hybrid"]
    degree = given_degree(spec, sequence) or _hybrid_degree(spec, hybrids)
    strategies = tuple(options.strategies(spec, sequence, layer, degree)[0] for layer in layers)
    layout: str = spec.sequences[sequence].layout
    if layout == "auto":
        ringed = [layer for layer, strategy in zip(layers, strategies, strict=True) if strategy != "ulysses"]
        even = all(_even_as_it_is(layer, shape, cp) for layer in ringed)
        layout = "contiguous" if even and layers else "zigzag"
        if layout == "zigzag" and shape.packed:
            lopsided = named_layout(layout, shape, cp, degree).sizes().max() > 1.1 * shape.length / cp + 2
            layout = "balanced" if lopsided and layers else "contiguous" if lopsided else layout
        mixers = [mixer for mixer in spec.mixers.values() if mixer.sequence == sequence]
        if any(mixer.attends for mixer in mixers) or (mixers and layout == "zigzag" and (shape.packed or not layers)):
            layout = "balanced"
    return Option(layout, degree, strategies)


def _hybrid_degree(spec: Spec, layers: list[Attention]) -> int:
    if not layers:
        return 1
    cp, tp, inner = cp_of(spec, layers[0].sequence), spec.topology.tp, spec.topology.inner_ring or 1
    kv_heads = [(layer.kv_heads or layer.heads or tp) // tp for layer in layers]
    proper = [degree for degree in divisors(cp) if 1 < degree < cp and cp // degree % inner == 0] or [1]
    fitting = [degree for degree in proper if degree <= _RANKS_IN_A_NODE and not any(n % degree for n in kv_heads)]
    return max(fitting, default=proper[0])


def _even_as_it_is(layer: Attention, shape: Shape, cp: int) -> bool:
    reach = min(layer.window_size or shape.length, layer.chunk or shape.length)
    return 8 * cp * reach <= shape.length or (layer.mask == "full" and not shape.packed)
