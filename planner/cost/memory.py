"""Each rank's peak memory in a pass, from what the executor allocates and frees."""

import numpy as np

from planner.cost.machine import Floats
from planner.cost.step_costs import Loads
from planner.ir.steps import Attend, Transfer, Value
from planner.schedule.actions import actions
from planner.schedule.passes import Pass

WIDENED_BLOCK = (256, 1024)
"""The most queries and keys that the CPU kernel copies to float32 at a time."""


def peak_bytes(plan: Pass, loads: Loads) -> Floats:
    """The operands, the results, borrowed tokens, message buffers, and what a kernel call returns."""
    item, wide = loads.machine.item, loads.machine.wide
    live: dict[Value, Floats] = {}
    in_flight: dict[Transfer, Floats] = {}
    now, peak = np.zeros(loads.ranks), np.zeros(loads.ranks)

    def allocate(values: list[Value] | tuple[Value, ...], *, sums: bool) -> Floats:
        fresh = [value for value in values if value not in live]
        for value in fresh:
            live[value] = loads.elements(value) * (wide if sums else loads.wire_item(value.tensor))
        return sum((live[value] for value in fresh), np.zeros(loads.ranks))

    now += allocate(plan.inputs, sums=False)
    for verb, step, frees in actions(plan):
        passing: Floats | float = 0.0
        if isinstance(step, Transfer) and verb == "wait":
            now += allocate(step.writes, sums=True)
            passing = in_flight.pop(step)
            now -= passing
        elif isinstance(step, Transfer):
            now += allocate(step.reads, sums=True) + allocate(step.writes if step.combine == "copy" else (), sums=False)
            in_flight[step] = loads.traffic(step).packed + loads.traffic(step).landed
            now += in_flight[step]
        elif isinstance(step, Attend):
            now += allocate(step.writes, sums=True)
            passing = _results_of_a_call(step, loads)
        else:
            now += allocate(step.reads, sums=True)
            # The merge hands on the tensors that it read, unless it must round them.
            for part, whole in zip(step.reads, step.writes, strict=True):
                if loads.wire_item(whole.tensor) == wide:
                    live[whole], live[part] = live[part], np.zeros(loads.ranks)
            now += allocate(step.writes, sums=False)
        peak = np.maximum(peak, now + passing)
        # The caller holds the inputs until the pass returns.
        for value in (value for value in frees if value not in plan.inputs and value in live):
            size = live.pop(value)
            if isinstance(step, Transfer):
                lent = size * loads.traffic(step).lends
                in_flight[step], size = in_flight[step] + lent, size - lent
            now -= size
    if item < wide:
        # Gradients that are still wide sums are rounded before they are returned.
        summed = {value for step in plan.steps if getattr(step, "combine", "") != "copy" for value in step.writes}
        gradients = (value for value in plan.outputs if value in summed and value.tensor in ("dq", "dk", "dv"))
        peak = np.maximum(peak, now + sum(loads.elements(value) * item for value in gradients))
    return peak


def _results_of_a_call(step: Attend, loads: Loads) -> Floats:
    work, sizes, item, wide = loads.work(step), loads.figures.sizes, loads.machine.item, loads.machine.wide
    if loads.machine.hardware.widens and item < wide:
        # The operands of a call are copied too, so the kernel keeps its calls small.
        held = (step.queries, step.keys)
        most = (
            limit * loads.figures.rows * np.diff(each.heads)[:, 0]
            for limit, each in zip(WIDENED_BLOCK, held, strict=True)
        )
        distinct = np.minimum(work.queries, loads.cells(step.queries))
        queries, keys = map(np.minimum, (distinct, work.call_keys), most)
        copies: Floats = (queries + keys) * (sizes.head_dim + sizes.value_dim) * wide * (1 + step.backward)
        return copies
    if step.backward:
        return (work.call_queries * sizes.head_dim + work.call_keys * (sizes.head_dim + sizes.value_dim)) * item
    return work.call_queries * (sizes.value_dim * (item + wide * (item < wide)) + wide)
