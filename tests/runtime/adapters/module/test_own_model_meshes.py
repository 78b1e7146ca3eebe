"""Hand-written models under tensor parallelism and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import runtime
from tests.support.models import assert_same_gradients
from tests.support.own_model import SPEC, TENSORS, Model, compare, made
from tests.support.spies import computed_pairs
from tests.support.stack import held_share, own_rows, plan_of


def cut(plan, model):
    for block in model.blocks:
        parallelize_module(block, runtime.mesh(plan)["tp"], {"qkv": ColwiseParallel(), "out": RowwiseParallel()})


def fused_qkv(way):
    model, reference, x = made()
    if way == "by hand":
        plan = plan_of(SPEC, cp=2, tp=2).bind({"text": 11})
        cut(plan, model)
        runtime.average_gradients(plan, model)
        for block in model.blocks:
            block.attend = lambda *qkv: runtime.attention(plan, *qkv)
    else:
        plan = plan_of(SPEC | TENSORS, cp=2, tp=2, weights=way)
        with pytest.raises(ValueError, match="Call parallelize_module"):
            runtime.apply(plan, model)
        cut(plan, model)
        runtime.apply(plan, model)
    with computed_pairs() as pairs:
        got = runtime.gather(plan, model(runtime.shard(plan, x, 1)), 1) if way == "by hand" else model(x)
    compare(model, reference, got, reference(x))
    assert held_share(model) < 0.8
    return sum(pairs)


@pytest.mark.parametrize("way", ["by hand", "replicated", "sharded"])
def test_a_fused_qkv_projection_under_tp_matches_one_process(ranks, way):
    pairs = ranks(4).run(fused_qkv, way)
    assert sum(pairs) == 2 * 2 * 4 * 66
    assert max(pairs) < 0.3 * sum(pairs)


def replicas_apart():
    model, reference, x = made()
    weights, replica = model.state_dict(), dist.get_rank() // 2
    with torch.device("meta"):
        model = Model().double()
    runtime.apply(plan_of(SPEC | TENSORS, cp=2, weights="sharded"), model).to_empty(device="cpu")
    model.load_state_dict(weights)
    with pytest.raises(ValueError, match=r"they call blocks\.0 and blocks\.1"):
        model(x, blocks=(replica,))
    model(own_rows(x, 2), expert=replica).sin().sum().backward()
    (sum(reference(x[row, None], expert=row).sin().sum() for row in range(2)) / 2).backward()
    assert_same_gradients(model, reference, 1e-9)
    for each in (model, reference):
        each.zero_grad()
    with model.no_sync():
        model(x, expert=1, blocks=[0]).sum().backward()
    for each in (model, reference):
        for _ in range(2):
            each(x, expert=0).sum().backward()
    reference(x, expert=1, blocks=[0]).sum().backward()
    assert_same_gradients(model, reference, 1e-9)
    assert model.blocks[1].experts[1].weight.grad is None
    return held_share(model)


def test_sharded_replicas_may_use_other_parameters_but_not_other_layers(ranks):
    assert max(ranks(4).run(replicas_apart)) < 0.27
