"""The all-to-all between token shards and head shards, around a caller's own kernel."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import runtime
from tests.support.grids import LAYOUTS
from tests.support.oracle import dense_mask
from tests.support.sharded_calls import compare, plan_for


def own_kernel(layout, length, heads, kv_heads):
    plan = plan_for("ulysses", length, layout=layout, heads=heads, kv_heads=kv_heads)
    own = torch.arange(heads).tensor_split(dist.get_world_size())[dist.get_rank()]
    needed, pairing = (own // (heads // kv_heads)).unique(return_inverse=True)

    def attend(q, k, v):
        q = runtime.to_head_shards(plan, q, 2, 1)
        k, v = (runtime.to_head_shards(plan, x, -2, 1, query_heads=heads) for x in (k, v))
        assert (q.shape[1:3], k.shape[1:3]) == ((len(own), length), (len(needed), length))
        # The sum keeps a rank without heads in the backward of each exchange.
        out = F.scaled_dot_product_attention(q, k[:, pairing], v[:, pairing], is_causal=True) if len(own) else q + k + v
        return runtime.to_token_shards(plan, out, 2, 1, heads=heads)

    compare(plan, attend, dense_mask([[length]], length), heads=(heads, kv_heads, kv_heads))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("cp", "length", "heads", "kv_heads"), [(2, 7, 12, 3), (3, 23, 7, 7), (4, 13, 14, 2), (4, 3, 4, 1), (4, 9, 2, 2)]
)
def test_a_callers_kernel_matches_one_process(ranks, cp, length, heads, kv_heads, layout):
    ranks(cp).run(own_kernel, layout, length, heads, kv_heads)


def round_trip(shape, dim, head_dim):
    plan, whole = plan_for("ulysses", shape[dim]), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    tokens = runtime.shard(plan, whole, dim)
    heads = runtime.to_head_shards(plan, tokens, dim, head_dim)
    assert torch.equal(heads, whole.tensor_split(3, head_dim)[dist.get_rank()])
    assert torch.equal(runtime.to_token_shards(plan, heads, dim, head_dim, heads=shape[head_dim]), tokens)


@pytest.mark.parametrize(
    ("shape", "dim", "head_dim"), [((10, 3, 5, 7), 0, 2), ((3, 10, 5, 7), 1, 2), ((10, 5, 7), 0, 1), ((5, 10), 1, 0)]
)
def test_any_order_of_dims_goes_there_and_back(ranks, shape, dim, head_dim):
    ranks(3).run(round_trip, shape, dim, head_dim)
