"""What one layer launches on the real CUDA path, counted on the meta device."""

from collections import Counter

import numpy as np
import pytest
import torch

import planner
from planner.cost.prediction import predict
from planner.plan import compiled_of

pytest.importorskip("triton")

from benchmarks.attention.cases import log_normal_pack
from benchmarks.lone_rank import lone_rank
from tests.support.determinism import deterministic
from tests.support.live_bytes import LiveBytes
from tests.support.meta_device import launches

pytestmark = pytest.mark.cuda

TOKENS, CP = 32768, 4


def plan_of(strategy, layout, **layer):
    layer = {"heads": 32, "kv_heads": 8, "head_dim": 128} | layer
    topology = {"cp": CP, "strategy": strategy}
    return planner.compile(
        {"topology": topology, "sequences": {"text": {"layout": layout}}, "attention": {"decoder": layer}}
    )


def one_layer(plan, rank):
    """Forward and backward."""
    run = lone_rank(plan, rank, torch.empty(1, 128, dtype=torch.bfloat16, device="meta"))
    with launches() as found:
        run()
    return found


@pytest.mark.parametrize(
    ("strategy", "layout", "documents", "most_launches", "most_bytes"),
    [
        ("direct", "balanced", log_normal_pack(TOKENS, 8, 1.0), 20, 0.7e9),
        ("direct", "balanced", log_normal_pack(TOKENS, 500, 0.5), 20, 0.7e9),
        ("ring", "zigzag", [TOKENS], 50, 3.5e9),
    ],
    ids=["8 documents", "500 documents", "causal ring"],
)
def test_a_layer_takes_few_launches_and_moves_few_bytes(strategy, layout, documents, most_launches, most_bytes):
    plan = plan_of(strategy, layout).bind({"text": documents})
    for rank in range(CP):
        found = one_layer(plan, rank)
        assert 2 < len(found) <= most_launches, Counter(launch.name for launch in found)
        assert sum(launch.moved for launch in found) <= most_bytes


def test_ulysses_packs_or_unpacks_each_transfer_once():
    plan = plan_of("ulysses", "contiguous").bind({"text": log_normal_pack(TOKENS, 500, 0.5)})
    names = Counter(launch.name for launch in one_layer(plan, 1))
    # Of the 12 ends of 6 transfers, those of q, out, dout and dq by head are sent or land in place.
    expected = dict.fromkeys(("forward_kernel", "statistics_kernel", "dq_kernel", "dkv_kernel", "add_kernel"), 1)
    assert names == expected | {"copy_kernel": 7}


def cudnn_shapes(found):
    calls = [launch.arguments for launch in found if launch.name == "_scaled_dot_product_cudnn_attention.default"]
    return {(*((t.shape, t.stride()) for t in call[:3]), *call[6:]) for call in calls}


def test_new_packs_need_no_new_cudnn_plans():
    plan, random, shapes = plan_of("direct", "contiguous"), np.random.default_rng(0), set()
    for _ in range(6):
        long = int(random.integers(100_000, 130_000))
        shapes |= cudnn_shapes(one_layer(plan.bind({"text": [77, long, 131_000 - long]}), 2))
    assert shapes
    assert {size[2] for call in shapes for size, _ in call[:3]} <= {8192, 16384, 32768}


def test_lengths_that_vary_stop_making_cudnn_plans():
    plan, shapes = plan_of("ring", "zigzag"), []
    for length in range(70_001, 70_001 + 12 * 40, 40):
        shapes.append(cudnn_shapes(one_layer(plan.bind({"text": length}), 1)))
    assert any(size[2] % 8192 for call in shapes[0] for size, _ in call[:3])
    assert shapes[-1] == shapes[-2] != set()


def test_a_deterministic_run_keeps_to_our_own_kernels():
    with deterministic():
        found = one_layer(plan_of("ring", "zigzag").bind({"text": TOKENS}), 1)
    assert not cudnn_shapes(found)
    assert Counter(launch.name for launch in found)["forward_kernel"] >= CP


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "allgather", "direct"])
@pytest.mark.parametrize("documents", [[TOKENS], log_normal_pack(TOKENS, 40, 1.0)], ids=["causal", "packed"])
def test_the_cost_model_knows_the_memory_of_the_program(strategy, documents):
    plan = plan_of(strategy, "zigzag").bind({"text": documents})
    with LiveBytes() as live:
        run = lone_rank(plan, 2, torch.empty(1, 128, dtype=torch.bfloat16, device="meta"))
        with launches(keep_arguments=False):
            run()
    # Backward works on head shards there, and a model has freed its own q, k, v and out by then.
    outside = TOKENS // CP * (32 + 8 + 8 + 32) * 128 * 2 * (strategy == "ulysses")
    assert live.peak - outside == pytest.approx(predict(compiled_of(plan), "decoder").memory[2], rel=0.15)
