"""Compare any function on shards of q, k and v with the oracle."""

import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.attention_cases import Case
from tests.support.grids import degree
from tests.support.oracle import dense_attention


def plan_for(strategy, length, **options):
    cp = dist.get_world_size()
    return planner.compile(Case(cp, strategy, ulysses=degree(strategy, cp), rows=((length,),), **options).spec())


def compare(plan, attend, visible, *, bias=None, heads=(4, 2, 2)):
    """Check `attend` on the shards against the oracle, with its gradients. Return the whole output and dq."""
    *operands, dout = [torch.randn(1, n, visible.shape[-1], 8, dtype=torch.float64) for n in (*heads, heads[0])]
    local = [runtime.shard(plan, x, 2).requires_grad_() for x in operands]
    out = attend(*local)
    ours = [runtime.gather(plan, x, 2) for x in (out, *torch.autograd.grad(out, local, runtime.shard(plan, dout, 2)))]
    expected = dense_attention(*(x.requires_grad_() for x in operands), visible, bias=bias)
    torch.testing.assert_close(ours, [expected, *torch.autograd.grad(expected, operands, dout)], rtol=0, atol=1e-9)
    return ours[:2]
