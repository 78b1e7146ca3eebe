"""`model:` fills in a spec from a config.json."""

import json

import pytest

import planner
from planner.plan import compiled_of
from tests.support.configs import LLAMA


@pytest.fixture
def kinds(tmp_path):
    def kinds(config, typed=""):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model" / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        (tmp_path / "a.yaml").write_text(f"model: model\ntopology: {{cp: 2}}\n{typed}")
        layers = compiled_of(planner.compile(tmp_path / "a.yaml")).spec.attention
        return {name: (a.layers, a.heads, a.kv_heads, a.head_dim, a.window, a.strategy) for name, a in layers.items()}

    return kinds


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {"decoder": (4, 8, 2, 8, None, None)}),
        ({"model_type": "gpt2", "n_embd": 48, "n_head": 3, "n_layer": 2}, {"decoder": (2, 3, 3, 16, None, None)}),
        (LLAMA | {"model_type": "mistral"}, {"decoder": (4, 8, 2, 8, 4096, None)}),
        (LLAMA | {"model_type": "mistral", "sliding_window": None}, {"decoder": (4, 8, 2, 8, None, None)}),
        (LLAMA | {"model_type": "qwen2", "sliding_window": 16}, {"decoder": (4, 8, 2, 8, None, None)}),
        (
            LLAMA | {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
            {"decoder": (1, 8, 2, 128, None, None), "decoder_window": (3, 8, 2, 128, 16, None)},
        ),
    ],
)
def test_shapes_come_from_the_config_beside_the_spec(kinds, config, expected):
    assert kinds(config) == expected


@pytest.mark.parametrize("name", ["decoder", "mine"])
def test_a_typed_entry_adds_choices_to_the_models(kinds, name):
    assert kinds(LLAMA, f"attention: {{{name}: {{strategy: ring, heads: 8}}}}") == {name: (4, 8, 2, 8, None, "ring")}


@pytest.mark.parametrize(
    ("config", "typed", "message"),
    [
        (LLAMA, "attention: {decoder: {heads: 4}}", r"a.yaml:3: attention.decoder.heads is 4, but the model has 8"),
        (LLAMA, "attention: {decoder: {window: 4}}", "window is 4, but the model has none"),
        (LLAMA, "attention: {decoder: {}, extra: {}}", "attention.extra describes no layer of the model"),
        (LLAMA, "sequences: {tokens: {}}", "sequences.tokens is not a sequence of the model"),
        (LLAMA | {"model_type": "rwkv"}, "", "a.yaml:1: model is of type rwkv.*type the shapes in its place"),
        ({"model_type": "new"}, "", "config.json without 'num_attention_heads'"),
        (LLAMA | {"num_attention_heads": 0}, "", "unusable sizes"),
        ("{", "", "config.json is unreadable"),
    ],
)
def test_what_contradicts_the_model_is_refused(kinds, config, typed, message):
    with pytest.raises(planner.SpecError, match=message):
        kinds(config, typed)


def test_a_config_that_cannot_be_fetched_says_what_to_type(monkeypatch):
    def offline(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(planner.SpecError, match=r"could not be fetched.*attention: \{decoder: \{heads"):
        planner.compile({"model": "some/model", "topology": {"cp": 2}})
