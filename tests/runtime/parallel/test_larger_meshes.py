"""A plan on a part of the job's ranks gives the numbers of one device, and talks to no other rank."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import runtime
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids
from tests.support.spies import computed_pairs
from tests.support.stack import assert_same_weights, held_share, plan_of, swept


def train_alone(kind, weights, folder):
    """Each part has its own weights, batch and number of steps, so any message between two parts would show."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "ep") if kind == "ep" else ("pp", "cp"))
    part = mesh["ep" if kind == "ep" else "pp"].get_local_rank()
    given = {"sub-mesh": mesh["cp"], "group": mesh["cp"].get_group()}.get(kind, mesh)
    for turn in range(1 + part):
        plan = runtime.with_mesh(plan_of(cp=2, weights=weights), given)
        model, reference = runtime.apply(plan, tiny(seed=part)), tiny(seed=part)
        ids = token_ids(1, 13 + part, seed=turn)
        with computed_pairs() as pairs:
            loss, expected = (each(input_ids=ids, labels=ids).loss for each in (model, reference))
        assert_close(loss, expected)
        (loss + expected).backward()
        assert_same_gradients(model, reference)
        assert 0 < sum(pairs) < 0.7 * 2 * 4 * (13 + part) * (14 + part) / 2
    if weights == "sharded":
        assert held_share(model) < 0.55
        model.save_pretrained(folder / str(part))
        assert_same_weights(
            transformers.AutoModelForCausalLM.from_pretrained(folder / str(part)).state_dict(), reference
        )
    # The ranks have made unequal numbers of groups, which must not upset the job's later ones.
    total = torch.ones(())
    dist.all_reduce(total, group=dist.new_group())
    assert total == 4


@pytest.mark.parametrize(
    ("kind", "weights"),
    [("pp", "replicated"), swept("ep", "sharded"), swept("sub-mesh", "replicated"), ("group", "sharded")],
)
def test_each_part_of_a_mesh_trains_its_own_model(ranks, tmp_path, kind, weights):
    ranks(4).run(train_alone, kind, weights, tmp_path)


def refusals():
    plan = plan_of(cp=2)
    with pytest.raises(ValueError, match=r"topology\.cp is 2, but the mesh has 4"):
        runtime.with_mesh(plan, dist.group.WORLD)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "cp"))
    with pytest.raises(ValueError, match=r"topology\.dp is 2, but the mesh has 1"):
        runtime.with_mesh(plan_of(cp=2, dp=2), mesh)
    group, pair = dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1], mesh_dim_names=("cp",))
    if dist.get_rank() > 1:
        with pytest.raises(ValueError, match="a ProcessGroup that holds this rank"):
            runtime.with_mesh(plan, group)
        with pytest.raises(ValueError, match="is not in the mesh"):
            runtime.with_mesh(plan, pair)


def test_a_mesh_that_does_not_fit_is_refused(ranks):
    ranks(4).run(refusals)
