"""A hand-written model with a tower, split through the spec or through `shard` and `gather`."""

import copy

import torch.nn.functional as F

import runtime
from tests.support.captioner import IMAGES, TEXT, Captioner
from tests.support.families import noise, plan_of
from tests.support.models import assert_close, assert_same_gradients, token_ids
from tests.support.observer import Observer


def by_hand(plan, model, ids, patches):
    runtime.average_gradients(plan, model)
    x = runtime.shard(plan, patches, 1, sequence="vision")
    x = model.tower(x, lambda *qkv: runtime.attention(plan, *qkv, name="vision"))
    x = runtime.shard(plan, model.fused(ids, runtime.gather(plan, x, 1, sequence="vision")), 1, sequence="text")
    x = model.decoder(x, lambda *qkv: runtime.attention(plan, *qkv, name="decoder"))
    return F.cross_entropy(runtime.gather(plan, model.head(x), 1, sequence="text")[0], ids[0].roll(-1))


def captioning(way):
    reference, ids, patches = Captioner(), token_ids(1, TEXT), noise(1, sum(IMAGES), 8)
    model, seen = copy.deepcopy(reference), []
    for block in (model.tower, model.decoder):
        block.out.register_forward_hook(Observer(lambda module, args, output: seen.append(output.shape[1])))
    sequences = {"text": {"length": TEXT}, "vision": {"documents": IMAGES, "cp": 2, "layout": "contiguous"}}
    sequences["text"]["layout"] = "contiguous"
    attention = {"vision": {"sequence": "vision", "mask": "full"}, "decoder": {"sequence": "text"}}
    if way == "spec":
        sequences["vision"]["modules"], sequences["text"]["modules"] = "tower", "decoder"
        attention["vision"]["modules"], attention["decoder"]["modules"] = "tower", "decoder"
    plan = plan_of(sequences=sequences, attention=attention)
    loss = runtime.apply(plan, model)(ids, patches) if way == "spec" else by_hand(plan, model, ids, patches)
    expected = reference(ids, patches)
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)
    return seen


def test_tower_with_its_own_cp_through_the_spec(ranks):
    assert ranks(4).run(captioning, "spec") == [[6, 5]] * 4


def test_tower_with_its_own_cp_through_shard_and_gather(ranks):
    assert ranks(4).run(captioning, "calls") == [[6, 5]] * 4
