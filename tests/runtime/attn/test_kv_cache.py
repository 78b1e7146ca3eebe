"""`runtime.KVCache`, with which a hand-written model generates."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import runtime
from tests.support.families import noise, plan_of
from tests.support.models import assert_close
from tests.support.oracle import dense_attention, dense_mask

SINKS = torch.tensor([-2.0, 0.0, 1.0, 3.0], dtype=torch.float64)


class Alibi(nn.Module):
    def forward(self, queries, keys):
        return -torch.arange(1, 5, dtype=torch.float64)[:, None, None] / 8 * (queries[:, None] - keys)


def operands(length):
    return [noise(2, heads, length, dim, seed=heads + dim).double() for heads, dim in ((4, 8), (2, 8), (2, 6))]


def prompt_plan(prompt, **layer):
    rows = {"documents": [[prompt], [prompt - 2]], "padding": "left"}
    rows |= {"prefix": 3} if layer.get("mask") == "prefix_lm" else {}
    return plan_of(sequences={"text": rows}, attention={"decoder": layer})


def decoded(prompt, steps, layer, features):
    plan, total = prompt_plan(prompt, **layer), prompt + sum(steps)
    q, k, v = operands(total)
    visible = dense_mask([[total], [total - 2]], total, padding="left", prefix=3, **layer)
    options = {"scale": 0.6, "sinks": SINKS, "softcap": 1.5} if "scores" in features else {}
    dense = {"bias": Alibi()(torch.arange(total), torch.arange(total))[None]} if "bias" in features else {}
    dense |= {"mask": noise(2, 1, total, total) > 0.5} if "mask" in features else {}
    want = dense_attention(q, k, v, visible & dense.get("mask", True), bias=dense.get("bias"), **options)
    cache = runtime.KVCache(plan, *(runtime.shard(plan, x[:, :, :prompt], 2) for x in (k, v)))
    for step in steps:
        new = slice(cache.length, cache.length + step)
        given = {name: x[:, :, new, : new.stop] for name, x in dense.items()}
        given |= {"bias": Alibi()} if "module" in features else {}
        out = cache.attend(q[:, :, new], k[:, :, new], v[:, :, new], **options, **given)
        assert_close(out, want[:, :, new], 1e-9)
    assert cache.length == total
    return cache.keys.shape[2], out.tolist()


@pytest.mark.parametrize(
    ("prompt", "steps", "layer", "features"),
    [
        (3, [1, 1, 5], {}, ""),
        (21, [1, 3, 1], {}, "scores bias mask"),
        (21, [1, 3, 1], {"mask": "prefix_lm"}, "bias module"),
        (21, [1, 7, 1, 1], {"window": 5}, "scores"),
        (21, [1, 7, 1, 1], {"chunk": 6}, ""),
        (21, [1, 1100, 1], {"window": 9}, ""),
        (40, [1, 1100, 1], {}, "scores"),
    ],
)
def test_new_tokens_attend_to_every_shard_as_one_process_does(ranks, prompt, steps, layer, features):
    held, outs = zip(*ranks(4).run(decoded, prompt, steps, layer, features), strict=True)
    reach = layer.get("window") or layer.get("chunk")
    assert sum(held) == (reach - 1 if reach else prompt + sum(steps))
    assert max(held) <= (prompt + sum(steps)) / 4 + 2
    assert all(out == outs[0] for out in outs)


def other_order_and_rows():
    plan, (q, k, v), rows = prompt_plan(9, chunk=4), operands(11), torch.tensor([1, 1, 0])
    want = dense_attention(q, k, v, dense_mask([[11], [9]], 11, padding="left", chunk=4))
    q, k, v, want = (x[rows].permute(2, 0, 1, 3) for x in (q, k, v, want))
    cache = runtime.KVCache(plan, *(runtime.shard(plan, x[:9, [2, 0]], 0) for x in (k, v)), order="sbhd")
    cache.select_rows(rows)
    assert_close(cache.attend(q[9:], k[9:], v[9:]), want[9:], 1e-9)


def test_rows_can_be_chosen_again_in_any_order_of_dims(ranks):
    ranks(2).run(other_order_and_rows)


def refusals():
    q, k, v = operands(10)
    for layer, lengths, message in [({"mask": "full"}, 10, "full mask"), ({}, [4, 6], "packed documents")]:
        plan = plan_of(attention={"decoder": layer}).bind({"text": lengths})
        with pytest.raises(ValueError, match=message):
            runtime.KVCache(plan, runtime.shard(plan, k, 2), runtime.shard(plan, v, 2))
    plan = plan.bind({"text": 9})
    with pytest.raises(ValueError, match=r"runtime\.shard first"):
        runtime.KVCache(plan, k[:, :, :9], v[:, :, :9])
    cache = runtime.KVCache(plan, *(runtime.shard(plan, x[:, :, :9], 2) for x in (k, v)))
    new = [x[:, :, 9:] for x in (q, k, v)]
    with pytest.raises(ValueError, match="Rank 1 has other new tokens"):
        cache.attend(q[:, :, dist.get_rank(), None], *new[1:])
    with pytest.raises(ValueError, match="the cache has 2 rows"):
        cache.attend(*(x[:1] for x in new))
    with pytest.raises(ValueError, match="no gradient"):
        cache.attend(new[0].clone().requires_grad_(), *new[1:])
    with pytest.raises(ValueError, match="rows from 0 to 1"):
        cache.select_rows(torch.tensor([2]))
    assert_close(cache.attend(*new), dense_attention(q, k, v, dense_mask([[10]], 10))[:, :, 9:], 1e-9)


def test_bad_calls_are_refused_on_every_rank_and_leave_the_cache_as_it_was(ranks):
    ranks(2).run(refusals)
