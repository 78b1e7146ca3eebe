"""Quantised models, on the real packages, beside the same model in one process."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import runtime
from runtime.wrapper import quantized
from runtime.wrapper.forward import Wrapper
from tests.support.families import plan_of
from tests.support.models import restarting_positions, tiny, token_ids, whole

pytestmark = pytest.mark.imports("bitsandbytes", "torchao.quantization", "peft")

IDS = token_ids(2, 40, seed=1)
SIZES = {"hidden_size": 64, "intermediate_size": 64}


def bitsandbytes(model, bits):
    import bitsandbytes as bnb

    for parent in list(model.model.layers.modules()):
        for name, old in [(name, x) for name, x in parent.named_children() if type(x) is nn.Linear]:
            sizes = (old.in_features, old.out_features, False)
            # A low threshold, so that each rank alone would find other outlier columns.
            new = bnb.nn.Linear4bit(*sizes) if bits == 4 else bnb.nn.Linear8bitLt(*sizes, False, threshold=3.0)
            new.load_state_dict(old.state_dict())
            setattr(parent, name, new.to("cpu"))
    setattr(model, f"is_loaded_in_{bits}bit", True)


def torchao(model, name, granularity=None):
    from torchao import quantization

    options = {"granularity": getattr(quantization, granularity)()} if granularity else {}
    quantization.quantize_(model.model.layers, getattr(quantization, name)(**options, set_inductor_config=False))


def float8_training(model):
    from torchao import float8

    float8.convert_to_float8_training(model.model.layers, config=float8.Float8LinearConfig(emulate=True))


# How each is made, and whether it takes statistics over the tokens.
KINDS = {
    "bitsandbytes 4 bits": (bitsandbytes, (4,), False),
    "bitsandbytes 8 bits": (bitsandbytes, (8,), True),
    "int8 weights": (torchao, ("Int8WeightOnlyConfig",), False),
    "int8, a scale for each token": (torchao, ("Int8DynamicActivationInt8WeightConfig",), False),
    "int8, one scale": (torchao, ("Int8DynamicActivationInt8WeightConfig", "PerTensor"), True),
    "float8 weights": (torchao, ("Float8WeightOnlyConfig",), False),
    "float8 training": (float8_training, (), True),
}


def made(kind, seed):
    import peft

    quantize, arguments, _ = KINDS[kind]
    quantize(model := tiny(seed=seed, **SIZES), *arguments)
    if quantize is float8_training:
        return model
    targets = ["q_proj", "down_proj"]
    with patch("peft.tuners.lora.torchao.is_torchao_available", lambda: False):
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    # On a CPU, bitsandbytes looks for outliers only in evaluation mode.
    return model.train(quantize is not bitsandbytes)


def difference(kind, packed, weights):
    model = runtime.apply(plan_of(topology={"weights": weights}), made(kind, dist.get_rank()))
    reference, batch = made(kind, 0), {"input_ids": IDS, "labels": IDS, "use_cache": False}
    if packed:
        positions = restarting_positions([(9, 31), (25, 15)])
        batch |= {"position_ids": positions, "labels": IDS.masked_fill(positions == 0, -100)}
    losses = [each(**batch).loss for each in (model, reference)]
    for loss in losses:
        loss.backward()
    got, want = (
        [whole(p.grad).flatten() for p in each.parameters() if p.grad is not None] for each in (model, reference)
    )
    assert len(got) == len(want) > 0
    got, want = torch.cat(got), torch.cat(want)
    modes = Wrapper.within(model)[0].state.modes
    return float((got - want).norm() / want.norm()), model.get_decoder().layers[0] in modes.regions


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_gradient_is_that_of_one_process(ranks, kind, packed, weights):
    for error, layers_are_regions in ranks(2).run(difference, kind, packed, weights):
        assert error < 1e-4
        assert layers_are_regions != KINDS[kind][2]


def with_each_ranks_own_statistics(kind):
    with patch.object(quantized, "_extremes", lambda group, rows: rows.new_zeros(2, rows.shape[1])):
        return difference(kind, False, "replicated")[0]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind][2]])
def test_that_comparison_fails_on_the_statistics_of_a_shard(ranks, kind):
    assert min(ranks(2).run(with_each_ranks_own_statistics, kind)) > 1e-3
