"""A rank that dies, stalls or holds another plan gives the others an error, and never a hang."""

import os
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from runtime.comm.transport import Group
from tests.support.launch import torchrun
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


EXITING = """
import os, sys, time
import torch.distributed as dist
import planner, runtime

runtime.mesh(planner.compile({"topology": {"cp": 2}}))
dist.barrier()
dist.get_backend_config = lambda group=None: "cpu:gloo,cuda:nccl"
destroy = dist.destroy_process_group
dist.destroy_process_group = lambda: (print("destroyed", flush=True), destroy())
if dist.get_rank() == 0 and sys.argv[1] != "clean":
    time.sleep(300)
if sys.argv[1] == "error":
    raise KeyError
sys.exit(sys.argv[1] == "exit")
"""


@pytest.mark.sweep
@pytest.mark.parametrize("ending", ["clean", "error", "exit"])
def test_only_a_clean_run_waits_for_nccl_to_shut_down(tmp_path, ending):
    (script := tmp_path / "train.py").write_text(EXITING)
    if ending == "clean":
        assert torchrun(script, ending).count("destroyed") == 2
    else:
        with pytest.raises(AssertionError, match="exitcode") as caught:
            torchrun(script, ending)
        assert "destroyed" not in str(caught.value)


def first_transfer_on(devices):
    group = Group((0, 1, 2), dist.get_rank(), dist.group.WORLD)
    with patch.object(dist, "get_backend_config", lambda group=None: "cpu:gloo,xpu:xccl"):
        try:
            group._begin("all-reduce", torch.device("xpu", devices[dist.get_rank()]))
        except ValueError as error:
            return str(error)
    return None


def test_ranks_on_one_device_all_hear_how_to_choose_their_own(ranks):
    assert ranks(3).run(first_transfer_on, [0, 1, 2]) == [None] * 3
    for message in ranks(3).run(first_transfer_on, [0, 1, 0]):
        assert message.startswith("Ranks 0, 2 share a device")
        assert "model.cuda()" in message
