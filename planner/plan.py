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
        """Give the plan for one batch. Recent bindings are cached. Not collective, but all CP ranks must bind alike.

        Args:
            lengths: For each sequence, a length, document lengths, a list of them for each row, or a mapping with
                the keys `length`, `documents` (or `cu_seqlens`), `parents`, `padded_documents` (or
                `cu_seqlens_padded`), `padding` and `prefix`.
            masks: For each layer type, `planner.slices`, or a bool mask over the whole sequence, [Sq, Sk] or
                [batch, heads, Sq, Sk], in which True is visible. It is ANDed with the spec's mask.

        Returns:
            Another plan. This one stays as it is.

        Raises:
            SpecError: A name is not in the spec, or the lengths or masks do not fit it or each other.

        Example:
            >>> plan.bind({"text": [300, 700]})
            >>> plan.bind({"text": {"documents": [900, 40, 70], "parents": [-1, 0, 0]}})
        """
        if not isinstance(lengths, Mapping):
            raise SpecError('bind takes a mapping from sequences to lengths, like plan.bind({"text": 4096}).')
        if masks is not None and not isinstance(masks, Mapping):
            raise SpecError('masks maps layer types to masks, like masks={"decoder": mask}.')
        bound = self._compiled.bind(lengths, masks or {})
        return bound.derived(Plan)

    def explain(self, *, rank: int | None = None, html: bool = False) -> str:
        """Describe the plan, as `planner explain` does. Not collective.

        Args:
            rank: List this CP rank's own steps and messages too.
            html: Give the page of pictures.

        Returns:
            Plain text, or the page.

        Raises:
            SpecError: The plan lacks a length or a head count, or has no such rank.

        Example:
            >>> print(plan.bind({"text": 4096}).explain(rank=0))
        """
        from planner.explain import as_text, check_explainable  # Training does not need the terminal libraries.
        from planner.explain.html import as_html

        if not html:
            return as_text(self._compiled, rank=rank)
        if rank is not None:
            raise SpecError("The page shows all ranks. Leave out rank, or html.")
        check_explainable(self._compiled)
        return as_html(self._compiled)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, with each `auto` pinned. Not collective.

        Args:
            path: The file. It is written whole or not at all, and `planner.compile(path)` loads it.

        Returns:
            None.

        Raises:
            SpecError: A mask is bound, or the file cannot be written.

        Example:
            >>> plan.save("plan.json")
        """
        if self._compiled.masks:
            raise SpecError("A plan file cannot hold a general mask. Save the plan first, then bind the mask.")
        write_whole(path, dump_plan(self._compiled.pinned_spec()))

    def __repr__(self) -> str:
        shapes = "".join(f", {name}={shape.length}" for name, shape in self._compiled.shapes.items())
        return f"Plan(cp={self._compiled.spec.topology.cp}{shapes})"


def compile(spec: Source) -> Plan:
    """Compile a spec into a plan. It needs no torch and no other rank. Not collective.

    Args:
        spec: The path of a YAML spec or a saved plan, the name of a shipped spec, or a dict with a spec's keys.

    Returns:
        The plan. Lengths and heads that the spec leaves out come from `bind` or `runtime.apply`.

    Raises:
        SpecError: The spec is faulty. The message has each fault's place and its fix.

    Example:
        >>> plan = planner.compile({"topology": {"cp": 2}})
    """
    return Plan(Compiled.of(*load(spec)))


def compiled_of(plan: Plan) -> Compiled:
    """The inside of a plan, for the runtime."""
    if not isinstance(plan, Plan):
        raise TypeError(f"Expected a plan, got {type(plan).__name__}. Make one with planner.compile(spec).")
    return plan._compiled
