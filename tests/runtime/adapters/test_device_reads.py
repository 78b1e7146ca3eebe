"""A training step reads the device once at most, and never when the batch's integers are on the host."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from runtime.base import process_groups
from runtime.base.readback import read_back
from tests.support.device_reads import DeviceReads, meta_as_device
from tests.support.models import restarting_positions, tiny, token_ids


def reads_of_a_step(on_device, reduction):
    plan = planner.compile({"topology": {"cp": 2}, "loss": {"reduction": reduction}})
    model, ids = runtime.apply(plan, tiny().to("meta")), token_ids(2, 37)
    batch = {"input_ids": ids, "labels": ids, "position_ids": restarting_positions([[20, 17], [5, 32]])}
    batch |= {"attention_mask": torch.arange(37) < torch.tensor([[37], [30]]), "num_items_in_batch": torch.tensor(63)}
    counter = DeviceReads()
    batch = {name: counter.on_device(x) if on_device else x for name, x in batch.items()}
    with meta_as_device(), counter:
        model(**batch).loss.backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())
    return len(counter.reads)


@pytest.mark.parametrize("reduction", ["token_mean", "sample_mean"])
@pytest.mark.parametrize(("on_device", "reads"), [(True, 1), (False, 0)])
def test_a_training_step_reads_the_device_at_most_once(ranks, on_device, reads, reduction):
    assert ranks(2).run(reads_of_a_step, on_device, reduction) == [reads, reads]


def disagreement_on_device():
    model, counter = runtime.apply(planner.compile({"topology": {"cp": 2}}), tiny().to("meta")), DeviceReads()
    ids = counter.on_device(token_ids(1, 16, seed=dist.get_rank()))
    with meta_as_device(), counter, pytest.raises(ValueError, match="disagree on input_ids"):
        model(input_ids=ids)
    return len(counter.reads)


def test_the_one_read_is_enough_to_find_that_ranks_disagree(ranks):
    assert ranks(2).run(disagreement_on_device) == [1, 1]


def test_tensors_of_any_dtype_and_stride_come_back_in_one_read():
    ids, counter = token_ids(3, 5), DeviceReads()
    values = {"mask": ids > 9, "ids": ids.T, "ends": ids[0, :3].int(), "count": torch.tensor(2.5), "none": ids[:0]}
    values["column"] = ids[:1, 2]
    with counter:
        copies = read_back({name: counter.on_device(x) for name, x in values.items()} | {"flag": True})
    assert len(counter.reads) == 1
    assert copies.pop("flag") is True
    torch.testing.assert_close(copies, values)


@pytest.mark.parametrize(
    ("job", "groups"),
    [("cuda:nccl", "cpu:gloo,cuda:nccl"), ("npu:hccl", "cpu:gloo,npu:hccl"), ("cpu:gloo,cuda:nccl", None)],
)
def test_groups_get_a_host_backend_where_the_job_has_none(job, groups):
    with patch.object(dist, "get_backend_config", lambda: job):
        assert process_groups._with_gloo() == groups
