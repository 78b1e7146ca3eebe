"""A rank that dies, stalls or holds another plan gives the others an error, and never a hang."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.plans import small_spec
from tests.support.pool import Pool


def operands(plan, rows=1, dtype=torch.float32):
    tokens = len(runtime.positions(plan))
    return [torch.randn(rows, heads, tokens, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]


def lose_rank_one(fault, direction, report):
    spec = small_spec(length=16, layout="zigzag")
    plan = planner.compile(spec | {"topology": {"cp": 2, "timeout": 4}})
    dist.barrier()
    out = runtime.attention(plan, *operands(plan))
    if dist.get_rank() == 1:
        deadline = time.monotonic() + 60
        while fault == "stalls" and not report.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return os._exit(1) if fault == "dies" else None
    try:
        out.sum().backward() if direction == "backward" else runtime.attention(plan, *operands(plan))
    except RuntimeError as error:
        report.write_text(str(error))
    return None


@pytest.mark.sweep
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_the_survivor_names_the_step_and_the_peer(tmp_path, fault, direction):
    pool = Pool(2, tmp_path)
    try:
        pool.run(lose_rank_one, fault, direction, tmp_path / "report")
    except pytest.fail.Exception:
        assert fault == "dies"
    finally:
        pool.close()
    assert (tmp_path / "report").read_text().startswith("Step 'ring 1' on rank 0 lost rank 1")


def unlike_first_use(fault):
    odd = dist.get_rank() == 1
    good = planner.compile(small_spec(3, length=18, layout="zigzag"))
    plan = good.bind({"text": [6, 12]}) if odd and fault == "the documents" else good
    plan = planner.compile(small_spec(3, "ulysses", length=18)) if odd and fault == "the plan" else plan
    q, k, v = operands(plan, 1 + (odd and fault == "the rows"), torch.float64 if odd and fault == "the dtype" else None)
    with pytest.raises(ValueError, match=r"(?i)rank 1") as caught:
        runtime.attention(plan, q[:, :, 1:] if odd and fault == "5 tokens" else q, k, v)
    assert runtime.attention(good, *operands(good)).shape == (1, 4, 6, 8)
    return str(caught.value)


@pytest.mark.parametrize("fault", ["the plan", "the documents", "the rows", "the dtype", "5 tokens"])
def test_bare_attention_compares_a_plan_at_its_first_use(ranks, fault):
    assert all(fault in message for message in ranks(3).run(unlike_first_use, fault))
