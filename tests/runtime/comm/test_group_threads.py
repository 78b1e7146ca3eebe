"""The threads of seqplan's gloo groups wait their turn, and the user's threads stay as they were."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from runtime.base.process_groups import gloo_batch_scheduling
from tests.support.attention_cases import Case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the batch policy is Linux's")


def policies():
    return {int(task.name): os.sched_getscheduler(int(task.name)) for task in Path("/proc/self/task").iterdir()}


def may_change_policy():
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:
        return False
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return True


def new_threads(timeout):
    """A timeout that no other test has makes new groups."""
    plan, before = planner.compile(Case(topology={"timeout": timeout}).spec()), policies()
    whole = torch.arange(16)
    assert torch.equal(runtime.gather(plan, runtime.shard(plan, whole, 0), 0), whole)
    after = policies()
    assert all(after[thread] == policy for thread, policy in before.items() if thread in after)
    return {policy for thread, policy in after.items() if thread not in before}


def under_a_chosen_policy():
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        return new_threads(212)
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def where_it_is_forbidden():
    with patch.object(os, "sched_setscheduler", side_effect=PermissionError):
        return new_threads(213)


def beside_nccl():
    with patch.object(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl"), gloo_batch_scheduling():
        return os.sched_getscheduler(0)


def after_a_failure():
    with pytest.raises(OSError, match="no peer"), gloo_batch_scheduling():
        raise OSError("no peer")
    return os.sched_getscheduler(0)


@pytest.fixture
def pool(ranks):
    if not may_change_policy():
        pytest.skip("this sandbox has one scheduling policy")
    return ranks(2)


def test_only_the_new_threads_are_batch_threads(pool):
    assert pool.run(new_threads, 211) == [{os.SCHED_BATCH}] * 2


def test_a_policy_that_the_user_chose_stays(pool):
    assert pool.run(under_a_chosen_policy) == [{os.SCHED_BATCH}] * 2


def test_groups_work_where_the_policy_cannot_be_changed(pool):
    assert pool.run(where_it_is_forbidden) == [{os.SCHED_OTHER}] * 2


@pytest.mark.parametrize("situation", [beside_nccl, after_a_failure])
def test_the_policy_stays_normal(pool, situation):
    assert pool.run(situation) == [os.SCHED_OTHER] * 2
