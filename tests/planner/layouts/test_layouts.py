import json
from pathlib import Path

import pytest

import planner
from tests.support.plans import ranges_of, small_spec

# What MindSpeed's and MindSpeed-MM's own functions return.
MINDSPEED = json.loads((Path(__file__).parents[1] / "data" / "mindspeed_layouts.json").read_text())


@pytest.mark.parametrize("case", MINDSPEED, ids=lambda case: f"{case['mindspeed']} {case['documents']} {case['cp']}")
def test_token_order_is_mindspeeds(case):
    spec = small_spec(case["cp"], "hybrid", case["ulysses"], layout=case["layout"], documents=case["documents"])
    assert ranges_of(spec) == case["ranges"]


def test_uneven_zigzag_follows_tensor_split_and_never_pads():
    assert ranges_of(small_spec(2, layout="zigzag", length=7)) == [[[0, 2], [6, 7]], [[2, 6]]]


def test_a_rank_may_hold_no_token():
    assert ranges_of(small_spec(4, layout="zigzag", length=2)) == [[[0, 1]], [[1, 2]], [], []]


def test_rows_share_a_layout_that_is_cut_at_the_boundaries_of_all():
    plan = planner.compile(small_spec(layout="per_document"))
    assert ranges_of(plan.bind({"text": [[4, 8], [8, 4]]})) == ranges_of(plan.bind({"text": [4, 4, 4]}))


@pytest.mark.parametrize("strategy", ["ulysses", "ring", "allgather"])
def test_a_layers_strategy_does_not_change_a_named_layout(strategy):
    assert ranges_of(small_spec(2, strategy, layout="zigzag", length=8)) == [[[0, 2], [6, 8]], [[2, 6]]]
