"""A user's spec and its bindings: `auto` is resolved here, and recent bindings are cached."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

from planner.auto import AutoResolver
from planner.auto.choice import Choice
from planner.binding.bound_plan import BoundPlan, batch_size_of
from planner.cost.moves import local_layout
from planner.errors import Problem, ProblemsError
from planner.handles import new_handle
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable
from planner.masks import BoundMask, GeneralMask, Slices
from planner.spec.hf_config import fill_from_config
from planner.spec.hf_text import Config
from planner.spec.lengths import read_lengths
from planner.spec.load import located
from planner.spec.local_inputs import at_home, batch_of
from planner.spec.resolve import cp_of, heads_of, resolve
from planner.spec.schema import Lengths, Spec
from planner.spec.yaml_reader import Origin

T = TypeVar("T")

CACHED_BINDINGS = 16


class RuntimeState:
    """Where the runtime keeps its own objects, so that they live and die with a plan. The planner never reads them.

    There is one object of each class: `state.get(ProcessGroups)` makes it on first use.
    """

    def __init__(self) -> None:
        self._objects: dict[type, Any] = {}

    def get(self, cls: type[T]) -> T:
        if cls not in self._objects:
            self._objects[cls] = cls()
        return cast(T, self._objects[cls])


class CompiledSpec:
    """What all bindings of one spec share.

    user_spec: the spec as written, without derived defaults, so that a model can still fill it in.
    spec: with its defaults, and with `auto` resolved for the sequences whose lengths the spec itself gives.
    choices: how each of those was resolved.
    state: shared with the variants that are made from this spec.
    is_home: under `inputs: local`, it plans what one rank does alone with its own batch.
    """

    def __init__(self, user_spec: Spec, origin: Origin, state: RuntimeState | None, is_home: bool) -> None:
        self.user_spec, self.origin, self.state, self.is_home = user_spec, origin, state or RuntimeState(), is_home
        spec = at_home(user_spec) if is_home else user_spec
        self.auto = AutoResolver(spec, origin)
        with located(origin):
            spec = resolve(spec)
            shapes = {name: batch_of(spec, sequence, ("sequences", name)) for name, sequence in spec.sequences.items()}
            self.shapes = {name: shape for name, shape in shapes.items() if shape is not None}
            _check_shapes(spec, self.shapes)
            self.spec, self.choices = self.auto.resolve(spec, self.shapes, by_bucket=False)
        self.bindings: OrderedDict[Hashable, Compiled] = OrderedDict()

    def bound_to(
        self, shapes: Mapping[str, Shape], masks: Mapping[str, BoundMask], lengths: Mapping[str, Lengths]
    ) -> "Compiled":
        batch_size_of(shapes, masks)  # Refuse a batch whose rows disagree before any search runs on it.
        _check_shapes(self.spec, shapes)
        spec, choices = self.spec, self.choices
        if shapes != self.shapes:
            with located(self.origin):
                spec, for_this_batch = self.auto.resolve(spec, shapes, masks, by_bucket=True)
            choices = choices | for_this_batch
        layouts = {name: local_layout(spec, shape) for name, shape in shapes.items() if shape.homes}
        return Compiled(self, spec, choices, shapes, masks, lengths, layouts)

    def cached(self, key: Hashable, make: Callable[[], "Compiled"]) -> "Compiled":
        if key not in self.bindings:
            self.bindings[key] = make()
            if len(self.bindings) > CACHED_BINDINGS:
                self.bindings.popitem(last=False)
        self.bindings.move_to_end(key)
        return self.bindings[key]


class Compiled(BoundPlan):
    """The inside of a `Plan`: a bound plan that knows its source, and so can be bound again.

    choices: how each `auto` was resolved. lengths: the keys that `bind` was given, which a saved plan keeps.
    plan_state: the runtime's objects for all bindings, such as process groups.
    binding_state: its objects for this binding alone, such as index tensors.
    handle: stands for the binding in a compiled graph.
    """

    def __init__(
        self,
        source: CompiledSpec,
        spec: Spec,
        choices: Mapping[str, Choice],
        shapes: Mapping[str, Shape],
        masks: Mapping[str, BoundMask],
        lengths: Mapping[str, Lengths],
        layouts: Mapping[str, RangeTable] | None = None,
    ) -> None:
        super().__init__(spec, source.origin, shapes, masks, layouts)
        self.source, self.choices, self.lengths = source, choices, lengths
        self.plan_state, self.binding_state = source.state, RuntimeState()
        self.handle = new_handle(self)

    @classmethod
    def of(
        cls, user_spec: Spec, origin: Origin, state: RuntimeState | None = None, *, is_home: bool = False
    ) -> "Compiled":
        source = CompiledSpec(user_spec, origin, state, is_home)
        with located(origin):
            return source.bound_to(source.shapes, {}, {})

    @property
    def user_spec(self) -> Spec:
        return self.source.user_spec

    def with_config(self, config: Config) -> "Compiled":
        """The same spec, filled in from a model's config."""
        with located(self.origin):
            return self.with_spec(fill_from_config(self.user_spec, config, loaded=True))

    def with_spec(self, user_spec: Spec) -> "Compiled":
        """A variant of the user's spec. It is not bound, and runs on the same ranks."""
        return Compiled.of(user_spec, self.origin, self.plan_state, is_home=self.source.is_home)

    def at_home(self) -> "Compiled":
        """The plan that a model and its trainer see. Under `inputs: local` it has cp 1, and each rank is a replica."""
        if self.spec.inputs != "local" or self.source.is_home:
            return self
        return self.source.cached(
            "home", lambda: Compiled.of(self.user_spec, self.origin, self.plan_state, is_home=True)
        )

    def __deepcopy__(self, memo: object) -> "Compiled":
        """A copied model keeps its plan's state, which says on what mesh it runs."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.user_spec, self.origin, self.source.is_home, self.shapes, self.masks, self.lengths)

    def bind(self, given: Mapping[str, Any], masks: Mapping[str, Any]) -> "Compiled":
        """Bind what a user gives to `Plan.bind`."""
        shapes, lengths = {}, {}
        for name, value in given.items():
            at = ("sequences", self.sequence_name(name))
            read = read_lengths(value, at)
            default_prefix = self.source.spec.sequences[name].prefix
            if read.prefix is None and isinstance(default_prefix, int):
                read = read.model_copy(update={"prefix": default_prefix})
            lengths[name], shapes[name] = read, cast(Shape, batch_of(self.spec, read, at))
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
        return self.source.cached(key, lambda: self.source.bound_to(shapes, general, lengths))

    def with_documents(self, sequence: str, shape: Shape) -> "Compiled":
        """Other documents on the same layouts, for tensors that have been sharded already."""

        def make() -> Compiled:
            shapes = {**self.shapes, sequence: shape}
            return Compiled(self.source, self.spec, {}, shapes, self.masks, self.lengths, self.layouts())

        return self.source.cached((self, sequence, shape), make)

    def with_layouts(self, layouts: Mapping[str, RangeTable]) -> "Compiled":
        """The same batch on the layouts that its tensors have already. The caller caches the result."""
        return Compiled(self.source, self.spec, {}, self.shapes, self.masks, self.lengths, layouts)

    def pinned_spec(self) -> Spec:
        """A spec that compiles to this plan."""
        sequences = {
            name: sequence.model_copy(update=dict(self.lengths[name])) if name in self.lengths else sequence
            for name, sequence in self.spec.sequences.items()
        }
        rows = None if self.spec.inputs == "local" else self.batch_size
        return self.spec.model_copy(update={"sequences": sequences, "batch": rows or self.spec.batch})

    def _read_mask(self, name: str, mask: Any, shapes: Mapping[str, Shape]) -> BoundMask:
        name = self.attention_name(name)
        queries, keys = (shapes.get(sequence) or self.shape(sequence) for sequence in self.sequences_of(name))
        if isinstance(mask, Slices):
            mask.check(name, queries=queries.length, keys=keys.length)
        if isinstance(mask, BoundMask):
            return mask
        sizes = heads_of(self.spec.attention[name], self.spec.topology.tp)
        heads = sizes.heads if sizes else 1
        return GeneralMask.read(name, mask, queries=queries.length, keys=keys.length, heads=heads)


def _check_shapes(spec: Spec, shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        if shape.homes and len(spec.sequences) > 1:
            text = f"is local, which moves the tokens of one sequence, but the spec has {len(spec.sequences)}."
            raise ProblemsError(Problem(("inputs",), f"{text} Use shared."))
        if shape.is_tree and (cp_of(spec, name) < spec.topology.cp or spec.sequences[name].feeds):
            text = "join documents, but `cp` or `feeds` puts each on ranks of its own. Remove one or the other."
            raise ProblemsError(Problem(("sequences", name, "parents"), text))


def _rebuild(user_spec: Spec, origin: Origin, is_home: bool, *binding: Any) -> Compiled:
    return CompiledSpec(user_spec, origin, None, is_home).bound_to(*binding)
