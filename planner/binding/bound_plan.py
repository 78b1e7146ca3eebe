"""A spec bound to the shapes of one batch. Layouts and schedules are built when first asked for."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np

from planner.auto import settle
from planner.auto.choice import Choice
from planner.binding.placement import place
from planner.cost.machine import Machine
from planner.errors import Problem, ProblemsError, SpecError, either, suggest
from planner.ir.bands import Bands
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable
from planner.ir.steps import Holding
from planner.masks.dense import GeneralMask
from planner.masks.structured import mask_bands
from planner.schedule.passes import Schedule
from planner.schedule.strategies import exchange_degree
from planner.schedule.strategies.placed_layer import Layer
from planner.spec.hf_config import fill_from_config
from planner.spec.hf_text import Config
from planner.spec.lengths import read_lengths, shape_of
from planner.spec.load import located
from planner.spec.resolve import Heads, cp_of, cp_ranks_in_a_node, heads_of, resolve
from planner.spec.schema import Lengths, Spec
from planner.spec.yaml_reader import Origin

T = TypeVar("T")

CACHED_BINDINGS = 16


class Root:
    """What all bindings of one spec share.

    typed: the spec without derived defaults, so that a model can still fill it in.
    spec: resolved, with `auto` settled where the spec itself gives lengths.
    notes: what the runtime records about its runs, shared with the specs made from this one.
    choices: how each `auto` in `spec` was settled. searched: the same for each size class of batch so far.
    """

    def __init__(self, typed: Spec, origin: Origin, notes: dict[Hashable, Any] | None = None) -> None:
        self.typed, self.origin, self.notes = typed, origin, {} if notes is None else notes
        self.searched: dict[Hashable, Choice] = {}
        with located(origin):
            spec = resolve(typed)
            shapes = {name: shape_of(sequence, ("sequences", name)) for name, sequence in spec.sequences.items()}
            self.shapes = {name: shape for name, shape in shapes.items() if shape is not None}
            self.spec, self.choices = settle(self, spec, self.shapes, by_class=False)
        self.bindings: OrderedDict[Hashable, Compiled] = OrderedDict()

    @cached_property
    def machine(self) -> Machine:
        return Machine.of(self.typed)

    def cached(self, key: Hashable, make: Callable[[], "Compiled"]) -> "Compiled":
        if key not in self.bindings:
            self.bindings[key] = make()
            if len(self.bindings) > CACHED_BINDINGS:
                self.bindings.popitem(last=False)
        self.bindings.move_to_end(key)
        return self.bindings[key]


class Compiled:
    """spec: resolved, and settled for every sequence in `shapes`.
    lengths: the length keys that `bind` was given, which a saved plan keeps.
    settled: a spec that stands in for the one that `auto` would give.
    """

    def __init__(
        self,
        root: Root,
        shapes: Mapping[str, Shape],
        masks: Mapping[str, GeneralMask],
        lengths: Mapping[str, Lengths],
        settled: Spec | None = None,
    ) -> None:
        self.root, self.shapes, self.masks, self.lengths = root, shapes, masks, lengths
        self._memo: dict[Hashable, Any] = {}
        self.batch = self._batch()
        self.spec, self.choices = (root.spec, root.choices) if settled is None else (settled, {})
        if settled is None and shapes != root.shapes:
            with located(root.origin):
                self.spec, choices = settle(root, root.spec, shapes, masks, by_class=True)
            self.choices = root.choices | choices
        for name, layer in self.spec.attention.items():
            if layer.sequence in shapes and layer.kv_sequence in shapes:
                self.spec_mask(name)

    @classmethod
    def of(cls, typed: Spec, origin: Origin, notes: dict[Hashable, Any] | None = None) -> "Compiled":
        root = Root(typed, origin, notes)
        with located(origin):
            return cls(root, root.shapes, {}, {})

    def with_config(self, config: Config) -> "Compiled":
        """The same spec, filled in from a model's config."""
        with located(self.root.origin):
            return self.with_spec(fill_from_config(self.root.typed, config))

    def with_spec(self, typed: Spec) -> "Compiled":
        """A variant of the typed spec, which is not bound."""
        return Compiled.of(typed, self.root.origin, self.root.notes)

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep what is derived from this binding for as long as the binding lives."""
        if key not in self._memo:
            self._memo[key] = make()
        return cast(T, self._memo[key])

    def __deepcopy__(self, memo: object) -> "Compiled":
        """A copied model keeps its plan's notes, which say on what mesh it runs."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.root.typed, self.root.origin, self.shapes, self.masks, self.lengths)

    def bind(self, given: Mapping[str, Any], masks: Mapping[str, Any]) -> "Compiled":
        """Bind what a user gives to `Plan.bind`."""
        shapes, lengths = {}, {}
        for name, value in given.items():
            at = ("sequences", self.sequence_name(name))
            own = read_lengths(value, at)
            default_prefix = self.root.spec.sequences[name].prefix
            if own.prefix is None and isinstance(default_prefix, int):
                own = own.model_copy(update={"prefix": default_prefix})
            lengths[name], shapes[name] = own, cast(Shape, shape_of(own, at))
        return self.bind_shapes(shapes, masks, lengths)

    def bind_shapes(
        self,
        shapes: Mapping[str, Shape],
        masks: Mapping[str, Any] | None = None,
        lengths: Mapping[str, Lengths] | None = None,
    ) -> "Compiled":
        """Sequences that are not named keep their shapes. General masks belong to one batch, and are not kept."""
        shapes, lengths = {**self.shapes, **shapes}, {**self.lengths, **(lengths or {})}
        general = {name: self._read_mask(name, mask, shapes) for name, mask in (masks or {}).items()}
        key = tuple(frozenset(table.items()) for table in (shapes, general, lengths))
        return self.root.cached(key, lambda: Compiled(self.root, shapes, general, lengths))

    def with_documents(self, sequence: str, shape: Shape) -> "Compiled":
        """Other documents on the same layouts, for tensors that have been sharded already."""

        def make() -> Compiled:
            other = Compiled(self.root, {**self.shapes, sequence: shape}, self.masks, self.lengths, self.spec)
            other._memo |= {("layout", name): self.layout(name) for name in self.shapes}
            return other

        return self.root.cached((self, sequence, shape), make)

    def with_strategies(self, settled: Spec) -> "Compiled":
        """Other strategies on the same layouts, for `auto` to try."""
        other = Compiled(self.root, self.shapes, self.masks, self.lengths, settled)
        other._memo |= {("layout", name): self.layout(name) for name in self.shapes}
        return other

    def sequence_name(self, name: str | None) -> str:
        return _pick("sequence", "sequence", name, self.spec.sequences)

    def attention_name(self, name: str | None) -> str:
        if not self.spec.attention:
            raise self.missing(("attention",), "Add `model:`, or `attention: {decoder: {heads: 8, head_dim: 64}}`.")
        return _pick("kind of attention", "name", name, self.spec.attention)

    def missing(self, path: tuple[str, ...], mend: str) -> SpecError:
        return SpecError(self.root.origin.locate(Problem(path, f"is missing. {mend}")))

    def gaps(self) -> list[str]:
        """A message for each length and shape that is left for a batch or a model to fill in."""
        needs: list[Callable[[], object]] = [partial(self.shape, name) for name in self.spec.sequences]
        needs += [partial(self.heads, name) for name in self.spec.attention] or [partial(self.attention_name, None)]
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

    def layout(self, sequence: str) -> RangeTable:
        """The tokens of each rank."""
        return self.memo(("layout", sequence), lambda: place(self, sequence))

    def shards(self, name: str, sequence: str, heads: int) -> Holding:
        """The holding of tensors that follow the layout of a sequence."""
        return Holding(name, self.layout(sequence).take, np.tile([0, heads], (self.spec.topology.cp, 1)))

    def sequences_of(self, name: str) -> tuple[str, str]:
        """The sequences of the queries and of the keys."""
        layer = self.spec.attention[name]
        return str(layer.sequence), str(layer.kv_sequence)

    def degree(self, name: str) -> int:
        """The all-to-all degree of a kind of attention."""
        layer = self.spec.attention[name]
        ulysses = self.spec.sequences[str(layer.sequence)].ulysses or 1
        return exchange_degree(str(layer.strategy), cp=cp_of(self.spec, layer.sequence), ulysses=ulysses)

    def in_tower(self, name: str) -> bool:
        """Whether a kind of attention runs on the documents of all rows, packed into one."""
        return self.spec.sequences[self.sequences_of(name)[0]].feeds is not None

    def width(self, sequence: str) -> int:
        """The hidden size of the layers over a sequence, as their heads suggest it."""
        layers = (layer for layer in self.spec.attention.values() if layer.sequence == sequence)
        return max(((layer.heads or 0) * (layer.head_dim or 0) for layer in layers), default=0)

    def spec_mask(self, name: str) -> Bands:
        """The mask that the spec and the shapes give, before any general one."""
        layer = self.spec.attention[name]
        queries, keys = map(self.shape, self.sequences_of(name))
        return self.memo(("mask", name), lambda: mask_bands(name, layer, queries, keys))

    def layer(self, name: str, heads: Heads) -> Layer:
        """A kind of attention on its layouts, before any strategy."""
        (queries, keys), topology = self.sequences_of(name), self.spec.topology
        return Layer(
            self._mask(name),
            self.shards("queries", queries, heads.heads),
            self.shards("keys", keys, heads.kv_heads),
            np.arange(topology.cp).reshape(-1, cp_of(self.spec, queries)),
            topology.inner_ring,
            topology.buffer_tokens,
            cp_ranks_in_a_node(topology),
        )

    def schedule(self, name: str, sizes: Heads | None = None) -> Schedule:
        """`sizes` stand in for those that the spec leaves out."""
        heads = sizes or self.heads(name)

        def build() -> Schedule:
            layer = self.layer(name, heads)
            with located(self.root.origin):
                return Schedule.build(layer, str(self.spec.attention[name].strategy), self.degree(name))

        return self.memo(("schedule", name, heads), build)

    def pinned_spec(self) -> Spec:
        """A spec that compiles to this plan."""
        sequences = {
            name: sequence.model_copy(update=dict(self.lengths[name])) if name in self.lengths else sequence
            for name, sequence in self.spec.sequences.items()
        }
        return self.spec.model_copy(update={"sequences": sequences, "batch": self.batch or self.spec.batch})

    def _batch(self) -> int | None:
        """The number of rows that a batch must have, or None where any will do."""
        sizes = {name: shape.batch for name, shape in self.shapes.items() if shape.batch is not None}
        sizes |= {
            f"the mask of {name}": len(mask.visible) for name, mask in self.masks.items() if mask.visible[1:].size
        }
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise ProblemsError(
                Problem(("sequences",), f"disagree on the rows of the batch: {listed}. Make them agree.")
            )
        return next(iter(sizes.values()), None)

    def _mask(self, name: str) -> Bands:
        bands = self.spec_mask(name)
        if name not in self.masks:
            return bands
        queries, keys = (self.layout(sequence).stop for sequence in self.sequences_of(name))
        return bands.intersect(self.masks[name].lower(queries, keys))

    def _read_mask(self, name: str, mask: Any, shapes: Mapping[str, Shape]) -> GeneralMask:
        name = self.attention_name(name)
        queries, keys = (shapes.get(sequence) or self.shape(sequence) for sequence in self.sequences_of(name))
        sizes = heads_of(self.spec.attention[name], self.spec.topology.tp)
        heads = sizes.heads if sizes else 1
        return GeneralMask.read(name, mask, queries=queries.length, keys=keys.length, heads=heads)


def _rebuild(typed: Spec, origin: Origin, *binding: Any) -> Compiled:
    return Compiled(Root(typed, origin), *binding)


def _pick(noun: str, argument: str, name: str | None, entries: Mapping[str, Any]) -> str:
    if name is None and len(entries) > 1:
        raise SpecError(f"The spec has more than one {noun}. Pass {argument}= with {either(entries)}.")
    if name is not None and name not in entries:
        raise SpecError(f"The spec has no {noun} named {name!r}. {suggest(str(name), entries)}")
    return next(iter(entries)) if name is None else name
