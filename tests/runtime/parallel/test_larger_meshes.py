"""A plan on a part of the job's ranks gives the numbers of one device, and talks to no other rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import runtime
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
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
    [("pp", "replicated"), swept("ep", "sharded"), swept("sub-mesh", "replicated"), swept("group", "sharded")],
)
def test_each_part_of_a_mesh_trains_its_own_model(ranks, tmp_path, kind, weights):
    ranks(4).run(train_alone, kind, weights, tmp_path)


class Stage(nn.Module):
    """A part of a Llama, cut as torchtitan does: the model without the modules of the other stage."""

    def __init__(self, index):
        super().__init__()
        self.is_first, whole = index == 0, tiny()
        self.model = whole.model
        del self.model.layers[1 - index]
        self.model.config.num_hidden_layers, self.model.layers[0].self_attn.layer_idx = 1, 0
        if self.is_first:
            self.model.norm = nn.Identity()
        else:
            self.model.embed_tokens, self.lm_head = None, whole.lm_head

    def forward(self, x, position_ids):
        inputs = {"input_ids" if self.is_first else "inputs_embeds": x}
        hidden = self.model(**inputs, position_ids=position_ids, use_cache=False).last_hidden_state
        return hidden if self.is_first else self.lm_head(hidden)


PACKS = [[300, 60, 120], [480], [7, 473], [100, 100, 200, 80]]


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / 1000


def train_in_a_pipeline(schedule_name):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "cp"))
    index, reference = mesh["pp"].get_local_rank(), tiny()
    module = runtime.apply(runtime.with_mesh(plan_of(cp=2), mesh), Stage(index))
    stage = pipelining.PipelineStage(module, index, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = getattr(pipelining, schedule_name)(stage, len(PACKS), summed_loss, scale_grads=False)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (module, reference)]
    for step in range(2):
        ids, places, losses = token_ids(len(PACKS), 480, step), restarting_positions(PACKS), []
        targets = ids.masked_fill(places == 0, -100).roll(-1, 1)
        with computed_pairs() as pairs:
            schedule.step(*[ids][index:], position_ids=places, target=targets if index else None, losses=losses)
        expected = torch.cat(document_losses(reference, ids, PACKS)).sum() / 1000
        expected.backward()
        if index:
            assert_close(sum(losses), expected)
        for name, parameter in module.named_parameters():
            assert_close(parameter.grad, reference.get_parameter(name.replace("layers.0", f"layers.{index}")).grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert 0 < sum(pairs) < 0.6 * 4 * sum(size * (size + 1) / 2 for pack in PACKS for size in pack)


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleGPipe"])
def test_two_stages_train_with_different_packs_in_flight(ranks, schedule):
    ranks(4).run(train_in_a_pipeline, schedule)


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
