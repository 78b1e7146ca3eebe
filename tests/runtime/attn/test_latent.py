"""Latent attention sends the latents, and gives the gradients of attention on the expanded keys and values."""

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from planner.explain.export import as_json
from planner.plan import compiled_of
from planner.verify import verify
from runtime.attn.latent import latent_attention
from tests.support.interpreter import Interpreted, needs_interpreter
from tests.support.oracle import dense_attention, dense_mask
from tests.support.spies import computed_pairs, sent_bytes

HEADS, PLAIN, ROPE, VALUE, LATENT = 4, 6, 2, 5, 7
SIZES = {"heads": HEADS, "head_dim": PLAIN + ROPE, "value_dim": VALUE, "latent_dim": LATENT, "rope_dim": ROPE}


def differences(strategy, layout, rows):
    length, generator = sum(rows[0]), torch.Generator().manual_seed(0)
    spec = {"topology": {"cp": dist.get_world_size(), "strategy": strategy}, "dtype": "float64"}
    spec |= {"sequences": {"text": {"documents": rows, "layout": layout}}, "attention": {"decoder": SIZES}}
    plan = planner.compile(spec)
    verify(compiled := compiled_of(plan))
    shapes = [(HEADS, PLAIN + ROPE), (1, LATENT), (1, ROPE), (HEADS, VALUE)]
    *whole, dout = (torch.randn(len(rows), h, length, d, generator=generator).double() for h, d in shapes)
    weight = torch.randn(HEADS * (PLAIN + VALUE), LATENT, generator=generator).double() / 3
    q, latent, rope, weight = leaves = [x.requires_grad_() for x in (*whole, weight)]
    k, v = (latent @ weight.view(HEADS, -1, LATENT).mT).split([PLAIN, VALUE], 3)
    visible = dense_mask(rows, length)
    expected = dense_attention(q, torch.cat([k, rope.expand(-1, HEADS, -1, -1)], 3), v, visible)
    wanted = (expected.detach(), *torch.autograd.grad(expected, leaves, dout))
    with sent_bytes() as forward, computed_pairs() as pairs:
        out = latent_attention(plan, *(runtime.shard(plan, x, 2) for x in whole), weight, name="decoder")
    with sent_bytes() as backward:
        found = torch.autograd.grad(out, leaves, runtime.shard(plan, dout, 2))
    for gradient in found:
        dist.all_reduce(gradient)
    results = zip((runtime.gather(plan, out.detach(), 2), *found), wanted, strict=True)
    stated = as_json(compiled)["attention"]["decoder"]
    assert [sum(forward), sum(backward)] == [
        stated[key][dist.get_rank()] for key in ("sent_bytes", "backward_sent_bytes")
    ]
    error = max(float((ours - theirs).abs().max()) for ours, theirs in results)
    return {"error": error, "pairs": sum(pairs), "visible": HEADS * int(visible.sum())}


def check(pool, *case):
    results = pool.run(differences, *case)
    assert max(result["error"] for result in results) < 1e-9
    assert sum(result["pairs"] for result in results) == results[0]["visible"]


@pytest.mark.parametrize("rows", [((37,),), ((9, 1, 14), (20, 4)), ((2,),)], ids=["causal", "packed", "tiny"])
@pytest.mark.parametrize(
    ("strategy", "layout"),
    [("ring", "zigzag"), ("ring", "contiguous"), ("direct", "balanced"), ("allgather", "zigzag"), ("ulysses", "auto")],
)
def test_every_gradient_is_right_and_the_bytes_are_those_that_explain_states(ranks, strategy, layout, rows):
    check(ranks(3), strategy, layout, rows)


@pytest.mark.sweep
@needs_interpreter
@pytest.mark.parametrize(("strategy", "rows"), [("ring", ((9, 30, 5),)), ("direct", ((21,), (21,))), ("ring", ((2,),))])
def test_it_runs_on_the_triton_kernels(ranks, strategy, rows):
    check(Interpreted(ranks(3)), strategy, "contiguous", rows)


def test_deepseeks_ring_sends_a_seventy_first_of_the_expanded_bytes():
    layer, sent = {"heads": 128, "head_dim": 192, "value_dim": 128}, []
    for latent in ({}, {"latent_dim": 512, "rope_dim": 64}):
        spec = {"topology": {"cp": 8, "strategy": "ring"}, "sequences": {"text": {"length": 65536, "layout": "zigzag"}}}
        plan = planner.compile(spec | {"attention": {"decoder": layer | latent}})
        stated = as_json(compiled_of(plan))["attention"]["decoder"]
        sent.append(sum(stated["sent_bytes"]) + sum(stated["backward_sent_bytes"]))
    assert sent[0] / sent[1] == pytest.approx(40960 / 576)
    assert "from a latent of 512 + 64" in plan.explain()
    assert "expand 1" in plan.explain(rank=0)
