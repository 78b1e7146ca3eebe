"""`cross_entropy` of logits that are cut by vocabulary."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import planner
import runtime

WIDTHS = [7, 4]


def compare(reduction, counted):
    spec = {"topology": {"cp": 2, "tp": 2}, "sequences": {"text": {"length": 9, "layout": "contiguous"}}}
    plan, tp_rank = planner.compile(spec | {"loss": {"reduction": reduction}}), dist.get_rank() % 2
    logits = (20 * torch.randn(2, 9, 11, dtype=torch.float64)).requires_grad_()
    targets = torch.randint(11, (2, 9)).masked_fill(torch.arange(9) >= counted, -100)
    expected = F.cross_entropy(logits.mT, targets, reduction="sum" if reduction == "sum" else "mean")
    expected.backward()

    local = runtime.shard(plan, logits.detach(), 1).split(WIDTHS, 2)[tp_rank].requires_grad_()
    loss = runtime.cross_entropy(plan, local, runtime.shard(plan, targets, 1), vocab_parallel=True)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    # The average over the CP ranks is still to come.
    wanted = 2 * runtime.shard(plan, logits.grad, 1).split(WIDTHS, 2)[tp_rank]
    torch.testing.assert_close(local.grad, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("reduction", "counted"), [("token_mean", 8), ("sum", 8), ("sample_mean", 3)])
def test_loss_and_gradient_are_those_of_the_whole_vocabulary(ranks, reduction, counted):
    ranks(4).run(compare, reduction, counted)


def refusals():
    plan, logits = planner.compile({"topology": {"cp": 2, "tp": 2}}), torch.zeros(3, 5)
    with pytest.raises(ValueError, match="pass vocab_parallel=True"):
        runtime.cross_entropy(plan, logits, torch.tensor([0, 1, 9]))
    with pytest.raises(ValueError, match="neither a class from 0 to 9"):
        runtime.cross_entropy(plan, logits, torch.tensor([0, 1, 10]), vocab_parallel=True)
    with pytest.raises(ValueError, match="no weight"):
        runtime.cross_entropy(plan, logits, torch.tensor([0, 1, 2]), weight=torch.zeros(4, 5), vocab_parallel=True)


def test_targets_beyond_the_logits_are_refused_on_every_rank(ranks):
    ranks(4).run(refusals)
