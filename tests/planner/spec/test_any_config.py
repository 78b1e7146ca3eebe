"""`planner init` and `explain` read the types that they understand, and give no figure for any other."""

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
    assert results[0].exception is None
    return (tmp_path / "spec.yaml").read_text(), str(results[1].exception or results[1].output)


def test_an_unknown_type_gets_a_spec_that_runs_and_no_figure(tmp_path):
    config = {"model_type": "new", "n_layer": 6, "n_head": 4, "d_model": 256, "sliding_window": 64, "n_positions": 999}
    text, explained = first_spec(tmp_path, config)
    spec = yaml.safe_load(text)
    assert (spec["sequences"]["text"]["length"], "attention" in spec) == (999, False)
    assert "the type new is not understood" in text
    assert explained.startswith("No figure can be given")
    assert "set config.model_type" in explained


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
