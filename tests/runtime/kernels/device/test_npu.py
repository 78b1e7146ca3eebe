"""The limits of Ascend's ops that no other vendor has, on the stand-ins."""

from unittest.mock import patch

import pytest
import torch

import planner
import runtime
from runtime.base.online_softmax import Partial
from tests.support.attention_cases import Case, check
from tests.support.device_problems import kernels_of
from tests.support.mindspeed_patches import view_copies
from tests.support.vendors import StandIns, npu, standing_in
from tests.support.vendors.kernels import on

pytestmark = pytest.mark.npu


def test_a_window_of_one_has_a_backward_in_a_pack(ranks):
    assert kernels_of(check(on(ranks(2), "npu"), Case(rows=((9, 7, 8),), window=1, strategy="ulysses"))) == {"npu"}


@pytest.mark.filterwarnings("ignore:.*blockwise")
@pytest.mark.parametrize(("head_dim", "kernel"), [(512, "npu"), (576, "blockwise")])
def test_a_head_that_is_too_wide_for_backward_never_reaches_the_op(head_dim, kernel):
    plan = planner.compile(Case(cp=1, heads=1, kv_heads=1, head_dim=head_dim, value_dim=head_dim).spec())
    q, k, v = (torch.randn(1, 1, 16, head_dim, dtype=torch.float64, requires_grad=True) for _ in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    with standing_in("npu"):
        gradients = torch.autograd.grad(runtime.attention(plan, q, k, v).sum(), (q, k, v))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), (q, k, v)))
    assert list(runtime.kernels_used(plan)["decoder"]) == [kernel]


def test_each_call_with_a_bias_drops_other_weights():
    plan = planner.compile(Case(cp=1).spec())
    q, k, v = (torch.randn(1, heads, 16, 8) for heads in (4, 2, 2))

    def dropped(seed):
        torch.manual_seed(seed)
        return runtime.attention(plan, q, k, v, bias=torch.zeros(16, 16), dropout=0.5)

    with standing_in("npu") as calls:
        assert torch.equal(dropped(1), dropped(1))
        assert not torch.equal(dropped(1), dropped(2))
    assert {name for name, *_ in calls} == {"npu_fusion_attention_v2"}


@pytest.mark.parametrize("order", ["bshd", "sbhd"])
def test_one_long_document_is_read_in_place(order):
    plan = planner.compile(Case(cp=1).spec())
    tokens = (1, 16) if order == "bshd" else (16, 1)
    q, k, v = (torch.randn(*tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    with standing_in("npu") as calls, patch.object(npu, "FORBID_COPIES", True):
        out = runtime.attention(plan, q, k, v, order=order)
        out.backward(torch.ones_like(out))
    assert len(calls) == 2


@pytest.mark.parametrize(("width", "fused"), [(16, True), (12, False), (520, False)])
def test_the_fused_merge_gives_the_plain_one_even_for_rows_that_saw_no_key(width, fused):
    outs, lses = torch.randn(2, 1, 4, 3, width), torch.randn(2, 1, 4, 3, 1)
    lses[0, :, :2] = lses[1, :, ::2] = -torch.inf
    outs[0, :, :2] = 0
    plain, merged = (Partial(outs[0].clone(), lses[0].clone()) for _ in range(2))
    plain.merge(outs[1], lses[1])
    with standing_in("npu"), torch.profiler.profile() as profile:
        merged.merge(outs[1], lses[1])
    torch.testing.assert_close(merged, plain)
    assert ("npu::npu_attention_update" in {event.name for event in profile.events()}) == fused


def where_view_copies():
    return patch.object(torch.Tensor, "view", view_copies())


def test_packed_sums_arrive_under_mindspeeds_view(ranks):
    case = Case(2, "ulysses", rows=((9, 14, 6),), heads=12, kv_heads=3)
    check(StandIns(ranks(2), "npu", (where_view_copies,)), case)
