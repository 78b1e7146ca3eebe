"""`runtime.attention` against the dense oracle, for every strategy, layout and band mask."""

from dataclasses import replace

import pytest

from tests.support.attention_cases import Case, check
from tests.support.grids import LAYOUTS, MASKS, STRATEGIES, degree


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("cp", "strategy"), [(cp, s) for cp in (2, 3, 4) for s in STRATEGIES if s != "hybrid" or cp == 4]
)
def test_output_and_gradients_match_one_process(ranks, cp, strategy, layout, mask):
    results = check(ranks(cp), Case(cp, strategy, layout, degree(strategy, cp), **MASKS[mask]))
    assert max(result["pairs"] for result in results) < results[0]["visible"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mask", ["causal", "full"])
@pytest.mark.parametrize(("length", "cp"), [(7, 2), (13, 4), (3, 4), (1, 3)])
def test_no_token_is_dropped_at_any_length(ranks, length, cp, mask, strategy):
    check(ranks(cp), Case(cp, strategy, ulysses=degree(strategy, cp), rows=((length,),), mask=mask))


@pytest.mark.parametrize("strategy", ["ulysses", "hybrid"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "cp"),
    [(6, 3, 2), (14, 2, 4), (7, 1, 2), (8, 2, 4), (4, 1, 4), (12, 3, 2), (2, 2, 4), (1, 1, 4), (15, 5, 4)],
)
def test_each_query_head_meets_its_own_kv_head(ranks, heads, kv_heads, cp, strategy):
    check(ranks(cp), Case(cp, strategy, ulysses=degree(strategy, cp), heads=heads, kv_heads=kv_heads))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_layer_may_use_any_strategy_on_a_hybrid_layout(ranks, strategy):
    check(ranks(4), Case(4, strategy, ulysses=2, rows=((5, 18),)))


@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd"])
def test_all_to_all_keeps_the_rows_of_a_batch_apart(ranks, order):
    check(ranks(2), Case(2, "ulysses", rows=((10,),) * 3, head_dim=7, value_dim=7, order=order))


def test_ring_backward_uses_each_ranks_own_keys(ranks):
    check(ranks(3), Case(3, rows=((12,),)), tolerance=1e-10)


@pytest.mark.parametrize("window", [1, 5, 8, 9, 40])
def test_window_shows_exactly_w_keys(ranks, window):
    check(ranks(4), Case(4, rows=((32,),), window=window))


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", ["cpu", "blockwise"])
@pytest.mark.parametrize("options", [{}, {"window": 700}, {"mask": "full", "window": 90}])
def test_tiles_larger_than_the_kernels_pieces(ranks, options, kernel):
    case = Case(rows=((1500, 301),), heads=2, kv_heads=1, head_dim=4, value_dim=4, layout="contiguous")
    results = check(ranks(2), replace(case, topology={"kernel": kernel}, **options))
    assert all(list(result["kernels"]) == [kernel] for result in results)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_zigzag_or_even_heads_give_each_rank_an_equal_share(ranks, strategy):
    results = check(ranks(4), Case(4, strategy, ulysses=degree(strategy, 4), rows=((64,),)))
    assert [result["pairs"] for result in results] == [64 * 65 // 2] * 4


def test_a_window_sends_only_its_halo(ranks):
    results = check(ranks(4), Case(4, layout="contiguous", rows=((64,),), window=4))
    three_keys_and_values = 3 * 2 * (8 + 8) * 8
    assert [result["forward_bytes"] for result in results] == [three_keys_and_values] * 3 + [0]
