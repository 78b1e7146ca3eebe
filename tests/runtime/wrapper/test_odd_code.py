"""Writes, odd operands and odd batches in a wrapped model have their one-device meaning."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.bias import causal_upper_left

import runtime
from runtime.sharded_tensor.placement import Placement
from runtime.wrapper.sdpa import AttnMask
from tests.support.families import assert_same_step, plan_of, twins
from tests.support.models import assert_close, tiny, token_ids
from tests.support.spies import computed_pairs

IDS = token_ids(2, 37)
BATCH = {"input_ids": IDS, "labels": IDS}


def through_a_collective(y, group):
    received = torch.zeros_like(y).detach()
    dist.all_to_all_single(received, y.detach().contiguous(), group=group)
    return y + received


def through_data(y, group):
    plain = torch.zeros(y.shape)
    plain.data = y.data
    y.data.clamp_(-0.5, 0.5)
    return y + plain.sum(-1, keepdim=True).sign() * 0 + 1


def with_out(y, group):
    out = torch.empty_like(y).detach()
    torch.matmul(y.detach(), torch.eye(32).flip(0), out=out)
    return y + out


def as_heads(y):
    return y.unflatten(2, (4, 8)).transpose(1, 2)


CODE = {
    "all_to_all_single": through_a_collective,
    "baddbmm_": lambda y, _: torch.zeros_like(y).baddbmm_(
        F.pad(y, (0, 0, 3, 0))[:, :-3], torch.eye(32).expand(2, -1, -1)
    ),
    ".data": through_data,
    "out=": with_out,
    "int16": lambda y, _: y + (y > 0).sum(1, dtype=torch.int16)[:, None] / 37,
    "a maximum over tokens": lambda y, _: y / y.abs().amax() + y.amin(1, keepdim=True),
    "causal_upper_left": lambda y, _: (
        F.scaled_dot_product_attention(*[as_heads(y)] * 3, causal_upper_left(37, 37)).transpose(1, 2).flatten(2)
    ),
}


def in_a_hook(name):
    group, _ = dist.new_subgroups(1)
    models = twins("llama")
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, y: CODE[name](y * 1, group))
    assert_same_step(*models, BATCH)


@pytest.mark.parametrize("name", CODE)
def test_code_on_a_shard_is_as_on_one_device(ranks, name):
    ranks(2).run(in_a_hook, name)


def written_through_numpy(write):
    model, _ = twins("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, y: WRITES[write](y.detach()) and None)
    with pytest.raises(ValueError, match=r"read-only|shard"):
        model(**BATCH)


WRITES = {
    "in place": lambda y: y.numpy().fill(0),
    "from_numpy": lambda y: torch.from_numpy(y.numpy()).zero_().numel(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_numpy_is_refused(ranks, write):
    ranks(2).run(written_through_numpy, write)


def test_a_steep_bias_hides_no_key():
    bias = -0.5 * torch.arange(20480.0).flip(0).view(1, 1, 1, -1)
    bias[..., 5] = torch.finfo(torch.float32).min
    assert (~AttnMask.read(bias).visible).flatten().nonzero().tolist() == [[5]]


def placements_after_each_step():
    def sorted_by_value(module, args, y):
        order = y.flatten(0, 1)[:, 0].argsort()
        return (y.flatten(0, 1)[order] + y.flatten(0, 1)).view_as(y)

    model, counts = runtime.apply(plan_of(), tiny()), []
    model.model.layers[0].mlp.register_forward_hook(sorted_by_value)
    for seed in range(5):
        model(input_ids=token_ids(2, 37, seed), labels=IDS).loss.backward()
        gc.collect()
        counts.append(sum(type(each) is Placement for each in gc.get_objects()))
    return counts


def test_placements_that_follow_the_data_are_not_kept(ranks):
    for counts in ranks(2).run(placements_after_each_step):
        assert counts[4] <= counts[1]


def on_sdpa(family):
    model, reference = twins(family)
    reference.set_attn_implementation("sdpa")
    return model, reference


def with_holes(family):
    """The pairs that are computed with and without targets at the padding."""
    mask = torch.ones_like(IDS)
    mask[0, :4] = mask[0, 11] = mask[1, 20:22] = mask[1, 30:] = 0
    found = []
    for labels in (IDS, IDS.masked_fill(mask == 0, -100), IDS.masked_fill(mask.roll(1, 1) * mask == 0, -100)):
        with computed_pairs() as pairs:
            assert_same_step(*on_sdpa(family), {"input_ids": IDS, "attention_mask": mask, "labels": labels})
        found.append(sum(pairs))
    return found


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_a_masked_position_that_has_a_target_predicts_it(ranks, family):
    every, some, none = map(sum, zip(*ranks(2).run(with_holes, family), strict=True))
    assert none < every
    assert none <= some <= every


def with_repeated_positions():
    batch = BATCH | {"position_ids": (torch.arange(37) // 2).expand(2, -1), "attention_mask": torch.ones_like(IDS)}
    assert_same_step(*on_sdpa("llama"), batch)


def test_positions_that_repeat_under_a_mask_are_no_documents(ranks):
    ranks(2).run(with_repeated_positions)


def failing_in_backward():
    def fail(gradient):
        if dist.get_rank() == 1:
            raise KeyError("no such expert")

    model, reference = twins("llama")
    loss = model(**BATCH).loss
    loss.grad_fn.register_prehook(fail)
    with pytest.raises(KeyError, match="no such expert"):
        (2 * loss).backward()
    model.zero_grad()
    assert_close(*(each.loss for each in assert_same_step(model, reference, BATCH)))


def test_all_ranks_name_the_cause_of_a_failed_backward(ranks):
    ranks(2).run(failing_in_backward)
