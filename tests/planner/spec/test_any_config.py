"""`planner init` and `explain` read any config.json that has the usual sizes, and say what they assumed."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from planner.cli.main import app

SIZES = {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 512, "max_position_embeddings": 4096}


def first_spec(tmp_path, config):
    """The text of `init`, and what `explain` says of it."""
    (tmp_path / "config.json").write_text(json.dumps(config))
    results = [CliRunner().invoke(app, ["init", str(tmp_path), "-o", str(tmp_path / "spec.yaml")])]
    results.append(CliRunner().invoke(app, ["explain", str(tmp_path / "spec.yaml")], env={"COLUMNS": "200"}))
    assert [each.exception for each in results] == [None, None]
    return (tmp_path / "spec.yaml").read_text(), results[1].output


def test_an_unknown_type_is_read_by_its_keys_and_the_assumptions_are_named(tmp_path):
    config = {"model_type": "new", "n_layer": 6, "n_head": 4, "d_model": 256, "sliding_window": 64, "n_positions": 999}
    text, explained = first_spec(tmp_path, config)
    spec = yaml.safe_load(text)
    assert (spec["hooks"], spec["sequences"]["text"]["length"]) == ("whole", 999)
    expected = {"layers": 6, "heads": 4, "kv_heads": 4, "head_dim": 64, "window": 64, "mask": "causal"}
    assert spec["attention"]["decoder"].items() >= expected.items()
    for sentence in ("No family describes the type new.", "Read n_head as num_attention_heads.", "a KV head for each"):
        assert sentence in text
        assert sentence in explained


def test_a_family_needs_no_assumption(tmp_path):
    assert not any("ssumed" in each for each in first_spec(tmp_path, SIZES | {"model_type": "qwen3_moe"}))


@pytest.mark.parametrize("name", ["llama4", "gemma4", "qwen3_5", "qwen3_vl", "mistral3", "new"])
def test_the_length_of_a_multimodal_model_is_that_of_its_text(tmp_path, name):
    config = {
        "model_type": name,
        "text_config": SIZES | {"max_position_embeddings": 32768, "num_key_value_heads": 2},
        "vision_config": {"depth": 2, "deepstack_visual_indexes": [0]},
    }
    assert yaml.safe_load(first_spec(tmp_path, config)[0])["sequences"]["text"]["length"] == 32768


@pytest.mark.parametrize("written", [str, float])
def test_sizes_may_be_written_as_text_or_floats(tmp_path, written):
    config = {key: written(size) for key, size in SIZES.items()} | {"model_type": "llama"}
    spec = yaml.safe_load(first_spec(tmp_path, config)[0])
    assert (spec["sequences"]["text"]["length"], spec["attention"]["decoder"]["head_dim"]) == (4096, 64)


def test_a_types_name_stays_a_comment(tmp_path):
    text, _ = first_spec(tmp_path, SIZES | {"model_type": "new\nbatch: 7"})
    assert "batch" not in yaml.safe_load(text)
