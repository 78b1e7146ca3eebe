"""The families as people run them: with transformers' default kernels, in low precision, compiled or pickled."""

import pickle

import pytest
import torch

import runtime
from tests.support.families import CLASSES, assert_same_step, batch_of, plan_of, twins
from tests.support.models import tiny


def distance(model, exact):
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    return float(
        sum(
            (ours.grad.float() - theirs.grad).square().sum() for ours, theirs in pairs if theirs.grad is not None
        ).sqrt()
    )


def low_precision_errors(family, autocast):
    model, reference = twins(family)
    exact, batch = tiny(family, auto=CLASSES[family]), batch_of(family, padded=True)
    exact(**batch).loss.backward()
    for each in (model, reference):
        dtype = torch.float32 if autocast else torch.bfloat16
        given = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = each.to(dtype)(**given).loss
        loss.backward()
    return distance(model, exact), distance(reference, exact)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "lfm2", "bert", "vit", "t5", "whisper"])
def test_bfloat16_gradients_are_about_as_near_to_float32_as_one_devices(ranks, family, autocast):
    ours, one_device = ranks(2).run(low_precision_errors, family, autocast)[0]
    assert 0 < ours <= 2.5 * one_device


def default_experts(family):
    model, reference = twins(family, experts_implementation=None)
    assert_same_step(model, reference, batch_of(family, padded=True))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_default_kernel_for_experts(ranks, family):
    ranks(2).run(default_experts, family)


def compiled_layers(family, layers):
    model, reference = twins(family)
    for layer in model.get_submodule(layers):
        layer.compile(backend="aot_eager")
    assert_same_step(model, reference, batch_of(family, padded=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"), [("lfm2", "model.layers"), ("vit", "vit.layers"), ("t5", "decoder.block")]
)
def test_compiled_layers(ranks, family, layers):
    ranks(2).run(compiled_layers, family, layers)


@pytest.mark.parametrize("family", ["lfm2", "t5", "whisper"])
def test_a_wrapped_model_can_be_pickled(family):
    model, reference = (tiny(family, auto=CLASSES[family]) for _ in range(2))
    assert_same_step(pickle.loads(pickle.dumps(runtime.apply(plan_of(1), model))), reference, batch_of(family))
