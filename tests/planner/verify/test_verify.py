"""The verifier catches each way in which a plan can be wrong."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

import planner
from planner.errors import VerificationError
from planner.ir.bands import Bands
from planner.ir.ranges import RangeTable
from planner.ir.steps import Transfer
from planner.plan import compiled_of
from planner.verify import check_layout, verify_passes
from tests.support.plans import small_spec


@pytest.fixture(params=[3, 20], ids=["rows of each rank", "whole tables"])
def schedule(request):
    spec = small_spec(request.param, length=8 * request.param, layout="zigzag")
    return compiled_of(planner.compile(spec)).schedule("decoder")


@dataclass(frozen=True, eq=False)
class Tampered(Transfer):
    edit: object = None

    def messages(self, rank=None):
        return self.edit(*super().messages(rank))


def tampered(step, edit):
    return Tampered(**{field.name: getattr(step, field.name) for field in fields(Transfer)}, edit=edit)


def check(schedule, name, change, direction="forward"):
    """Verify a pass in which one step is replaced by those that `change` returns."""
    plan = getattr(schedule, direction)
    assert name in [step.name for step in plan.steps]
    steps = [new for step in plan.steps for new in (change(step) if step.name == name else [step])]
    verify_passes([replace(plan, steps=tuple(steps))], schedule.mask, 4, 2)


def with_tiles(edit):
    return lambda step: [replace(step, tiles=lambda rank: edit(step.tiles(rank)))]


def test_an_untouched_plan_passes(schedule):
    assert check(schedule, "attend 1", lambda step: [step]) is None


def test_a_dropped_tile_is_named_by_its_first_pair(schedule):
    with pytest.raises(VerificationError, match="query 4 and key 0 for head 0 is never computed"):
        check(schedule, "attend 1", with_tiles(lambda tiles: tiles.select(tiles.q0 != 4)))


def test_a_doubled_tile_is_named_by_its_first_pair(schedule):
    with pytest.raises(VerificationError, match="query 4 and key 0 for head 0 is computed twice"):
        check(schedule, "attend 1", with_tiles(lambda tiles: Bands.concat([tiles, tiles.select(tiles.q0 == 4)])))


def test_a_dropped_and_a_doubled_tile_of_one_size_do_not_cancel(schedule):
    def swap(tiles):
        return Bands.concat([tiles.select(tiles.q0 != 4), tiles.select((tiles.q0 == 8) & (tiles.k0 == 4))])

    with pytest.raises(VerificationError, match="never computed"):
        check(schedule, "attend 1", with_tiles(swap))


def test_a_diagonal_that_is_off_by_one(schedule):
    with pytest.raises(VerificationError, match=r"query 0 and key 1 .* is not visible"):
        check(schedule, "attend 0", with_tiles(lambda tiles: tiles._replace(min_offset=tiles.min_offset - 1)))


def test_a_tile_on_keys_that_the_rank_does_not_hold(schedule):
    with pytest.raises(VerificationError, match="keys that it does not hold"):
        check(schedule, "attend 1", lambda step: [replace(step, keys=schedule.inner.keys)])


def test_a_send_of_the_wrong_size(schedule):
    def shorten(sends, receives):
        tokens = sends.tokens
        return sends._replace(tokens=RangeTable.of(tokens.rows, tokens.row, tokens.start + 1, tokens.stop)), receives

    with pytest.raises(VerificationError, match=r"'ring 1', wrong size: rank 0 sends \d+ .* rank 1 expects"):
        check(schedule, "ring 1", lambda step: [tampered(step, shorten)])


def test_a_receive_that_nobody_answers_is_a_deadlock(schedule):
    def silence(sends, receives):
        return sends.select(np.flatnonzero(sends.sender != 1)), receives

    with pytest.raises(VerificationError, match="deadlock: rank 2 waits for rank 1"):
        check(schedule, "ring 1", lambda step: [tampered(step, silence)])


def test_steps_that_wait_for_each_other_are_a_deadlock(schedule):
    second = next(step for step in schedule.forward.steps if step.name == "ring 2")
    with pytest.raises(VerificationError, match="Deadlock: the steps 'ring 1', 'ring 2' wait for each other"):
        check(schedule, "ring 1", lambda step: [replace(step, source=second.target)])


def test_a_message_dropped_on_both_sides(schedule):
    def drop(*sides):
        return [side.select(np.flatnonzero(side.sender != 1)) for side in sides]

    with pytest.raises(VerificationError, match="rank 2 does not receive each token"):
        check(schedule, "ring 1", lambda step: [tampered(step, drop)])


def test_a_step_that_runs_before_its_keys_arrive(schedule):
    steps = sorted(schedule.forward.steps, key=lambda step: step.name != "attend 1")
    with pytest.raises(VerificationError, match="'attend 1' runs before 'ring 1'"):
        verify_passes([replace(schedule.forward, steps=tuple(steps))], schedule.mask, 4, 2)


def test_key_gradients_that_never_go_home(schedule):
    with pytest.raises(VerificationError, match="dk of keys from 1 back from 'attend 1' is used 0 times"):
        check(schedule, "reduce dkv 1", lambda step: [], "backward")


def test_key_gradients_that_go_home_in_part(schedule):
    def first_token(step):
        return [replace(step, only=lambda ranks: RangeTable.whole(len(ranks), 1))]

    with pytest.raises(VerificationError, match="leaves behind a part of dk"):
        check(schedule, "reduce dkv 1", first_token, "backward")


def test_query_heads_without_their_kv_head():
    schedule = compiled_of(planner.compile(small_spec(2, "ulysses", length=8))).schedule("decoder")
    with pytest.raises(VerificationError, match="KV heads that it does not hold"):
        verify_passes([schedule.forward], schedule.mask, 4, 1)


@pytest.mark.parametrize("ranges", [[[(0, 4)], [(5, 8)]], [[(0, 5)], [(4, 8)]], [[(0, 3)], [(2, 7)]]])
def test_a_token_without_exactly_one_owner(ranges):
    with pytest.raises(VerificationError, match="exactly one owner"):
        check_layout("text", RangeTable.from_lists(ranges), 8)
