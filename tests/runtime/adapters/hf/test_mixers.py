"""Hybrid, latent and sparse models are split in every layer, and match one process."""

import copy
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import runtime
from benchmarks.model_sweep.compare import NoFloat32
from planner.explain.export import as_json
from planner.plan import compiled_of
from runtime.adapters.hf.mixers import SPLIT_FILES
from runtime.mixers.rank_pieces import RankPieces
from tests.support.families import assert_same_step, plan_of, twins
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.observer import Trusted
from tests.support.spies import sent_bytes

MIXERS = [{"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}.get(name, name) for name in SPLIT_FILES]
SPARSE = ["deepseek_v32", "glm_moe_dsa"]
COMMON = ["qwen3_5_text", "nemotron_h", "deepseek_v32"]
# With documents shorter than a convolution, and ranks that hold none of a document.
ROWS = [[2, 1, 23, 3, 8], [30, 7]]


def linear_work(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch, use_cache=False)
    counts = counter.get_flop_counts()["Global"]
    return sum(flops for op, flops in counts.items() if str(op) in ("aten.mm", "aten.addmm"))


def packed_step(model, reference, rows):
    ids = token_ids(len(rows), sum(rows[0]))
    packing = {"position_ids": restarting_positions(rows)}
    loss, expected = model(input_ids=ids, labels=ids, **packing).loss, torch.cat(document_losses(reference, ids, rows))
    assert_close(loss, expected.mean())
    loss.backward()
    expected.mean().backward()
    assert_same_gradients(model, reference)


def two_token_step(family, plan):
    """In float64: two targets give gradients above 10, which the stock float32 scan itself misses by 2e-4."""
    model, reference = runtime.apply(plan, tiny(family).double()), tiny(family).double()
    ids = token_ids(2, 37)[:, :2]
    model.gradient_checkpointing_enable()
    with NoFloat32():
        assert_same_step(model, reference, {"input_ids": ids, "labels": ids, "use_cache": False})


def steps(family, layout):
    plan = plan_of(sequences={"text": {"layout": layout}})
    model, reference = twins(family, plan=plan)
    ids, mask = token_ids(2, 37), (torch.arange(37) >= torch.tensor([[0], [9]])).long()
    assert_same_step(model, reference, {"input_ids": ids, "labels": ids, "use_cache": False})
    labels = ids.masked_fill(torch.arange(37) <= torch.tensor([[0], [9]]), -100)
    assert_same_step(model, reference, {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False})
    model.gradient_checkpointing_enable()
    packed_step(model, reference, ROWS)
    two_token_step(family, plan)
    return linear_work(model, {"input_ids": ids}), linear_work(reference, {"input_ids": ids})


def check(pool, family, layout):
    work, alone = zip(*pool.run(steps, family, layout), strict=True)
    assert sum(work) <= 1.1 * alone[0]
    assert max(work) <= 1.25 * alone[0] / pool.size


@pytest.mark.parametrize("family", COMMON)
def test_every_gradient_is_right_and_the_linear_layers_are_split(ranks, family):
    check(ranks(3), family, "zigzag")


PLACEMENTS = [(2, "contiguous"), (3, "balanced"), (4, "per_document")]


# The sweep takes each family at one of the sizes, in turn.
@pytest.mark.parametrize(
    ("family", "cp", "layout"),
    [
        pytest.param(family, *placement, marks=pytest.mark.sweep if index % 3 == turn else pytest.mark.slow)
        for index, family in enumerate(MIXERS + SPARSE)
        for turn, placement in enumerate(PLACEMENTS)
    ],
)
def test_every_family(ranks, family, cp, layout):
    check(ranks(cp), family, layout)


def without_states(family):
    fetch, ids = RankPieces.fetch, token_ids(1, 24)

    def lose_states(pieces, route, x):
        return fetch(pieces, route, x) * (x.ndim == 3)

    model, reference = twins(family)
    with patch.object(RankPieces, "fetch", lose_states), pytest.raises(AssertionError):
        assert_same_step(model, reference, {"input_ids": ids, "labels": ids})
    return True


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", pytest.param("kimi_linear", marks=pytest.mark.sweep)])
def test_that_comparison_fails_when_no_state_is_passed(ranks, family):
    assert all(ranks(3).run(without_states, family))


def with_a_fused_kernel():
    """On a GPU, mamba_ssm runs the convolution and the scan in one call, on whatever tokens it is given."""
    (model, reference), ids = twins("nemotron_h"), token_ids(1, 24)
    file = sys.modules[type(reference).__module__]
    expected = reference(input_ids=ids, labels=ids).loss
    with patch.object(file, "mamba2_split_conv1d_scan_combined", Trusted(lambda x, *args, **kwargs: x[..., :32] * 0)):
        assert_close(model(input_ids=ids, labels=ids).loss, expected)
        return float(reference(input_ids=ids, labels=ids, use_cache=False).loss - expected)


def test_a_fused_call_does_not_skip_the_exchange(ranks):
    assert all(abs(difference) > 1e-3 for difference in ranks(2).run(with_a_fused_kernel))


def with_a_patched_mixer():
    (model, reference), calls = twins("lfm2"), []
    for each in (model, reference):
        mixer = each.model.layers[0].conv
        mixer.forward = lambda x=None, *, hidden_states=None, forward=mixer.forward, **kwargs: (
            calls.append(hidden_states.shape[1]) or forward(hidden_states, **kwargs).cumsum(1)
        )
    packed_step(model, reference, [[9, 12]])
    return calls[:2]


def test_a_patched_mixer_runs_on_whole_documents(ranks):
    assert ranks(2).run(with_a_patched_mixer) == [[9, 12]] * 2


def generated(family):
    model, reference = (each.eval() for each in twins(family))
    ids, mask = token_ids(2, 19), (torch.arange(19) >= torch.tensor([[0], [4]])).long()
    for options in ({}, {"num_beams": 2}):
        options |= {"attention_mask": mask, "max_new_tokens": 5, "pad_token_id": 0, "do_sample": False}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        ours, theirs = model.generate(ids, **options), reference.generate(ids, **options)
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours.cache.layers[0].keys.shape[2]


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_generation_keeps_the_states(ranks, family):
    assert sum(ranks(2).run(generated, family)) == 19 + 4


def latents_in_rounds():
    plan, ids = (
        plan_of(memory={"head_rounds": 3, "checkpoint": "layers"}, topology={"keep_attention": True}),
        token_ids(2, 21),
    )
    return assert_same_step(*twins("deepseek_v3", plan=plan), {"input_ids": ids, "labels": ids})[0].loss.item()


def test_latents_travel_for_each_round_of_heads(ranks):
    assert len(set(ranks(2).run(latents_in_rounds))) == 1


def bytes_of_a_forward(family, length):
    plan = plan_of(dtype="float32", sequences={"text": {"layout": "zigzag"}}, topology={"strategy": "ring"})
    model, ids = runtime.apply(plan, tiny(family)), token_ids(1, length)
    with sent_bytes() as sent:
        model(input_ids=ids, labels=ids)
    compiled = compiled_of(plan).with_config(model.config.to_dict()).bind({"text": length}, {})
    stated, entries = as_json(compiled), {"attention": compiled.spec.attention, "mixers": compiled.spec.mixers}
    layers = [(stated[section][name], each.layers) for section, own in entries.items() for name, each in own.items()]
    return sum(sent), sum(count * layer["sent_bytes"][dist.get_rank()] for layer, count in layers)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text", "nemotron_h", "lfm2", "deepseek_v4", *SPARSE])
def test_the_bytes_that_explain_states_are_those_sent(ranks, family):
    for sent, stated in ranks(3).run(bytes_of_a_forward, family, 41):
        assert sent == stated > 0


def with_lora_on_the_latents():
    peft, ids = pytest.importorskip("peft"), token_ids(1, 21)
    reference = peft.get_peft_model(
        tiny("deepseek_v3"), peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    )
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    with pytest.warns(UserWarning, match="travel in place of the much smaller latents"):
        return assert_same_step(model, reference, {"input_ids": ids, "labels": ids})[0].loss.item()


@pytest.mark.sweep
def test_an_adapter_on_the_up_projection_makes_the_keys_travel(ranks):
    assert len(set(ranks(2).run(with_lora_on_the_latents))) == 1
