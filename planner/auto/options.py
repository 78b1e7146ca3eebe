"""What `auto` may choose for a sequence, given what the spec fixes."""

from collections.abc import Collection
from math import gcd
from typing import NamedTuple

from planner.ir.batch_shape import Shape
from planner.spec.resolve import cp_of, divisors, heads_of
from planner.spec.schema import Attention, Spec

# Cutting every document for every rank makes more pieces than are worth looking at, beyond this.
_MOST_PIECES = 1 << 15


class Option(NamedTuple):
    """degree: the sequence's `ulysses`. strategies: one for each layer type over the sequence."""

    layout: str
    degree: int
    strategies: tuple[str, ...]


def layer_types_of(spec: Spec, sequence: str) -> dict[str, Attention]:
    return {layer_type: layer for layer_type, layer in spec.attention.items() if layer.sequence == sequence}


def asked(spec: Spec, layer: Attention) -> str:
    return layer.strategy or spec.topology.strategy


def given_degree(spec: Spec, sequence: str) -> int | None:
    """The topology's degree shrinks to fit a sequence with a smaller cp."""
    shared = spec.topology.ulysses
    return spec.sequences[sequence].ulysses or (shared and gcd(shared, cp_of(spec, sequence)))


def is_open(spec: Spec, sequence: str) -> bool:
    """Whether the spec leaves anything to choose."""
    strategies = {asked(spec, layer) for layer in layer_types_of(spec, sequence).values()}
    open_degree = "hybrid" in strategies and given_degree(spec, sequence) is None
    return spec.sequences[sequence].layout == "auto" or "auto" in strategies or open_degree


def pinned(spec: Spec, sequence: str, option: Option) -> Spec:
    own = spec.sequences[sequence].model_copy(update={"layout": option.layout, "ulysses": option.degree})
    layers = zip(layer_types_of(spec, sequence).items(), option.strategies, strict=True)
    attention = {
        layer_type: layer.model_copy(update={"strategy": strategy}) for (layer_type, layer), strategy in layers
    }
    return spec.model_copy(
        update={"sequences": spec.sequences | {sequence: own}, "attention": spec.attention | attention}
    )


def degrees(spec: Spec, sequence: str) -> list[int]:
    """The degree 1 also serves the ulysses strategy, which exchanges over all ranks under any layout."""
    if given := given_degree(spec, sequence):
        return [given]
    cp, layers = cp_of(spec, sequence), layer_types_of(spec, sequence).values()
    strategies = {asked(spec, layer) for layer in layers}
    proper = [d for d in divisors(cp) if 1 < d < cp and cp // d % (spec.topology.inner_ring or 1) == 0]
    fitting = [degree for degree in proper if all(degree <= _heads(spec, layer) for layer in layers)]
    if "hybrid" in strategies:
        return fitting or proper[:1] or [1]
    return [1, *fitting] if strategies == {"auto"} else [1]


def layouts(spec: Spec, sequence: str, shape: Shape, degree: int, masked: Collection[str]) -> list[str]:
    """masked: the layer types that get a general mask."""
    if (layout := spec.sequences[sequence].layout) != "auto":
        return [layout]
    layer_types, ring = layer_types_of(spec, sequence), cp_of(spec, sequence) // degree
    if any(mixer.attends and mixer.sequence == sequence for mixer in spec.mixers.values()):
        return ["balanced"]
    if ring == 1 or all(asked(spec, layer) == "ulysses" for layer in layer_types.values()):
        return ["contiguous"]
    if any(layer.mask == "general" or layer_type in masked for layer_type, layer in layer_types.items()):
        # Only this one follows a mask that is not known yet.
        return ["balanced"]
    few_pieces = len(shape.layout_segments()) * ring <= _MOST_PIECES
    two_way = shape.packed and any(layer.mask == "full" for layer in layer_types.values())
    return ["contiguous", *["per_document"] * (few_pieces and two_way), *["zigzag"] * few_pieces, "balanced"]


def strategies(spec: Spec, sequence: str, layer: Attention, degree: int) -> list[str]:
    topology, cp = spec.topology, cp_of(spec, sequence)
    if asked(spec, layer) != "auto":
        return [asked(spec, layer)]
    if degree == cp > 1:
        return ["ulysses"]
    ring = "ring" if degree == 1 else "hybrid"
    # A key that tunes one strategy asks for that strategy.
    if tuned := [ring] * bool(topology.inner_ring) + ["direct"] * bool(topology.buffer_tokens):
        return tuned
    whole = degree == 1 and given_degree(spec, sequence) is None and cp <= _heads(spec, layer)
    return [ring, *["ulysses"] * whole, "direct", "allgather"]


def _heads(spec: Spec, layer: Attention) -> int:
    """Where the heads are left open, no exchange is known to give each rank one."""
    heads = heads_of(layer, spec.topology.tp)
    return heads.heads if heads else 1
