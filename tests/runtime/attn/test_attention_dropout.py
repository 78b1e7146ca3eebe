"""Attention dropout is one draw, in forward, backward and recomputation, and is independent everywhere."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from tests.support.attention_cases import Case
from tests.support.grids import STRATEGIES, degree
from tests.support.spies import computed_pairs


def slopes(strategy, reentrant, keeps):
    plan = planner.compile(Case(4, strategy, ulysses=degree(strategy, 4), rows=((14, 9),), kv_heads=4).spec())
    start, direction = runtime.shard(plan, torch.randn(2, 4, 1, 4, 23, 8, dtype=torch.float64), 4)

    def loss(operands):
        torch.manual_seed(7)
        keep = {} if keeps else None

        def layer(x):
            # The square makes backward depend on the recomputed output.
            return runtime.attention(plan, *x, dropout=0.5, keep=keep).square()

        out = layer(operands) if reentrant is None else checkpoint(layer, operands, use_reentrant=reentrant)
        return (out * start[3]).sum()

    operands = start[:3].clone().requires_grad_()
    value = loss(operands)
    torch.manual_seed(99)
    with computed_pairs() as recomputed:
        value.backward()
    steps = [1e-6 * direction[:3] * (torch.arange(3) == which).view(3, 1, 1, 1, 1) for which in range(3)]
    finite = torch.stack([(loss(operands + step) - loss(operands - step)).detach() / 2e-6 for step in steps])
    return (operands.grad * direction[:3]).flatten(1).sum(1), finite, sum(recomputed)


@pytest.mark.parametrize(
    ("reentrant", "keep"), [(None, False), (False, False), (True, False), (False, True), (True, True)]
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_agree_with_finite_differences(ranks, strategy, reentrant, keep):
    exact, finite, recomputed = map(sum, zip(*ranks(4).run(slopes, strategy, reentrant, keep), strict=True))
    torch.testing.assert_close(exact, finite, rtol=1e-6, atol=1e-6)
    assert exact.abs().min() > 1e-2
    assert recomputed == (0 if keep or reentrant is None else 4 * (105 + 45))


def kept_weights(strategy, length, p):
    """With even scores and v the identity, the output is the factor that dropout gave each weight."""
    cp, sizes = dist.get_world_size(), {"heads": 4, "kv_heads": 4, "head_dim": 1, "value_dim": length}
    plan = planner.compile(
        Case(cp, strategy, "contiguous", degree(strategy, cp), ((length,),) * 2, mask="full", **sizes).spec()
    )
    v = runtime.shard(plan, torch.eye(length, dtype=torch.float64), 0).expand(2, 4, -1, -1)
    q = torch.zeros_like(v[..., :1])
    calls = [runtime.gather(plan, runtime.attention(plan, q, q, v, dropout=p), 2) for _ in range(2)]
    return torch.stack(calls) * length if dist.get_rank() == 0 else None


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_calls_rows_heads_ranks_and_tiles_draw_independently_with_the_right_mean(ranks, strategy):
    factors = ranks(4).run(kept_weights, strategy, 192, 0.25)[0]
    kept = factors > 0
    torch.testing.assert_close(factors, kept.double() / 0.75)
    assert abs(factors.mean() - 1) < 0.005
    # One line for each pair of a rank's queries and a rank's keys. Independent ones correlate by about 1 / 48.
    tiles = kept.view(16, 4, 48, 4, 48).transpose(2, 3).reshape(256, -1).double()
    assert torch.corrcoef(tiles).fill_diagonal_(0).abs().max() < 0.14
