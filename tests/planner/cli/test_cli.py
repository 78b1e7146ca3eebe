import json
import os
import re
import subprocess
import sys

import pytest

from planner.spec.files import shipped_folder
from tests.support.configs import LLAMA


def test_json_has_the_promised_keys(run):
    status, out, _ = run("explain", "small.yaml", "--json")
    text, decoder = json.loads(out)["sequences"]["text"], json.loads(out)["attention"]["decoder"]
    assert (status, text["layout"], text["ranges"]) == (0, "zigzag", [[[0, 2], [6, 8]], [[2, 6]]])
    assert (decoder["strategy"], decoder["pairs"], decoder["sent_bytes"]) == ("ring", [18, 18], [64, 128])


def test_the_screen_draws_the_tokens_the_steps_the_mask_and_the_balance(run):
    out = run("explain", "small.yaml")[1]
    assert "rank 0  ██····██  4\n  rank 1  ··████··  4" in out
    assert re.search(r"ring 1 +k, v to rank \+ 1 +\[1, 1, 4, 8\] +128 B", out)
    picture = re.findall(r"^  ([01·]{8})\b|^  ([01·]{8}) *", out, re.MULTILINE)
    assert ["".join(row) for row in picture] == [owner * q + "·" * (8 - q) for q, owner in enumerate("00111100", 1)]
    assert "Work is 1.00 max / mean" in out


@pytest.mark.parametrize("name", [path.stem for path in shipped_folder().glob("*.yaml")])
def test_each_shipped_spec_is_explained_without_a_download(run, name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    status, out, _ = run("explain", name)
    kinds = out.count("\nAttention ")
    assert status == 0
    assert len(out.splitlines()) <= 60 * kinds
    assert max(map(len, out.splitlines())) <= 120


def test_rank_lists_forward_and_backward(run):
    forward, backward = run("explain", "small.yaml", "--rank", "1")[1].split("\n  backward")
    assert "Rank 1 holds 4 tokens of text: 2:6" in forward
    assert re.search(r"start +ring 1 +k, v to rank 0: tokens 2:6, heads 0:1, 128 B", forward)
    assert "queries 2:6 x keys 2:6, q - k >= 0" in forward
    assert "dk, dv to rank 0: tokens 0:2, heads 0:1, 64 B" in backward


def test_json_for_a_rank_lists_its_messages(run):
    ring = json.loads(run("explain", "small.yaml", "--json", "--rank", "0")[1])["attention"]["decoder"]["forward"][0]
    assert ring["sends"] == [{"from": 0, "to": 1, "tokens": [[0, 2]], "heads": [0, 1], "bytes": 64}]


def test_dot_has_the_steps_and_their_dependencies(run, tmp_path):
    run("explain", "small.yaml", "--dot", "plan.dot")
    text = (tmp_path / "plan.dot").read_text()
    names = dict(re.findall(r'(n\d+) \[label="([^"\\]+)', text))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", text)}
    assert {("split text", "ring 1"), ("ring 1", "attend 1"), ("attend 0", "merge"), ("merge", "reduce loss")} <= edges
    assert ("ring 1", "attend 0") not in edges


def test_set_overrides_a_key_and_is_named_in_its_errors(run):
    out = run("explain", "small.yaml", "--json", "--set", "topology.cp=4", "--set", "sequences.text.length=1k")[1]
    assert json.loads(out)["sequences"]["text"]["ranges"][0] == [[0, 128], [896, 1024]]
    assert run("validate", "small.yaml", "--set", "topology.cp=x")[2].startswith("--set: topology.cp is x")


def test_compile_writes_a_plan_that_explains_as_its_spec(run):
    assert run("compile", "small.yaml", "-o", "plan.json")[0] == 0
    assert run("explain", "plan.json", "--json") == run("explain", "small.yaml", "--json")


def test_the_smallest_spec_is_valid_and_explain_says_what_it_lacks(run, tmp_path):
    (tmp_path / "least.yaml").write_text("topology: {cp: 2}")
    assert run("validate", "least.yaml")[0] == 0
    status, _, error = run("explain", "least.yaml")
    assert status == 2
    assert "sequences.text.length is missing" in error
    assert "attention is missing. Add `model:`" in error


def test_init_writes_a_spec_that_verifies(run, tmp_path):
    (tmp_path / "my model: #1").mkdir()
    (tmp_path / "my model: #1" / "config.json").write_text(json.dumps(LLAMA))
    assert run("init", "my model: #1", "--cp", "4", "--length", "2k", "-o", "new.yaml")[0] == 0
    assert run("validate", "new.yaml")[1] == "new.yaml is valid, and its plan is verified.\n"
    assert json.loads(run("explain", "new.yaml", "--json")[1])["sequences"]["text"]["length"] == 2048


def test_schema_describes_every_key(run):
    schema = json.loads(run("schema")[1])
    assert schema["required"] == ["topology"]
    assert all(key["description"] for section in schema["$defs"].values() for key in section["properties"].values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "none.yaml"], "none.yaml: no such file"),
        (["explain", "."], ".: a folder"),
        (["explain", "small.yaml", "--rank", "2"], "There is no rank 2 at cp 2"),
        (["explain", "small.yaml", "--set", "cp"], "is not KEY=VALUE"),
        (["compile", "small.yaml", "-o", "small.yaml"], "is the spec itself"),
        (["compile", "small.yaml", "-o", "none/plan.json"], "none/plan.json: cannot be written"),
        (["init", "any", "-o", "small.yaml"], "small.yaml exists"),
    ],
)
def test_bad_input_exits_with_status_2_and_loses_nothing(run, tmp_path, arguments, message):
    before = (tmp_path / "small.yaml").read_text()
    status, out, error = run(*arguments)
    assert (status, out) == (2, "")
    assert message in error
    assert (tmp_path / "small.yaml").read_text() == before


def test_a_terminal_without_unicode_gets_plain_characters():
    command = [sys.executable, "-m", "planner", "explain", "smollm2-demo"]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, timeout=120)
    assert b"####" in out
    assert b"\\u" not in out
