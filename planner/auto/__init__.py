"""Resolve each `auto` of a spec. The result depends on the spec and the shapes alone, so all ranks reach the same."""

from collections.abc import Collection, Hashable, Mapping
from functools import cached_property

from planner.auto.choice import Choice
from planner.auto.heuristic import FEW_TOKENS_A_RANK, by_rule
from planner.auto.options import is_open, layer_types_of, pinned
from planner.auto.search import OVER_LIMIT, Search
from planner.auto.size_buckets import SizeBucket, stand_ins
from planner.cost.machine import Machine
from planner.errors import Problem, ProblemsError
from planner.ir.batch_shape import Shape
from planner.spec.schema import Spec
from planner.spec.yaml_reader import Origin


class AutoResolver:
    """Resolves `auto` for the bindings of one spec, and remembers its search for each bucket of batch sizes."""

    def __init__(self, user_spec: Spec, origin: Origin) -> None:
        self._user_spec, self._origin = user_spec, origin
        self._searched: dict[Hashable, Choice] = {}

    @cached_property
    def _machine(self) -> Machine:
        return Machine.of(self._user_spec)

    def resolve(
        self, spec: Spec, shapes: Mapping[str, Shape], masked: Collection[str] = (), *, by_bucket: bool
    ) -> tuple[Spec, dict[str, Choice]]:
        """Pin the layout and degree of each sequence that has a shape, and the strategy of each of its layers.

        masked: the layer types that have a general mask.
        by_bucket: the shapes are those of one batch among many, so search once for all batches of about their size.
        """
        choices = {}
        # A sequence that reads another's keys goes last, since its cost depends on the other's layout.
        for name in sorted(shapes, key=lambda name: (len(_linked(spec, name, shapes)), name)):
            if is_open(spec, name):
                choices[name] = self._choose(spec, name, _linked(spec, name, shapes), frozenset(masked), by_bucket)
            elif spec.topology.memory_limit is not None:
                # There is nothing to choose, but the plan must still keep to the limit.
                self._choose(spec, name, _linked(spec, name, shapes), frozenset(masked), by_bucket)
            spec = pinned(spec, name, choices[name].option if name in choices else by_rule(spec, name, shapes[name]))
        return spec, choices

    def _choose(
        self, spec: Spec, name: str, shapes: dict[str, Shape], masked: frozenset[str], by_bucket: bool
    ) -> Choice:
        cp, limit = spec.topology.cp, spec.topology.memory_limit
        if not any(layer.kv_sequence in shapes for layer in layer_types_of(spec, name).values()):
            return Choice(by_rule(spec, name, shapes[name]))
        for other in [other for other in shapes if other != name]:
            # This changes nothing, unless two sequences read each other's keys and the other is yet to be resolved.
            spec = pinned(spec, other, by_rule(spec, other, shapes[other]))

        def search(on: Mapping[str, Shape]) -> Search:
            return Search(self._machine, self._origin, spec, name, on, masked)

        if cp == 1 or max(shape.length for shape in shapes.values()) < FEW_TOKENS_A_RANK * cp:
            plain = Choice(by_rule(spec, name, shapes[name]))
            if limit is None or not search(shapes).simulated(plain.option).rejected_because:
                return plain
        elif by_bucket:
            rows = max(shape.batch or spec.batch or 1 for shape in shapes.values())
            # A limit calls for narrow buckets, since a batch is held to the memory of the largest in its bucket.
            buckets = {each: SizeBucket.of(shape, rows, bits=4 if limit else 1) for each, shape in shapes.items()}
            layouts = tuple((spec.sequences[each].layout, spec.sequences[each].ulysses) for each in shapes)
            strategies = tuple(layer.strategy for layer in spec.attention.values() if layer.sequence in shapes)
            key = (tuple(buckets.items()), layouts, strategies, masked)
            if key not in self._searched:
                self._searched[key] = search(stand_ins(buckets)).run()._replace(stand_in=buckets[name].length)
            if self._searched[key].alternatives[0].rejected_because != OVER_LIMIT:
                return self._searched[key]
        choice = search(shapes).run()
        if (leanest := choice.alternatives[0]).rejected_because == OVER_LIMIT:
            how = "under the leanest option" if is_open(spec, name) else "under the plan's layout and strategy"
            text = (
                f"is {limit:,} bytes, but attention over the {shapes[name].length:,} tokens of {name} is predicted to "
                f"need {leanest.memory:,.0f} on a rank {how}. Raise the limit or topology.cp, or shorten the batch."
            )
            raise ProblemsError(Problem(("topology", "memory_limit"), text))
        return choice


def _linked(spec: Spec, sequence: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """A sequence, and then those whose keys it reads."""
    names = [sequence, *(str(layer.kv_sequence) for layer in layer_types_of(spec, sequence).values())]
    return {name: shapes[name] for name in names if name in shapes}
