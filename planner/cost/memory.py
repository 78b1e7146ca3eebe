"""Each rank's peak memory in a pass, from what the executor allocates and frees."""

from collections import Counter

import numpy as np

from planner.cost.machine import Floats
from planner.cost.step_costs import StepCosts
from planner.ir.steps import Attend, Expand, Transfer, Value
from planner.schedule.actions import actions
from planner.schedule.passes import Pass


def peak_bytes(plan: Pass, costs: StepCosts) -> Floats:
    """The operands, the results, remote tokens, message buffers, and what a kernel call returns."""
    item, accum_item = costs.machine.item, costs.machine.accum_item
    live: dict[Value, Floats] = {}
    in_flight: dict[Transfer, Floats] = {}
    writers = Counter(value for step in plan.steps for value in step.writes)
    now, peak = np.zeros(costs.ranks), np.zeros(costs.ranks)

    def allocate(values: list[Value] | tuple[Value, ...], *, sums: bool) -> Floats:
        fresh = [value for value in values if value not in live]
        for value in fresh:
            live[value] = costs.elements(value) * (accum_item if sums else costs.wire_item(value.tensor))
            if sums and costs.machine.triton and value.tensor != "part_lse":
                # Triton keeps the rounded result beside the sum, and needs no sum where one step writes it all.
                live[value] = costs.elements(value) * (item + accum_item * (writers[value] > 1))
        return sum((live[value] for value in fresh), np.zeros(costs.ranks))

    now += allocate(plan.inputs, sums=False)
    for verb, step, frees in actions(plan):
        passing: Floats | float = 0.0
        if isinstance(step, Transfer) and verb == "wait":
            now += allocate(step.writes, sums=True)
            passing = in_flight.pop(step)
            now -= passing
        elif isinstance(step, Transfer):
            now += allocate(step.reads, sums=True) + allocate(step.writes if step.combine == "copy" else (), sums=False)
            in_flight[step] = costs.traffic(step).packed + costs.traffic(step).landed
            now += in_flight[step]
        elif isinstance(step, Attend):
            now += allocate(step.writes, sums=True)
            passing = _results_of_a_call(step, costs)
        elif isinstance(step, Expand):
            now += allocate(step.writes, sums=step.backward)
        else:
            now += allocate(step.reads, sums=True)
            # The merge hands on the tensors that it read, unless it must round them.
            for part, whole in zip(step.reads, step.writes, strict=True):
                if costs.wire_item(whole.tensor) == accum_item or costs.machine.triton:
                    live[whole], live[part] = live[part], np.zeros(costs.ranks)
            now += allocate(step.writes, sums=False)
        peak = np.maximum(peak, now + passing)
        # The caller holds the inputs until the pass returns.
        for value in (value for value in frees if value not in plan.inputs and value in live):
            size = live.pop(value)
            if isinstance(step, Transfer):
                still_in_use = size * costs.traffic(step).in_place
                in_flight[step], size = in_flight[step] + still_in_use, size - still_in_use
            now -= size
    if item < accum_item and not costs.machine.triton:
        # Gradients that are still wide sums are rounded before they are returned.
        summed = {value for step in plan.steps if getattr(step, "combine", "") != "copy" for value in step.writes}
        gradients = (value for value in plan.outputs if value in summed and value.tensor in ("dq", "dk", "dv"))
        peak = np.maximum(peak, now + sum(costs.elements(value) * item for value in gradients))
    return peak


def _results_of_a_call(step: Attend, costs: StepCosts) -> Floats:
    work, sizes, item, accum_item = costs.work(step), costs.stats.sizes, costs.machine.item, costs.machine.accum_item
    hardware = costs.machine.hardware
    if costs.machine.triton:
        # Only a library's calls return results of their own, one large tile at a time.
        width = sizes.head_dim if step.backward else sizes.value_dim
        largest = np.minimum(work.queries, costs.cells(step.queries)) * width
        if step.backward:
            largest += np.minimum(work.keys, costs.cells(step.keys)) * (sizes.head_dim + sizes.value_dim)
        results: Floats = largest * item * (work.large > 0)
        return results
    if hardware.widens and item < accum_item:
        # The operands of a call are copied too, so the kernel keeps its calls small.
        held = (step.queries, step.keys)
        most = (
            limit * costs.stats.rows * np.diff(each.heads)[:, 0]
            for limit, each in zip((hardware.widened_queries, hardware.widened_keys), held, strict=True)
        )
        distinct = np.minimum(work.queries, costs.cells(step.queries))
        queries, keys = map(np.minimum, (distinct, work.call_keys), most)
        copies: Floats = (queries + keys) * (sizes.head_dim + sizes.value_dim) * accum_item * (1 + step.backward)
        return copies
    if step.backward:
        return (work.call_queries * sizes.head_dim + work.call_keys * (sizes.head_dim + sizes.value_dim)) * item
    return work.call_queries * (sizes.value_dim * (item + accum_item * (item < accum_item)) + accum_item)
