"""What would abort a kernel or a transfer, or give a wrong number, is refused by name first."""

import pytest
import torch

import planner
import runtime
from planner.errors import VerificationError
from planner.schedule.strategies import STRATEGIES
from tests.support.oracle import dense_attention, dense_mask
from tests.support.plans import small_spec

Q, K = torch.zeros(1, 4, 6, 8), torch.zeros(1, 2, 6, 8)


@pytest.fixture
def plan():
    return planner.compile(small_spec(1, length=6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[:, :, :5]}, "q has 5 tokens, but CP rank 0 holds 6"),
        ({"q": Q.transpose(1, 2)}, "attention.decoder.heads is 4, but read in the order 'bhsd' the tensors have 6"),
        ({"k": Q, "v": Q}, "kv_heads is 2"),
        ({"v": K[:, :, :5]}, "do not fit each other"),
        ({"q": Q.expand(2, -1, -1, -1)}, "do not fit each other"),
        ({"k": K.double()}, "differ in dtype"),
        ({"q": Q.long()}, "q is torch.int64"),
        ({"q": Q[0]}, r"q has shape \[4, 6, 8\], but order='bhsd'"),
        ({"order": "hsd"}, "order is 'hsd'"),
        ({"name": "encoder"}, "no layer type named 'encoder'"),
        ({"mask": torch.ones(6, 6)}, "Pass a bool tensor"),
        ({"mask": torch.ones(1, 6, 6).bool()}, "mask has 3 dims"),
        ({"bias": torch.ones(4, 6, 6)}, "bias has 3 dims"),
        ({"bias": torch.ones(3, 6)}, "do not shard it"),
        ({"sinks": torch.ones(2)}, "one logit for each of 4 heads"),
        ({"dropout": 1.0}, "dropout is 1.0"),
        ({"softcap": 0}, "softcap is 0"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale requires grad"),
        ({"cu_seqlens": [0, 2, 7]}, "not those that the plan is bound to"),
    ],
)
def test_attention_refuses(plan, changes, message):
    with pytest.raises(ValueError, match=message):
        runtime.attention(plan, **{"q": Q, "k": K, "v": K} | changes)


def test_a_strided_last_dim_is_read_rightly(plan):
    q, k, v = (torch.randn(1, heads, 8, 6, dtype=torch.float64).mT for heads in (4, 2, 2))
    expected = dense_attention(q, k, v, dense_mask([[6]], 6))
    torch.testing.assert_close(runtime.attention(plan, q, k, v), expected, rtol=0, atol=1e-9)


def test_a_general_mask_must_be_given():
    plan = planner.compile(small_spec(1, length=6, attention={"mask": "general"}))
    with pytest.raises(ValueError, match="has `mask: general`, but no mask"):
        runtime.attention(plan, Q, K, K)


def test_an_unbound_plan_says_how_to_bind_it():
    with pytest.raises(planner.SpecError, match=r'plan.bind\(\{"text"'):
        runtime.positions(planner.compile({"topology": {"cp": 1}}))


def test_a_plan_bound_to_other_rows_is_refused(plan):
    with pytest.raises(ValueError, match="bound to 2 rows, but q has 1"):
        runtime.attention(plan.bind({"text": [[6], [2, 4]]}), Q, K, K)


def test_shard_wants_the_whole_sequence(plan):
    with pytest.raises(ValueError, match="x has 8 tokens along dim 3, but the plan's sequence text has 6"):
        runtime.shard(plan, Q, -1)


def test_a_spec_is_not_a_plan():
    with pytest.raises(TypeError, match=r"Make one with planner\.compile"):
        runtime.positions({"topology": {"cp": 1}})


def test_too_few_ranks_gives_the_command_to_run():
    with pytest.raises(ValueError, match=r"has 1\. Start it with: torchrun --nproc-per-node 6 "):
        runtime.positions(planner.compile({"topology": {"cp": 3, "dp": 2}}).bind({"text": 6}))


def test_a_faulty_schedule_is_refused_on_its_first_batch(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "ring", lambda layer: [layer.attend(f"attend {n}", layer.keys) for n in range(2)])
    plan = planner.compile({"topology": {"cp": 1, "strategy": "ring"}, "attention": {"decoder": {}}}).bind({"text": 5})
    with pytest.raises(VerificationError, match="computed twice"):
        runtime.attention(plan, *torch.randn(3, 1, 2, 5, 4))
