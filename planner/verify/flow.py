"""Each step finds its inputs complete, and all that it computes reaches the outputs."""

from collections import defaultdict
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import or_

from planner.errors import VerificationError
from planner.ir.ranges import RangeTable
from planner.ir.steps import Attend, Expand, Step, Transfer, Value
from planner.schedule.actions import actions, predecessors
from planner.schedule.passes import Pass
from planner.verify.tables import Tables


def check_order(plan: Pass) -> None:
    before = predecessors(plan)
    try:
        TopologicalSorter(before).prepare()
    except CycleError as error:
        names = ", ".join(f"'{step.name}'" for step in error.args[1][:-1])
        raise VerificationError(f"Deadlock: the steps {names} wait for each other.") from None
    present, done = set(plan.inputs), set[Step]()
    for verb, step, frees in actions(plan):
        if verb != "wait":
            for early in (other for other in before[step] if other not in done):
                raise VerificationError(f"Step '{step.name}' runs before '{early.name}', which it needs, has finished.")
            for value in (value for value in step.reads if value not in present):
                raise VerificationError(f"Step '{step.name}' reads {_named(value)}, which no rank holds by then.")
        if verb != "start":
            done.add(step)
            present.update(step.writes)
        present.difference_update(frees)
    for value in (value for value in plan.outputs if value not in present):
        raise VerificationError(f"No step produces {_named(value)}.")


def check_results_arrive(plan: Pass, tables: Tables) -> None:
    """Whatever a step writes is an output, or is read whole by exactly one later step that carries it on."""
    readers: dict[Value, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for value in step.reads:
            readers[value].append(step)
    for step in plan.steps:
        if (isinstance(step, Transfer) and step.combine == "copy") or (isinstance(step, Expand) and not step.backward):
            continue
        carried = set()
        for value in (value for value in step.writes if value not in plan.outputs):
            if len(readers[value]) != 1:
                raise VerificationError(f"{_named(value)} from '{step.name}' is used {len(readers[value])} times.")
            if isinstance(carrier := readers[value][0], Transfer) and carrier not in carried:
                carried.add(carrier)
                _check_carried(plan, step, value, carrier, tables)


def _check_carried(plan: Pass, step: Step, value: Value, carrier: Transfer, tables: Tables) -> None:
    ranks, shard_spec = tables.ranks, value.shard_spec
    written = tables.held(shard_spec)
    if isinstance(step, Attend):
        tiles = tables.tiles(step.tiles)
        written = tiles.queries(ranks) if shard_spec is step.queries else tiles.keys(ranks)
    if isinstance(step, Expand):
        attends = (each for each in plan.steps if isinstance(each, Attend) and each.keys is step.keys)
        written = reduce(or_, (tables.tiles(each.tiles).keys(ranks) for each in attends))
    sends = tables.messages(carrier)[0]
    # The sends do not overlap, so counting the (token, head) pairs that they carry is enough.
    carried = sends._replace(tokens=sends.tokens & written.take(sends.sender))
    if carried.cells().sum() != _cells(written, value):
        raise VerificationError(f"Step '{carrier.name}' leaves behind a part of {_named(value)} from '{step.name}'.")


def _cells(tokens: RangeTable, value: Value) -> int:
    heads = value.shard_spec.heads
    return int((tokens.sizes() * (heads[:, 1] - heads[:, 0])).sum())


def _named(value: Value) -> str:
    return f"{value.tensor} of {value.shard_spec.name}"
