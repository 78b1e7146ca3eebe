"""`return_lse`: the log-sum-exp and the gradients through it."""

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.attention_cases import Case
from tests.support.oracle import dense_attention


def lse_errors(case):
    generator, plan, visible = torch.Generator().manual_seed(0), planner.compile(case.spec()), case.visible()
    shapes = [(len(case.rows), heads, case.length, 8) for heads in (4, 2, 2)] + [(4,)] * case.sinks
    whole = [torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes]
    q, k, v = whole[:3]
    sinks = whole[3] if case.sinks else None

    def loss(out, lse):
        return out.square().sum() + lse[lse.isfinite()].sin().sum()

    scores = (q @ k.repeat_interleave(2, 1).mT * 8**-0.5).masked_fill(~visible, -torch.inf)
    if case.sinks:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    blind = (scores == -torch.inf).all(-1)
    expected = scores.masked_fill(blind[..., None], 0).logsumexp(-1).masked_fill(blind, -torch.inf)
    wanted = torch.autograd.grad(loss(dense_attention(q, k, v, visible, sinks=sinks), expected), whole)

    out, lse = runtime.attention(plan, *(runtime.shard(plan, t, 2) for t in (q, k, v)), sinks=sinks, return_lse=True)
    found = torch.autograd.grad(loss(out, lse), whole)
    for gradient in found:
        dist.all_reduce(gradient)
    torch.testing.assert_close(runtime.gather(plan, lse.detach(), 2), expected.detach(), atol=1e-9, rtol=0)
    return max(float((ours - theirs).abs().max()) for ours, theirs in zip(found, wanted, strict=True)), lse.shape[2]


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("strategy", ["ring", "ulysses", "direct"])
def test_the_lse_and_its_gradients_are_the_oracles(ranks, strategy, sinks):
    case = Case(2, strategy, rows=((9, 1, 12), (15,)), padding="left", sinks=sinks)
    for error, tokens in ranks(2).run(lse_errors, case):
        assert error < 1e-9
        assert 10 <= tokens <= 12
