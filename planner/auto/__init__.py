"""Settle each `auto` of a spec. The result depends on the spec and the shapes alone, so all ranks reach the same."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from planner.auto.choice import Choice
from planner.auto.heuristic import FEW_TOKENS_A_RANK, by_rule
from planner.auto.options import is_open, kinds_of, pinned
from planner.auto.size_buckets import SizeClass, stand_ins
from planner.errors import Problem, ProblemsError
from planner.ir.batch_shape import Shape
from planner.spec.schema import Spec

if TYPE_CHECKING:
    from planner.binding.bound_plan import Root


def settle(
    root: "Root", spec: Spec, shapes: Mapping[str, Shape], masked: Collection[str] = (), *, by_class: bool
) -> tuple[Spec, dict[str, Choice]]:
    """Pin the layout and degree of each sequence that has a shape, and the strategy of each of its layers.

    masked: the kinds of attention that have a general mask.
    by_class: the shapes are those of one batch among many, so search once for their size class.
    """
    choices = {}
    # A sequence that reads another's keys goes last, since its cost depends on the other's layout.
    for name in sorted(shapes, key=lambda name: (len(_linked(spec, name, shapes)), name)):
        if is_open(spec, name):
            choices[name] = _choose(root, spec, name, _linked(spec, name, shapes), frozenset(masked), by_class)
        elif spec.topology.memory_limit is not None:
            _choose(root, spec, name, _linked(spec, name, shapes), frozenset(masked), by_class)
        spec = pinned(spec, name, choices[name].option if name in choices else by_rule(spec, name, shapes[name]))
    return spec, choices


def _linked(spec: Spec, sequence: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """A sequence, and then those whose keys it reads."""
    names = [sequence, *(str(layer.kv_sequence) for layer in kinds_of(spec, sequence).values())]
    return {name: shapes[name] for name in names if name in shapes}


def _choose(
    root: "Root", spec: Spec, name: str, shapes: dict[str, Shape], masked: frozenset[str], by_class: bool
) -> Choice:
    # The search compiles plans, and so imports the module that imports this one.
    from planner.auto.search import OVER_LIMIT, Search

    cp, limit = spec.topology.cp, spec.topology.memory_limit
    if not any(layer.kv_sequence in shapes for layer in kinds_of(spec, name).values()):
        return Choice(by_rule(spec, name, shapes[name]))
    for other in [other for other in shapes if other != name]:
        # This changes nothing, unless two sequences read each other's keys and the other is yet to be settled.
        spec = pinned(spec, other, by_rule(spec, other, shapes[other]))
    if cp == 1 or max(shape.length for shape in shapes.values()) < FEW_TOKENS_A_RANK * cp:
        plain = Choice(by_rule(spec, name, shapes[name]))
        if limit is None or not Search(root, spec, name, shapes, masked).walked(plain.option).flaw:
            return plain
    elif by_class:
        rows = max(shape.batch or spec.batch or 1 for shape in shapes.values())
        # A limit calls for narrow classes, since a batch is held to the memory of the largest in its class.
        classes = {each: SizeClass.of(shape, rows, bits=4 if limit else 1) for each, shape in shapes.items()}
        layouts = tuple((spec.sequences[each].layout, spec.sequences[each].ulysses) for each in shapes)
        strategies = tuple(layer.strategy for layer in spec.attention.values() if layer.sequence in shapes)
        key = (tuple(classes.items()), layouts, strategies, masked)
        if key not in root.searched:
            found = Search(root, spec, name, stand_ins(classes), masked).run()
            root.searched[key] = found._replace(stand_in=classes[name].length)
        if root.searched[key].alternatives[0].flaw != OVER_LIMIT:
            return root.searched[key]
    choice = Search(root, spec, name, shapes, masked).run()
    if (leanest := choice.alternatives[0]).flaw == OVER_LIMIT:
        how = "under the leanest option" if is_open(spec, name) else "under the plan's layout and strategy"
        text = (
            f"is {limit:,} bytes, but attention over the {shapes[name].length:,} tokens of {name} is predicted to need "
            f"{leanest.memory:,.0f} on a rank {how}. Raise the limit or topology.cp, or shorten the batch."
        )
        raise ProblemsError(Problem(("topology", "memory_limit"), text))
    return choice
