"""A spec without any `auto`, bound to the shapes of one batch. Layouts and schedules are built on first use."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from planner.binding.placement import LayoutProblem, choose_layout, degree_of, hidden_size_of, sequences_of
from planner.errors import Problem, ProblemsError, SpecError, either, suggest
from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable, ints
from planner.ir.steps import ShardSpec
from planner.masks import BoundMask, GeneralMask
from planner.masks.structured import mask_bands
from planner.schedule.passes import Schedule
from planner.schedule.strategies.placed_layer import Layer
from planner.spec.load import located
from planner.spec.resolve import Heads, cp_of, cp_ranks_in_a_node, heads_of, nodes_of
from planner.spec.schema import Spec
from planner.spec.yaml_reader import Origin

T = TypeVar("T")


class BoundPlan:
    """It never changes. Everything on it follows from the spec, the shapes and the masks.

    spec: has a layout for every sequence in `shapes`, and a strategy for each layer type on those sequences.
    origin: the file and lines that the spec came from, for error messages.
    masks: the dense masks and slices that were given to `bind`, by layer type.
    layouts: layouts to keep as they are, because tensors have been sharded by them or a search compares on them.
    """

    def __init__(
        self,
        spec: Spec,
        origin: Origin,
        shapes: Mapping[str, Shape],
        masks: Mapping[str, BoundMask],
        layouts: Mapping[str, RangeTable] | None = None,
    ) -> None:
        self.spec, self.origin, self.shapes, self.masks = spec, origin, shapes, masks
        self.batch_size = batch_size_of(shapes, masks)
        self._layouts = dict(layouts or {})
        self._schedules: dict[tuple[str, Heads], Schedule] = {}
        self._derived: dict[Hashable, Any] = {}
        self._mask_bands = {
            name: mask_bands(name, layer, shapes[str(layer.sequence)], shapes[str(layer.kv_sequence)])
            for name, layer in spec.attention.items()
            if layer.sequence in shapes and layer.kv_sequence in shapes
        }

    def derived(self, compute: Callable[..., T], *args: Hashable) -> T:
        """`compute(self, *args)`, worked out once for this plan."""
        if (compute, args) not in self._derived:
            self._derived[compute, args] = compute(self, *args)
        return cast(T, self._derived[compute, args])

    def sequence_name(self, name: str | None) -> str:
        return _pick("sequence", "sequence", name, self.spec.sequences)

    def attention_name(self, name: str | None) -> str:
        if not self.spec.attention:
            raise self.missing(("attention",), "Add `model:`, or `attention: {decoder: {heads: 8, head_dim: 64}}`.")
        return _pick("layer type", "name", name, self.spec.attention)

    def missing(self, path: tuple[str, ...], mend: str) -> SpecError:
        return SpecError(self.origin.locate(Problem(path, f"is missing. {mend}")))

    def gaps(self) -> list[str]:
        """A message for each length and shape that is left for a batch or a model to fill in."""
        needs: list[Callable[[], object]] = [partial(self.shape, name) for name in self.spec.sequences]
        needs += [partial(self.heads, name) for name in self.spec.attention]
        needs += [partial(self.attention_name, None)] * (not self.spec.attention and not self.spec.mixers)
        found = []
        for need in needs:
            try:
                need()
            except SpecError as error:
                found.append(str(error))
        return found

    def shape(self, sequence: str) -> Shape:
        if sequence not in self.shapes:
            mend = f'Add it, or bind the plan first: plan.bind({{"{sequence}": 4096}}).'
            raise self.missing(("sequences", sequence, "length"), mend)
        return self.shapes[sequence]

    def heads(self, name: str) -> Heads:
        layer = self.spec.attention[name]
        heads = heads_of(layer, self.spec.topology.tp)
        if heads is None:
            key = "heads" if layer.heads is None else "head_dim"
            raise self.missing(("attention", name, key), "Add it, or add `model:` to read it from a config.json.")
        return heads

    def batch_rows(self, name: str | None = None) -> int:
        """The rows that a layer type runs on. A tower packs all its documents into one row, whatever the batch."""
        if name is not None and self.in_tower(name):
            return 1
        return self.batch_size or self.spec.batch or 1

    def layout(self, sequence: str) -> RangeTable:
        """The tokens of each rank."""
        if sequence not in self._layouts:
            self.shape(sequence)
            problem = LayoutProblem(self.spec, self.shapes, self.mask_bands, self.masks, self.batch_size or 1)
            self._layouts[sequence] = choose_layout(problem, sequence, self.layout)
        return self._layouts[sequence]

    def layouts(self) -> dict[str, RangeTable]:
        return {sequence: self.layout(sequence) for sequence in self.shapes}

    def shards(self, name: str, sequence: str, heads: int) -> ShardSpec:
        """How tensors that follow the layout of a sequence are sharded."""
        return ShardSpec(name, self.layout(sequence).take, np.tile([0, heads], (self.spec.topology.cp, 1)))

    def sequences_of(self, name: str) -> tuple[str, str]:
        """The sequences of the queries and of the keys."""
        return sequences_of(self.spec, name)

    def is_packed(self, name: str) -> bool:
        """Whether a layer type runs on rows of several documents."""
        return any(self.shape(sequence).packed for sequence in self.sequences_of(name))

    def degree(self, name: str) -> int:
        """The all-to-all degree of a layer type."""
        return degree_of(self.spec, name)

    def in_tower(self, name: str) -> bool:
        """Whether a layer type runs on the documents of all rows, packed into one."""
        return self.spec.sequences[self.sequences_of(name)[0]].feeds is not None

    def width(self, sequence: str) -> int:
        return hidden_size_of(self.spec, sequence)

    def mask_bands(self, name: str) -> Bands:
        """The mask that the spec and the shapes give, before any dense one."""
        for sequence in self.sequences_of(name):
            self.shape(sequence)
        return self._mask_bands[name]

    def dense_mask(self, name: str) -> GeneralMask | None:
        """The mask that kernels must read, where one is bound. Slices are exact as bands."""
        mask = self.masks.get(name)
        return mask if isinstance(mask, GeneralMask) else None

    def layer(self, name: str, heads: Heads) -> Layer:
        """A layer type on its layouts, before any strategy."""
        (queries, keys), topology = self.sequences_of(name), self.spec.topology
        return Layer(
            self._whole_mask(name),
            self.shards("queries", queries, heads.heads),
            self.shards("keys", keys, heads.kv_heads),
            np.arange(topology.cp).reshape(-1, cp_of(self.spec, queries)),
            topology.inner_ring,
            topology.buffer_tokens,
            cp_ranks_in_a_node(topology),
            latent=bool(heads.latent_dim) and self.degree(name) == 1,
            relay_nodes=ints(nodes_of(topology)) if self.spec.inputs == "local" else None,
        )

    def schedule(self, name: str, sizes: Heads | None = None) -> Schedule:
        """`sizes` stand in for those that the spec leaves out."""
        heads = sizes or self.heads(name)
        if (name, heads) not in self._schedules:
            layer, strategy = self.layer(name, heads), str(self.spec.attention[name].strategy)
            with located(self.origin):
                self._schedules[name, heads] = Schedule.build(layer, strategy, self.degree(name))
        return self._schedules[name, heads]

    def _whole_mask(self, name: str) -> Bands:
        bands = self.mask_bands(name)
        if name not in self.masks:
            return bands
        queries, keys = (self.layout(sequence).stop for sequence in self.sequences_of(name))
        return bands.intersect(self.masks[name].lower(queries, keys))


def batch_size_of(shapes: Mapping[str, Shape], masks: Mapping[str, BoundMask]) -> int | None:
    """The number of rows that a batch must have, or None where any will do."""
    sizes = {name: shape.batch for name, shape in shapes.items() if shape.batch is not None}
    dense = {name: mask.visible for name, mask in masks.items() if isinstance(mask, GeneralMask)}
    sizes |= {f"the mask of {name}": len(visible) for name, visible in dense.items() if visible[1:].size}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ProblemsError(Problem(("sequences",), f"disagree on the rows of the batch: {listed}. Make them agree."))
    return next(iter(sizes.values()), None)


def _pick(noun: str, argument: str, name: str | None, entries: Mapping[str, Any]) -> str:
    if name is None and len(entries) > 1:
        raise SpecError(f"The spec has more than one {noun}. Pass {argument}= with {either(entries)}.")
    if name is not None and name not in entries:
        raise SpecError(f"The spec has no {noun} named {name!r}. {suggest(str(name), entries)}")
    return next(iter(entries)) if name is None else name
