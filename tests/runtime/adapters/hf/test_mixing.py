"""Token mixing that a user adds to a transformers model gives the numbers of one device, with a warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import planner
import runtime
from tests.support.models import assert_close, restarting_positions, tiny, token_ids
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


def mixing_step(mix, modules):
    spec = {"topology": {"cp": 2, "timeout": 120}, "sequences": {"text": {"modules": modules}}}
    model = runtime.apply(planner.compile(spec), adapted(mix))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare_step(model, adapted(mix), input_ids=IDS, labels=IDS)
    packed = {"input_ids": IDS, "position_ids": restarting_positions([[9, 7]])}
    if mix not in ("nothing", "place in the tensor"):
        assert ["model.layers.1.mlp (Adapted)" in str(each.message) for each in caught] == [True]
        with pytest.raises(ValueError, match=r"layers\.1\.mlp \(Adapted\) mixes tokens.*sequences\.text\.gather"):
            model(**packed)
    spec["sequences"]["text"]["gather"] = "model.layers.1.mlp"
    model, reference = runtime.apply(planner.compile(spec), adapted(mix)), adapted(mix)
    alone = torch.cat([reference(document).logits for document in IDS.split([9, 7], 1)], 1)
    assert_close(model(**packed).logits, alone)


@pytest.mark.parametrize("modules", [None, "model.layers.*"])
@pytest.mark.parametrize("mix", MIXES)
def test_each_kind_of_mixer_is_right_and_must_be_gathered_for_packed_documents(ranks, mix, modules):
    ranks(2).run(mixing_step, mix, modules)


def changed_at(place):
    model = tiny("t5", auto=transformers.AutoModelForSeq2SeqLM) if "block" in place else tiny()
    parent, _, name = place.rpartition(".")
    module = model.get_submodule(place)
    if name == "mlp":
        module.forward = lambda x, original=module.forward: original(x.cumsum(1))
    elif name == "self_attn":
        module.forward = lambda hidden_states, **others: (hidden_states.cumsum(1), None)
    else:
        setattr(model.get_submodule(parent), name, Adapted(module, "cumsum"))
    return model


def elsewhere(place):
    model = runtime.apply(planner.compile({"topology": {"cp": 2, "timeout": 120}}), changed_at(place))
    with pytest.warns(UserWarning, match=f"cumsum in {place} "):
        compare_step(model, changed_at(place), input_ids=IDS, labels=IDS)


@pytest.mark.parametrize(
    "place",
    ["model.norm", "decoder.block.0.layer.2.DenseReluDense", "model.layers.0.mlp", "model.layers.1.self_attn"],
)
def test_mixers_outside_the_layers_in_other_stacks_and_in_a_patched_forward(ranks, place):
    ranks(2).run(elsewhere, place)
