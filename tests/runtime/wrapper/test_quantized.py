"""Quantised models, on the real packages, beside the same model in one process."""

from statistics import median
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
    if "Activation" in name:
        # A symmetric scale puts the most negative value at -127.5, where the last bit decides how it is rounded.
        options["act_mapping_type"] = quantization.MappingType.ASYMMETRIC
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
    """The median of a few batches. Rounding is a step function, so in some one process differs even from itself."""
    model, reference = runtime.apply(plan_of(topology={"weights": weights}), made(kind, dist.get_rank())), made(kind, 0)
    error = median(difference_on(token_ids(2, 8, seed), model, reference, packed) for seed in range(7))
    return error, model.get_decoder().layers[0] in Wrapper.within(model)[0].state.modes.regions


def difference_on(ids, model, reference, packed):
    batch, gradients = {"input_ids": ids, "labels": ids, "use_cache": False}, []
    if packed:
        positions = restarting_positions([(3, 5), (6, 2)])
        batch |= {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    for each in (model, reference):
        each.zero_grad()
        each(**batch).loss.backward()
        gradients.append(torch.cat([whole(p.grad).flatten() for p in each.parameters() if p.grad is not None]))
    return float((gradients[0] - gradients[1]).norm() / gradients[1].norm())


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
