"""Travelling queries, small buffers and the double ring on real ranks: the oracle's numbers, and explain's bytes."""

from dataclasses import replace

import pytest

from tests.support.attention_cases import Case, check
from tests.support.features import FEATURES
from tests.support.plans import explained

# The first document's queries travel, and the second one's keys do.
LENDING = Case(
    4, "direct", "per_document", rows=((4, 17),), kv_rows=((81, 5),), kv_layout="per_document", mask="full", ulysses=1
)
CROSS_FEATURES = {
    **{name: keys for name, keys in FEATURES.items() if not keys.keys() & {"window", "chunk", "prefix", "kv_rows"}},
    "sinks": {"sinks": True},
    "unlike rows": {"rows": ((4, 17), (5, 3)), "kv_rows": ((81, 5), (80, 2)), "padding": "right"},
    "inside an exchange": {"ulysses": 2, "heads": 6, "kv_heads": 3},
    "a rank without heads": {"ulysses": 2, "heads": 1, "kv_heads": 1},
    "a rank without queries": {"rows": ((3,),), "kv_rows": ((80,),)},
    "several rounds": {"topology": {"buffer_tokens": 2}},
}


def steps_run(pool, case, tolerance=1e-9):
    """Check a case, and that explain states its bytes. Returns the names of its forward steps."""
    results = check(pool, case, tolerance)
    if case.general != "bind":
        stated = explained(case.spec())["attention"]["decoder"]
        assert [result["forward_bytes"] for result in results] == stated["sent_bytes"]
        assert case.keep or [result["backward_bytes"] for result in results] == stated["backward_sent_bytes"]
    return results[0]["steps"]


@pytest.mark.parametrize("feature", CROSS_FEATURES)
def test_queries_sent_to_the_keys_work_with_every_feature(ranks, feature):
    case = replace(LENDING, **CROSS_FEATURES[feature] | {"mask": "full"})
    assert "fetch queries 1" in steps_run(ranks(4), case)


def test_queries_sent_to_the_keys_keep_their_lse_in_float32(ranks):
    assert {"fetch queries 1", "fetch 1"} <= {*steps_run(ranks(4), replace(LENDING, dtype="bfloat16"), 0.1)}


def test_a_small_buffer_takes_more_rounds_for_the_same_numbers(ranks):
    case = Case(3, "direct", "balanced", rows=((31, 6),), topology={"buffer_tokens": 3})
    assert "fetch 5" in steps_run(ranks(3), case)


@pytest.mark.parametrize("options", [{}, {"mask": "full"}, {"window": 5, "layout": "contiguous"}, {"sinks": True}])
def test_a_double_ring_matches_one_process(ranks, options):
    case = Case(4, rows=((25, 6),), topology={"inner_ring": 2}, **options)
    assert "outer ring 1" in steps_run(ranks(4), case)


def test_own_tiles_that_are_cut_to_hide_transfers_match_one_process(ranks):
    case = Case(2, "direct", "contiguous", rows=((2100,),), heads=1, kv_heads=1, head_dim=2, value_dim=2)
    assert "attend own 2" in steps_run(ranks(2), case)
