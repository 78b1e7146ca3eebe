"""Token mixing that a user adds to a transformers model is an error at first use, and not a wrong number."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import planner
import runtime
from tests.support.models import tiny, token_ids
from tests.support.training_steps import compare_step

IDS = token_ids(2, 16)
MIXES = {
    "convolution": lambda x: F.conv1d(F.pad(x.mT, (2, 0)), x.new_ones(32, 1, 3) / 3, groups=32).mT,
    "cumsum": lambda x: x.cumsum(1) / 16,
    "hand-written attention": lambda x: (x @ x.mT / 32).softmax(-1) @ x,
    "mean over tokens": lambda x: x.mean(1, keepdim=True),
    "switched off for now": lambda x: 0 * x.roll(1, 1),
    "place in the tensor": lambda x: torch.arange(x.shape[1])[:, None].sin(),
    "nothing": torch.tanh,
}


class Adapted(nn.Module):
    def __init__(self, inner, mix):
        super().__init__()
        self.inner, self.mix = inner, mix

    def forward(self, x):
        return self.inner(x + MIXES[self.mix](x))


def adapted(mix):
    model = tiny()
    model.model.layers[1].mlp = Adapted(model.model.layers[1].mlp, mix)
    return model


def refused_until_gathered(mix, modules):
    spec = {"topology": {"cp": 2, "timeout": 120}, "sequences": {"text": {"modules": modules}}}
    model = runtime.apply(planner.compile(spec), adapted(mix))
    for _ in range(2 * (mix != "nothing")):
        with pytest.raises(
            ValueError, match=r"model\.layers\.1\.mlp \(Adapted\) mixes tokens.*sequences\.text\.gather"
        ):
            model(input_ids=IDS, labels=IDS)
    if mix != "nothing":
        spec["sequences"]["text"]["gather"] = "model.layers.1.mlp"
        model = runtime.apply(planner.compile(spec), adapted(mix))
    compare_step(model, adapted(mix), input_ids=IDS, labels=IDS)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("modules", [None, "model.layers.*"])
@pytest.mark.parametrize("mix", MIXES)
def test_each_kind_of_mixer_is_refused_by_name_and_right_once_gathered(ranks, mix, modules):
    ranks(2).run(refused_until_gathered, mix, modules)


def elsewhere(place):
    batch = {"input_ids": IDS}
    if place == "model.norm":
        model = tiny()
        model.model.norm = Adapted(model.model.norm, "cumsum")
    elif place == "decoder.block.0.layer.2.DenseReluDense":
        model, batch = tiny("t5", auto=transformers.AutoModelForSeq2SeqLM), batch | {"labels": IDS}
        parent = model.decoder.block[0].layer[2]
        parent.DenseReluDense = Adapted(parent.DenseReluDense, "cumsum")
    else:
        model = tiny()
        mlp, original = model.model.layers[0].mlp, model.model.layers[0].mlp.forward
        mlp.forward = lambda x: original(x.cumsum(1))
    with pytest.raises(ValueError, match=f"^{place} .* mixes tokens"):
        runtime.apply(planner.compile({"topology": {"cp": 2, "timeout": 120}}), model)(**batch)


@pytest.mark.parametrize("place", ["model.norm", "decoder.block.0.layer.2.DenseReluDense", "model.layers.0.mlp"])
def test_mixers_outside_the_layers_in_other_stacks_and_in_a_patched_forward(ranks, place):
    ranks(2).run(elsewhere, place)
