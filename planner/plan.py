"""The public face of a compiled spec."""

import os
from collections.abc import Mapping
from typing import Any

from planner.compiled import Compiled
from planner.errors import SpecError
from planner.spec.files import write_whole
from planner.spec.load import Source, load
from planner.spec.saved import dump_plan


class Plan:
    """A compiled spec, as `planner.compile` returns it. It never changes: `bind` gives another plan."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled

    def bind(self, lengths: Mapping[str, Any], *, masks: Mapping[str, Any] | None = None) -> "Plan":
        """The plan for a batch of this shape. Recent bindings are cached.

        lengths: for each sequence, a length, document lengths, a list of them for each row, or a mapping
            with the keys `length`, `documents` (or `cu_seqlens`), `padding` and `prefix`.
        masks: for each layer type, a bool mask over the whole sequence, [Sq, Sk] or
            [batch, heads, Sq, Sk], in which True is visible. It is ANDed with the spec's mask.
        """
        if not isinstance(lengths, Mapping):
            raise SpecError('bind takes a mapping from sequences to lengths, like plan.bind({"text": 4096}).')
        if masks is not None and not isinstance(masks, Mapping):
            raise SpecError('masks maps layer types to masks, like masks={"decoder": mask}.')
        bound = self._compiled.bind(lengths, masks or {})
        return bound.derived(Plan)

    def explain(self, *, rank: int | None = None) -> str:
        """The text that `planner explain` prints for this plan."""
        from planner.explain import as_text  # Training does not need the terminal libraries.

        return as_text(self._compiled, rank=rank)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with each `auto` pinned. `planner.compile(path)` loads it."""
        if self._compiled.masks:
            raise SpecError("A plan file cannot hold a general mask. Save the plan first, then bind the mask.")
        write_whole(path, dump_plan(self._compiled.pinned_spec()))

    def __repr__(self) -> str:
        shapes = "".join(f", {name}={shape.length}" for name, shape in self._compiled.shapes.items())
        return f"Plan(cp={self._compiled.spec.topology.cp}{shapes})"


def compile(spec: Source) -> Plan:
    """Compile a spec file, a saved plan, the name of a shipped spec, or a dict. Raises `SpecError`."""
    return Plan(Compiled.of(*load(spec)))


def compiled_of(plan: Plan) -> Compiled:
    """The inside of a plan, for the runtime."""
    if not isinstance(plan, Plan):
        raise TypeError(f"Expected a plan, got {type(plan).__name__}. Make one with planner.compile(spec).")
    return plan._compiled
