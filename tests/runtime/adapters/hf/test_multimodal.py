"""Each multimodal family gives the numbers of one process, while its towers and its decoder see only their shares."""

import copy
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

import runtime
from tests.support import stack
from tests.support.families import assert_same_step, plan_of
from tests.support.models import assert_close, assert_same_gradients
from tests.support.multimodal import (
    IMAGE,
    MULTIMODAL,
    OMNI,
    QWENS,
    batch_of_rows,
    one_large,
    tiny_multimodal,
    usual_rows,
)
from tests.support.observer import Observer
from tests.support.spies import sent_bytes

# One family for each way of packing a tower.
KINDS = ("qwen3_vl", "llava", "gemma3", "idefics3", "qwen2_audio", OMNI)


def towers_of(family):
    return {"qwen2_audio": ("audio",), OMNI: ("vision", "audio")}.get(family, ("vision",))


def twins(family, plan=None, **changes):
    reference = tiny_multimodal(family, **changes)
    return runtime.apply(plan or plan_of(), copy.deepcopy(reference)), reference


def watch_layers(model):
    """A dict that gets, for each sequence, the tokens that reach each of its layers' attention, over all rows."""
    seen = defaultdict(list)
    for name, module in model.named_modules():
        if name.endswith(("attn.o_proj", "attn.out_proj", "attn.proj")):
            sequence = "audio" if "audio" in name else "vision" if ".vis" in name else "text"
            module.register_forward_pre_hook(
                Observer(lambda _, x, own=seen[sequence]: own.append(x[0].shape[:-1].numel()))
            )
    return seen


def step(family, rows, **spec):
    """The tokens of each sequence on this rank, and in one process."""
    model, reference = twins(family, plan_of(**spec))
    ours, theirs = watch_layers(model), watch_layers(reference)
    assert_same_step(model, reference, batch_of_rows(family, rows))
    assert all(len(set(counts)) <= 1 for counts in ours.values())
    # One process runs the images and the videos through the same layers in turn.
    runs = {name: own[:: len(ours[name]) + (family == "llava")] for name, own in theirs.items() if own}
    return {name: (ours[name][0], sum(own)) for name, own in runs.items()}


def usual_steps(families, tower=None, **spec):
    sequences = {family: {"sequences": dict.fromkeys(towers_of(family), tower)} if tower else {} for family in families}
    return {family: step(family, usual_rows(family), **sequences[family], **spec) for family in families}


def shares(results, family, sequence):
    """Each rank's tokens, and all of them. Qwen2-Audio's tower leaves out the padding that one process computes."""
    held, whole = zip(*(result[family][sequence] for result in results), strict=True)
    return list(held), 31 if (family, sequence) == ("qwen2_audio", "audio") else whole[0]


@pytest.mark.parametrize("cp", [pytest.param(2, marks=pytest.mark.sweep), 3, pytest.param(4, marks=pytest.mark.sweep)])
def test_family_matches_one_process_on_even_shares(ranks, cp):
    results = ranks(cp).run(usual_steps, MULTIMODAL)
    for family in MULTIMODAL:
        for sequence in ("text", *towers_of(family)):
            held, whole = shares(results, family, sequence)
            assert sum(held) == whole
            assert max(held) <= whole / cp + 4, (family, sequence)


@pytest.mark.sweep
@pytest.mark.parametrize("tower", [1, 2])
def test_teams_of_a_smaller_cp_take_different_documents(ranks, tower):
    results = ranks(4).run(usual_steps, MULTIMODAL, {"cp": tower, "layout": "contiguous"})
    # A rank with no document has one filler token.
    assert shares(results, "llava", "vision")[0] == {1: [17, 17, 17, 1], 2: [17, 17, 9, 8]}[tower]
    assert shares(results, "qwen2_5_vl", "vision")[0] == {1: [60, 8, 8, 8], 2: [30, 30, 12, 12]}[tower]
    for family in MULTIMODAL:
        for sequence in towers_of(family):
            held, whole = shares(results, family, sequence)
            assert whole <= sum(held) <= whole + 3
            assert max(held) < whole


def under_each_topology(cases):
    for family, tower, strategy in cases:
        kinds = ["vision", *["vision_window"] * (family == "qwen2_5_vl")]
        attention = {kind: {"strategy": strategy} for kind in kinds}
        held, whole = step(family, usual_rows(family), sequences={"vision": tower}, attention=attention)["vision"]
        assert held < whole


@pytest.mark.sweep
def test_tower_takes_any_layout_and_strategy(ranks):
    cases = [
        ("qwen2_5_vl", {"layout": "contiguous"}, "ulysses"),
        ("qwen2_5_vl", {"layout": "per_document"}, "ring"),
        ("qwen2_5_vl", {"layout": "per_document", "ulysses": 2}, "hybrid"),
        ("qwen2_5_vl", {"layout": "balanced"}, "direct"),
        ("idefics3", {"layout": "zigzag"}, "allgather"),
        ("idefics3", {"cp": 2}, "ulysses"),
        ("qwen2_5_vl", {"cp": 2, "layout": "balanced"}, "direct"),
    ]
    ranks(4).run(under_each_topology, cases)


def lone_and_absent(families):
    for family in families:
        for sequence, (held, whole) in step(family, one_large(family)).items():
            assert held <= whole / 3 + 2, (family, sequence)
        assert list(step(family, [[7], [2]])) == ["text"]


@pytest.mark.sweep
def test_one_image_is_split_and_none_leaves_the_tower_without_gradients(ranks):
    ranks(3).run(lone_and_absent, KINDS)


def replica_without_media(families):
    for family in families:
        rows = [usual_rows(family)[0], [9]]
        model, reference = twins(family, plan_of(2))
        own = batch_of_rows(family, rows, only=[dist.get_rank() // 2])
        assert_same_step(model, reference, own, batch_of_rows(family, rows))


@pytest.mark.sweep
def test_replica_with_text_alone_beside_one_with_images(ranks):
    ranks(4).run(replica_without_media, ("llava", "qwen3_vl", OMNI))


def sharded_weights(cases):
    for family, weights in cases:
        rows, plan = [usual_rows(family)[0], [9]], plan_of(2, topology={"weights": weights})
        model, reference = twins(family, plan)
        if weights == "external":
            layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
            for module in (*layers, model):
                fully_shard(module, mesh=runtime.mesh(plan)["dp", "cp"])
        loss = model(**batch_of_rows(family, rows, only=[dist.get_rank() // 2])).loss
        expected = reference(**batch_of_rows(family, rows)).loss
        assert_close(loss, expected)
        loss.backward()
        expected.backward()
        assert_same_gradients(model, reference)
        assert stack.held_share(model) < 0.6


@pytest.mark.sweep
@pytest.mark.parametrize("family", KINDS)
def test_replica_with_text_alone_under_fsdp(ranks, family):
    ranks(4).run(sharded_weights, [(family, "sharded"), (family, "external")])


def across_the_border():
    for family in ("qwen2_5_vl", "qwen3_vl"):
        rows = [[9, ("image", (1, 4, 4)), 9]]
        assert (batch_of_rows(family, rows)["input_ids"][0] == IMAGE).nonzero()[:, 0].tolist() == [10, 11, 12, 13]
        assert step(family, rows, sequences={"text": {"layout": "contiguous"}})["text"] == (12, 24)


def test_image_across_a_shard_border(ranks):
    ranks(2).run(across_the_border)


def feature_traffic():
    """Each rank's tower takes one image whole, so it sends nothing but features."""
    sequences = {"vision": {"cp": 1}, "text": {"layout": "contiguous"}}
    model = runtime.apply(plan_of(sequences=sequences), tiny_multimodal("gemma3"))
    # The first image stands at 1 to 4, and the second at 7 to 10, across the border at 8.
    batch = batch_of_rows("gemma3", [[1, ("image", 8), 2, ("image", 8), 5]])
    before_the_decoder = []
    with sent_bytes() as sizes:
        model.model.language_model.layers[0].register_forward_pre_hook(
            Observer(lambda *_: before_the_decoder.extend(sizes))
        )
        model(**batch)
    return before_the_decoder


def test_feature_row_goes_only_to_the_rank_of_its_placeholder(ranks):
    assert ranks(2).run(feature_traffic) == [[], [64 * 4]]


def checkpointed(families):
    for family, reentrant in zip(families, (False, True) * len(families), strict=False):
        model, reference = twins(family, plan_of(topology={"keep_attention": not reentrant}))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_step(model, reference, batch_of_rows(family, usual_rows(family)))


@pytest.mark.sweep
def test_towers_are_checkpointed(ranks):
    ranks(2).run(checkpointed, KINDS)


def packed_rows(families):
    """Two samples in one row, against the same two in a row each."""
    for family in families:
        model, reference = twins(family)
        batch = batch_of_rows(family, usual_rows(family))
        real = batch["attention_mask"].bool()
        packed = {n: x[real][None] if x.shape == real.shape and "feature" not in n else x for n, x in batch.items()}
        del packed["attention_mask"]
        packed["position_ids"] = (real.cumsum(1) - 1)[real][None]
        if family in (*QWENS, OMNI):
            given = {}
            decoder = reference.model.language_model
            with decoder.register_forward_pre_hook(lambda _, a, k, given=given: given.update(k), with_kwargs=True):
                reference(**batch)
            packed["position_ids"] = torch.cat([packed["position_ids"], given["position_ids"][:, real].long()])[:, None]
        assert_same_step(model, reference, packed, batch)


@pytest.mark.parametrize("families", [("qwen2_5_vl", "gemma3"), pytest.param(MULTIMODAL, marks=pytest.mark.sweep)])
def test_packed_samples_do_not_see_each_other(ranks, families):
    ranks(2).run(packed_rows, families)


def other_uses():
    model, reference = twins(
        "llava", vision_config={"model_type": "siglip_vision_model"}, text_config={"model_type": "qwen2"}
    )
    batch = batch_of_rows("llava", usual_rows("llava"))
    batch |= {"vision_feature_layer": [-1], "vision_feature_select_strategy": "full"}
    pixels = [batch.pop("pixel_values").clone().requires_grad_()]
    pixels.append(pixels[0].detach().requires_grad_())
    for each, own in zip((model, reference), pixels, strict=True):
        each.model.vision_tower.requires_grad_(False)
        each(**batch, pixel_values=own).loss.backward()
    assert_same_gradients(model, reference)
    assert_close(pixels[0].grad, pixels[1].grad)

    model, reference = twins("qwen3_vl")
    batch = batch_of_rows("qwen3_vl", usual_rows("qwen3_vl"))
    real = batch["attention_mask"].bool()
    del batch["labels"]
    with torch.no_grad():
        assert_close(model.eval()(**batch).logits[real], reference.eval()(**batch).logits[real])
        assert_close(model.model(**batch).last_hidden_state[real], reference.model(**batch).last_hidden_state[real])


def with_other_tools():
    family = "qwen2_audio"
    model, reference = twins(family)
    batch = batch_of_rows(family, usual_rows(family))
    # Its own loss leaves out the padding, whatever the labels.
    assert_same_step(model, reference, batch | {"labels": batch["labels"].clamp(min=0)})
    counted = batch["labels"][:, 1:] >= 0
    scores = reference(**batch).logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    assert_close(runtime.model_log_probs(model, **batch)[:, 1:][counted], scores[counted])

    model, reference = twins("qwen2_5_vl")
    batch = batch_of_rows("qwen2_5_vl", one_large("qwen2_5_vl"))
    assert runtime.check(plan_of(), reference, batch).ok
    del batch["labels"]
    with runtime.without_cp(model):
        ours, theirs = (each.eval().generate(**batch, max_new_tokens=2, do_sample=False) for each in (model, reference))
    assert torch.equal(ours, theirs)

    reference = stack.with_lora(tiny_multimodal("llava"))
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    assert_same_step(model, reference, batch_of_rows("llava", usual_rows("llava")))


@pytest.mark.sweep
def test_log_probs_check_generation_without_cp_and_lora(ranks):
    ranks(2).run(with_other_tools)


def test_frozen_tower_pixel_gradients_logits_and_base_model(ranks):
    ranks(2).run(other_uses)


class RunningMean(nn.Module):
    def forward(self, x):
        return x + 0 * x.cumsum(-2)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def refusals():
    for family in KINDS:
        model, batch = twins(family)[0], batch_of_rows(family, usual_rows(family))
        cut = {name: x[:, :4] if x.shape == batch["labels"].shape else x for name, x in batch.items()}
        with pytest.raises(ValueError, match=r"input_ids has \d+ placeholders .* makes \d+ features"):
            model(**cut if dist.get_rank() else batch)
    with pytest.raises(ValueError, match=r"input_features makes 0 features"):
        model(**{name: x for name, x in batch.items() if "feature" not in name})
    with pytest.raises(
        ValueError, match=r"pixel_values is \[67, 24\], but image_grid_thw and the config call for \[68"
    ):
        model(**batch | {"pixel_values": batch["pixel_values"][1:]})
    with pytest.raises(ValueError, match="does not know how to split mm_encoder_outputs"):
        model(**batch, mm_encoder_outputs={})
    with pytest.raises(ValueError, match="Call the model itself"):
        model.get_image_features(batch["pixel_values"], batch["image_grid_thw"])
    with pytest.raises(ValueError, match=r"sequences\.vision\.gather cannot change how a tower is split"):
        twins("llava", plan_of(sequences={"vision": {"gather": "model.vision_tower.encoder.layers.*.mlp"}}))

    reference, batch = tiny_multimodal("llava"), batch_of_rows("llava", usual_rows("llava"))
    reference.model.vision_tower.encoder.layers[1].mlp.activation_fn = Doubled()
    plan = plan_of(sequences={"vision": {"modules": "model.vision_tower.encoder.layers.*"}})
    assert_same_step(runtime.apply(plan, copy.deepcopy(reference)), reference, batch)
    reference.model.vision_tower.encoder.layers[1].mlp.activation_fn = RunningMean()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.activation_fn \(RunningMean\) mixes tokens"):
        runtime.apply(plan, reference)(**batch)


def test_what_cannot_be_split_is_refused_on_every_rank(ranks):
    ranks(2).run(refusals)
