"""Prove a plan right from its tables alone, knowing nothing of the strategy that made them."""

from collections import Counter
from itertools import accumulate, pairwise

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.feature_routing import assumed_routings
from planner.binding.moves import move_steps, moved_sequence
from planner.errors import VerificationError
from planner.ir.bands import Bands
from planner.ir.ranges import RangeTable
from planner.ir.steps import Attend
from planner.schedule.passes import Pass
from planner.spec.resolve import Heads
from planner.verify.coverage import check_coverage
from planner.verify.flow import check_order, check_results_arrive
from planner.verify.mixers import check_mixer
from planner.verify.tables import Tables
from planner.verify.transfers import check_transfers


def verify(bound: BoundPlan) -> None:
    """Raise `VerificationError` unless every layout and every layer type is right."""
    for name in bound.spec.sequences:
        check_layout(name, bound.layout(name), bound.shape(name).length)
    if (sequence := moved_sequence(bound)) is not None:
        verify_moves(bound, sequence)
    for routing in assumed_routings(bound).values():
        check_transfers(Pass(routing.steps, (), ()), Tables(bound.spec.topology.cp))
    for name in bound.spec.attention:
        verify_layer_type(bound, name, bound.heads(name))
    for name in bound.spec.mixers:
        try:
            check_mixer(bound, name)
        except VerificationError as error:
            raise VerificationError(f"mixers.{name}: {error}") from None


def verify_moves(bound: BoundPlan, sequence: str) -> None:
    """Each token reaches one rank, and comes back to the rank that brought it."""
    shape, layout, (out, back) = bound.shape(sequence), bound.layout(sequence), move_steps(bound, sequence)
    check_layout(sequence, layout, shape.length)
    check_transfers(Pass((out, back), (), ()), Tables(layout.rows))
    brought = RangeTable.from_lists([[span] for span in pairwise(accumulate(shape.homes, initial=0))])
    ends = ((out.source, brought), (out.target, layout), (back.source, layout), (back.target, brought))
    if not all(shards.table().same(table) for shards, table in ends):
        raise VerificationError(f"The moves of {sequence} do not lead from each rank's batch to the layout, and back.")


def verify_layer_type(bound: BoundPlan, name: str, heads: Heads) -> None:
    schedule = bound.schedule(name, heads)
    try:
        verify_passes([schedule.forward, schedule.backward], schedule.mask, heads.heads, heads.kv_heads)
    except VerificationError as error:
        raise VerificationError(f"attention.{name}: {error}") from None


def check_layout(name: str, layout: RangeTable, length: int) -> None:
    together = layout.joined(np.zeros(layout.rows, dtype=np.int64), 1)
    if together.ranges(0) != [(0, length)] or layout.sizes().sum() != length:
        raise VerificationError(f"The layout of {name} does not give each of its {length} tokens exactly one owner.")


def verify_passes(passes: list[Pass], mask: Bands, heads: int, kv_heads: int) -> None:
    tables = Tables(len(passes[0].inputs[0].shard_spec.heads))
    covered = set()
    for plan in passes:
        check_order(plan)
        check_transfers(plan, tables)
        attends = [step for step in plan.steps if isinstance(step, Attend)]
        # A backward pass that has the very tiles of its forward pass needs no second proof.
        if (work := frozenset(Counter((s.tiles, s.queries, s.keys) for s in attends).items())) not in covered:
            covered.add(work)
            check_coverage(attends, tables, mask, heads, kv_heads)
        check_results_arrive(plan, tables)
