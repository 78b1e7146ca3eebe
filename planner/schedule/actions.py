"""When each transfer is awaited and each tensor is freed. The executor, verifier and explain share this."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from planner.ir.steps import Step, Transfer, Value
from planner.schedule.passes import Pass


class Action(NamedTuple):
    """`start` and `wait` are the two halves of a transfer. `frees` are not read after the action."""

    verb: Literal["start", "wait", "run"]
    step: Step
    frees: tuple[Value, ...] = ()


def predecessors(plan: Pass) -> dict[Step, list[Step]]:
    """For each step, the steps that write a value that it reads."""
    writers: dict[Value, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for value in step.writes:
            writers[value].append(step)
    return {step: [writer for value in step.reads for writer in writers[value]] for step in plan.steps}


def actions(plan: Pass) -> list[Action]:
    """A transfer starts where it is listed and is awaited only when a later step needs it."""
    return list(_ordered(plan))


def _ordered(plan: Pass) -> Iterator[Action]:
    last_reader = {value: step for step in plan.steps for value in step.reads if value not in plan.outputs}
    pending: list[Transfer] = []
    for step in plan.steps:
        # Two transfers that sum into one tensor take turns, which bounds the memory of their buffers.
        needed = {*step.reads, *(step.writes if isinstance(step, Transfer) else ())}
        for transfer in [transfer for transfer in pending if not needed.isdisjoint(transfer.writes)]:
            pending.remove(transfer)
            yield Action("wait", transfer)
        frees = tuple(value for value in step.reads if last_reader.get(value) is step)
        if isinstance(step, Transfer):
            pending.append(step)
        yield Action("start" if isinstance(step, Transfer) else "run", step, frees)
    for transfer in pending:
        yield Action("wait", transfer)
