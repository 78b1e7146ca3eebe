"""A config is read as the model that transformers builds from it, or is refused with the key to set."""

import json

import pytest

import planner
from benchmarks.model_sweep import configs
from benchmarks.model_sweep.tiny import TASKS
from planner.job.architecture import UnknownSizeError, read_architecture
from planner.plan import compiled_of
from tests.support.configs import LLAMA_8B

pytestmark = pytest.mark.filterwarnings("ignore")


def read_typed(config):
    spec = compiled_of(planner.compile({"config": config, "topology": {"cp": 1}})).spec
    return configs.planned(spec, read_architecture(spec))


def read_file(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    spec = compiled_of(planner.compile({"model": str(folder), "topology": {"cp": 1}})).spec
    return configs.planned(spec, read_architecture(spec))


def is_right(name, folder):
    """None where either side refuses it."""
    try:
        config = configs.default_config(name)
    except Exception:
        return None
    try:
        found = read_file(config, folder)
    except (UnknownSizeError, planner.SpecError):
        return None
    return configs.built(config, configs.classes_of(name)[0]).agrees(found)


@pytest.mark.sweep
def test_no_type_of_a_sample_is_read_wrong(tmp_path):
    verdicts = {name: is_right(name, tmp_path) for name in sorted(configs.TYPES)[::5]}
    assert [name for name, verdict in verdicts.items() if verdict is False] == []
    assert sum(map(bool, verdicts.values())) >= 20


@pytest.mark.slow
def test_no_type_of_transformers_is_read_wrong_and_most_are_read_right(tmp_path):
    verdicts = {name: is_right(name, tmp_path) for name in configs.TYPES}
    assert [name for name, verdict in verdicts.items() if verdict is False] == []
    assert sum(bool(verdicts[name]) for name in TASKS["causal"]) >= 130


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nemotron_h", {"moe_latent_size": 256}),
        ("qwen3_moe", {"num_hidden_layers": 6, "mlp_only_layers": [0, 3], "tie_word_embeddings": True}),
        ("deepseek_v3", {"num_hidden_layers": 6, "q_lora_rank": None, "n_shared_experts": 4}),
    ],
)
def test_keys_that_change_a_size_are_followed(tmp_path, name, changes):
    config, cls = configs.default_config(name), configs.classes_of(name)[0]
    model = configs.built(config | changes, cls)
    assert not model.agrees(configs.built(config, cls))
    assert model.agrees(read_file(config | changes, tmp_path))


def test_a_model_that_also_speaks_is_read_as_the_part_that_is_trained_on_text(tmp_path):
    thinker = configs.default_config("qwen3_omni_moe_thinker")
    omni = {"model_type": "qwen3_omni_moe", "thinker_config": thinker}
    assert read_file(omni, tmp_path) == read_file(thinker, tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"extra_expert_size": 512}, r"extra_expert_size may change its size.*config\.extra_expert_size=0"),
        ({"layer_types": ["pooled_attention"] * 32}, r"type pooled_attention are not known.*config\.layer_types"),
        ({"model_type": "deepseek_v4"}, r"deepseek_v4 is not understood.*config\.model_type"),
    ],
)
def test_what_is_not_understood_is_refused_with_the_key_to_set(tmp_path, changes, words):
    with pytest.raises((UnknownSizeError, planner.SpecError), match=words):
        read_file(LLAMA_8B | changes, tmp_path)


def test_the_key_that_a_refusal_names_lifts_it():
    lifted = {"extra_expert_size": 0, "layer_types": ["full_attention"] * 32}
    assert read_typed(LLAMA_8B | lifted).parameters == pytest.approx(8_030_261_248, rel=1e-4)


def test_a_diffusers_config_is_refused(tmp_path):
    config = {"_class_name": "WanTransformer3DModel", "num_attention_heads": 24, "num_layers": 30}
    with pytest.raises(planner.SpecError, match="Remove it: apply finds its layers"):
        read_file(config | {"_diffusers_version": "0.35.0"}, tmp_path)
