"""The parameters that are counted from a config are those of transformers' model."""

import pytest
import torch
import transformers

import planner
from planner.job.architecture import read_architecture
from planner.job.limits import TENSOR_PARALLEL
from planner.plan import compiled_of
from runtime.parallel.tensor_parallel import read_styles

FEW_LAYERS = {"num_hidden_layers": 8}
MODELS = {
    "llama": FEW_LAYERS,
    "mixtral": FEW_LAYERS,
    "qwen3_next": FEW_LAYERS,
    "deepseek_v3": FEW_LAYERS,
    "gemma3_text": FEW_LAYERS,
    "gpt_oss": FEW_LAYERS,
    "lfm2": FEW_LAYERS | {"full_attn_idxs": [2, 5]},
    "qwen3_moe": FEW_LAYERS,
    "llama4_text": FEW_LAYERS,
    "gpt2": {},
    "bloom": {},
    "llava": {},
}


def on_meta(config):
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config)


@pytest.mark.parametrize("family", MODELS)
def test_the_count_of_parameters_is_within_a_hundredth(family):
    config = transformers.AutoConfig.for_model(family, **MODELS[family])
    spec = compiled_of(planner.compile({"config": config.to_dict(), "topology": {"cp": 1}})).spec
    counted = sum(parameter.numel() for parameter in on_meta(config).parameters())
    assert read_architecture(spec).parameters == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize("family", TENSOR_PARALLEL)
def test_fit_offers_tp_only_where_apply_can_cut_the_model(family):
    styles = read_styles(on_meta(transformers.AutoConfig.for_model(family, num_hidden_layers=1)), 2)
    assert list(styles.values()).count("rowwise") == 2
