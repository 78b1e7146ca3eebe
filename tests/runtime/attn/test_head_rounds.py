"""Attention on a few heads at a time gives the numbers of all at once, in smaller messages."""

from dataclasses import replace

import pytest
import torch

import planner
import runtime
from tests.support.attention_cases import Case, check
from tests.support.features import FEATURES
from tests.support.grids import STRATEGIES, degree
from tests.support.spies import sent_bytes


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_feature_matches_one_process(ranks, strategy, feature):
    # Two rounds get unequal groups of the KV heads, and six share each.
    rounds = (2, 6)[(list(STRATEGIES).index(strategy) + list(FEATURES).index(feature)) % 2]
    case = Case(4, strategy, ulysses=degree(strategy, 4), rows=((14, 9), (23,)), heads=9, kv_heads=3, seed=1)
    check(ranks(4), replace(case, head_rounds=rounds, **FEATURES[feature]))


def one_call(rounds, **options):
    plan = planner.compile(Case(head_rounds=rounds, kv_heads=4).spec())
    torch.manual_seed(0)
    operands = [torch.randn(1, 1, 8, 8, dtype=torch.float64).repeat(1, 4, 1, 1).requires_grad_() for _ in "qkv"]
    with sent_bytes() as sizes:
        out, lse = runtime.attention(plan, *operands, return_lse=True, **options)
    return sizes, [out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), operands)]


def compare_with_one_round():
    (whole, expected), (parts, got) = one_call(1), one_call(4)
    torch.testing.assert_close(got, expected)
    assert (sum(parts), 4 * max(parts)) == (sum(whole), max(whole))
    # The heads are equal, so only their draws can tell them apart.
    dropped = one_call(4, dropout=0.5)[1][0][0]
    assert not any(torch.equal(dropped[0], other) for other in dropped[1:])


def test_rounds_send_smaller_messages_return_the_lse_and_draw_their_own_dropout(ranks):
    ranks(2).run(compare_with_one_round)
