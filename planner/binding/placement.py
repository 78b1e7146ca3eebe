"""Which layout a sequence gets, given the layer types that run on it."""

from collections.abc import Callable, Mapping
from functools import partial
from math import gcd
from typing import NamedTuple

import numpy as np

from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable, ints
from planner.layouts.balanced import AttentionWorkload, balanced_layout, near_readers
from planner.layouts.by_document import subgroup_layout, tower_layout
from planner.layouts.named import named_layout, with_equal_shards
from planner.masks import BoundMask
from planner.masks.structured import mask_bands
from planner.schedule.strategies import exchange_degree
from planner.spec.resolve import cp_of
from planner.spec.schema import Attention, Mixer, Spec


class LayoutProblem(NamedTuple):
    """mask_bands: the structured mask of a layer type. masks: the dense ones, for the layer types that have one."""

    spec: Spec
    shapes: Mapping[str, Shape]
    mask_bands: Callable[[str], Bands]
    masks: Mapping[str, BoundMask]
    batch_size: int


def sequences_of(spec: Spec, name: str) -> tuple[str, str]:
    """The sequences of a layer type's queries and of its keys."""
    layer = spec.attention[name]
    return str(layer.sequence), str(layer.kv_sequence)


def degree_of(spec: Spec, name: str) -> int:
    """The all-to-all degree of a layer type."""
    layer = spec.attention[name]
    ulysses = spec.sequences[str(layer.sequence)].ulysses or 1
    return exchange_degree(str(layer.strategy), cp=cp_of(spec, layer.sequence), ulysses=ulysses)


def hidden_size_of(spec: Spec, sequence: str) -> int:
    """The hidden size of the layers over a sequence, as their heads suggest it."""
    layers = (layer for layer in spec.attention.values() if layer.sequence == sequence)
    return max(((layer.heads or 0) * (layer.head_dim or 0) for layer in layers), default=0)


def choose_layout(problem: LayoutProblem, sequence: str, layout_of: Callable[[str], RangeTable]) -> RangeTable:
    """layout_of: the layout of another sequence. Keys that are only read follow the queries that read them."""
    settings, cp = problem.spec.sequences[sequence], problem.spec.topology.cp
    if cp_of(problem.spec, sequence) < cp:
        return _in_subgroups(problem, sequence)
    if settings.layout == "balanced":
        layout = _balanced(problem, sequence, layout_of)
        return with_equal_shards(layout) if settings.equal_shards else layout
    return named_layout(settings.layout, problem.shapes[sequence], cp, settings.ulysses or 1)


def _balanced(problem: LayoutProblem, sequence: str, layout_of: Callable[[str], RangeTable]) -> RangeTable:
    """Even over the groups that exchange heads, or over single ranks if a layer type exchanges none."""
    spec, shape, cp = problem.spec, problem.shapes[sequence], problem.spec.topology.cp
    bound = [name for name in spec.attention if set(sequences_of(spec, name)) <= problem.shapes.keys()]
    split = [name for name in bound if degree_of(spec, name) < cp]
    as_queries = [name for name in split if sequences_of(spec, name)[0] == sequence]
    as_keys = [name for name in split if sequences_of(spec, name)[1] == sequence]
    sparse = _sparse_workloads(problem, sequence)
    degree = 1 if sparse else gcd(cp, *(degree_of(spec, name) for name in as_queries or as_keys))
    if as_queries or sparse or not as_keys:
        workloads = [*(_workload(problem, name) for name in as_queries), *sparse]
        balance = balanced_layout if shape.is_tree else _balancer(spec, sequence)
        return balance(shape, workloads, cp // degree).split_evenly(degree)
    work = [
        _workload(problem, name).mask.restrict_to_queries(layout_of(sequences_of(spec, name)[0])) for name in as_keys
    ]
    needs = Bands.concat(work).keys(cp).joined(np.arange(cp) // degree, cp // degree)
    return near_readers(shape.length, needs).split_evenly(degree)


def _balancer(spec: Spec, sequence: str) -> Callable[[Shape, list[AttentionWorkload], int], RangeTable]:
    """A tower is one of several sequences, whose documents see all of themselves and meet no other sequence."""
    layer_types = [name for name in spec.attention if sequence in sequences_of(spec, name)]
    alone = all(len(set(sequences_of(spec, name))) == 1 for name in layer_types)
    if len(spec.sequences) > 1 and alone and {spec.attention[name].mask for name in layer_types} == {"full"}:
        return partial(tower_layout, width=hidden_size_of(spec, sequence))
    return balanced_layout


def _in_subgroups(problem: LayoutProblem, sequence: str) -> RangeTable:
    spec = problem.spec
    settings, size = spec.sequences[sequence], cp_of(spec, sequence)
    layer_types = [name for name in spec.attention if sequences_of(spec, name)[0] == sequence]
    degrees = [degree_of(spec, name) for name in layer_types]

    def lay_out(shape: Shape, workloads: list[AttentionWorkload]) -> RangeTable:
        if settings.layout != "balanced":
            return named_layout(settings.layout, shape, size, settings.ulysses or 1)
        split = [workload for degree, workload in zip(degrees, workloads, strict=True) if degree < size]
        degree = gcd(size, *degrees)
        return _balancer(spec, sequence)(shape, split, size // degree).split_evenly(degree)

    workloads = [_workload(problem, name) for name in layer_types]
    width, subgroups = hidden_size_of(spec, sequence), spec.topology.cp // size
    return subgroup_layout(
        problem.shapes[sequence], workloads, width=width, subgroups=subgroups, size=size, lay_out=lay_out
    )


def _workload(problem: LayoutProblem, name: str) -> AttentionWorkload:
    layer, mask = problem.spec.attention[name], problem.mask_bands(name)
    if name in problem.masks:
        lengths = (ints([problem.shapes[sequence].length]) for sequence in sequences_of(problem.spec, name))
        mask = mask.intersect(problem.masks[name].lower(*lengths))
    return AttentionWorkload.of(layer, mask, rows=problem.batch_size, general=name in problem.masks)


def _sparse_workloads(problem: LayoutProblem, sequence: str) -> list[AttentionWorkload]:
    """Mixers that do not attend cost the same for each token, and the balanced layout evens out the tokens anyway."""
    shape, workloads = problem.shapes[sequence], []
    for name, mixer in problem.spec.mixers.items():
        if mixer.sequence != sequence or not mixer.attends:
            continue
        layers, width = mixer.layers or 1, (mixer.key_dim or mixer.latent_dim or 0) + (mixer.rope_dim or 0)
        sent = max(width // (mixer.compress_rate or 1), 1)
        for window, cost in _pair_costs(mixer, 2 * (mixer.heads or 0) * width):
            layer = Attention(sequence=sequence, kv_sequence=sequence, mask="causal", window=window)
            mask = mask_bands(name, layer, shape, shape)
            copies = problem.batch_size // len(shape.rows)
            workloads += [AttentionWorkload(mask, layers * cost * copies, layers * sent, False, False)] * bool(cost)
    return workloads


def _pair_costs(mixer: Mixer, of_attention: int) -> list[tuple[int | None, int]]:
    """Each part of its work as a causal window, and the cost of a pair in that.

    An indexer scores all earlier tokens, with no backward. Attention then costs what a window of `top_k` does.
    """
    of_indexer = (mixer.index_heads or 0) * (mixer.index_dim or 0) // 3
    if mixer.kind == "sparse_attention":
        return [(None, of_indexer), (mixer.top_k, of_attention)]
    if not (rate := mixer.compress_rate):
        return [(mixer.window, of_attention)]
    reach = mixer.top_k and mixer.top_k * rate
    return [(mixer.window, of_attention), (None, of_indexer // rate), (reach, of_attention // rate)]
