"""A running sum is not filled with zeros where its first term overwrites it. No other memory may reach a result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.ir.steps import Value
from runtime.kernels.accumulators import Accumulator, Workspace
from tests.support.attention_cases import Case, differences
from tests.support.determinism import deterministic

SHAPE = (2, 12, 3, 2)


def spans(size):
    some = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))
    return st.just(slice(0, size)) | some


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(*map(spans, SHAPE[:3]), st.sampled_from([True, True, True, False])), max_size=6))
def test_terms_in_any_order_give_their_sum(terms):
    workspace, value = Workspace({}, lambda value: SHAPE, torch.float32, torch.device("cpu")), Value("dq", None)
    expected = torch.zeros(SHAPE)
    with deterministic():
        for number, (rows, tokens, heads, reaches) in enumerate(terms, 1):
            total = Accumulator(workspace, value, heads)
            part, blank = total.writable(rows, tokens) if reaches else (total[rows, tokens], False)
            part.fill_(number) if blank else part.add_(number)
            expected[rows, tokens, heads] += number
        assert torch.equal(workspace.read(value), expected)


def test_only_new_tokens_of_all_rows_and_heads_are_blank():
    workspace = Workspace({}, lambda value: SHAPE, torch.float32, torch.device("cpu"))
    total, everything = Accumulator(workspace, Value("dq", None), slice(None)), slice(None)
    asked = [(everything, 0, 3), (everything, 4, 6), (everything, 5, 8), (slice(0, 1), 8, 9), (everything, 9, 12)]
    assert [total.writable(rows, slice(a, b))[1] for rows, a, b in asked] == [True, True, False, False, True]


def errors_on_nan(case):
    with deterministic():
        return differences(case)["errors"]


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "direct"])
@pytest.mark.parametrize(
    "options",
    [
        {"rows": ((1400,),), "window": 130, "layout": "balanced", "sinks": True},
        {"rows": ((90, 200, 7), (150,)), "padding": "left", "value_dim": 12},
        {"rows": ((150,), (90, 200, 7)), "padding": "right", "heads": 9, "kv_heads": 3, "value_dim": 4},
        {"rows": ((300,),), "mask": "general", "general": "bind"},
    ],
)
def test_no_result_holds_memory_that_was_never_written(ranks, strategy, options):
    for errors in ranks(2).run(errors_on_nan, Case(strategy=strategy, **options)):
        assert all(error <= 1e-9 for error in errors.values()), errors
