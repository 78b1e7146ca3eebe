import json
import shutil

import numpy as np
import pytest

import planner
from tests.support.configs import LLAMA
from tests.support.plans import explained, small_spec


def test_a_saved_plan_is_the_same_plan_with_each_auto_pinned(tmp_path):
    lengths = {"documents": [[30, 9], [21]], "padding": "left"}
    plan = planner.compile(small_spec(4, "auto", length=64)).bind({"text": lengths})
    plan.save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())["spec"]
    assert "auto" not in (saved["sequences"]["text"]["layout"], saved["attention"]["decoder"]["strategy"])
    assert explained(planner.compile(tmp_path / "plan.json")) == explained(plan)


def test_a_plan_file_reads_as_other_tools_rewrite_it(tmp_path):
    name = "caf\xe9\xa0\x85\u2028\\ud83d \U0001f600"
    spec = small_spec(length=8)
    spec["attention"] = {name: spec["attention"]["decoder"]}
    planner.compile(spec).save(tmp_path / "plan.json")
    data = json.loads((tmp_path / "plan.json").read_text()) | {"version": 1.0}
    (tmp_path / "other.json").write_text("// rewritten\n" + json.dumps(data, indent="\t", sort_keys=True))
    for file in ("plan.json", "other.json"):
        assert list(explained(planner.compile(tmp_path / file))["attention"]) == [name]


def test_a_saved_plan_opens_without_its_model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA))
    plan = planner.compile({"model": str(tmp_path / "model"), "topology": {"cp": 2}})
    plan.save(tmp_path / "plan.json")
    shutil.rmtree(tmp_path / "model")
    assert explained(planner.compile(tmp_path / "plan.json").bind({"text": 9})) == explained(plan.bind({"text": 9}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], r"plan.json:\d+: This is not valid"),
        (lambda text: text.replace('"version": 1', '"version": 9', 1), "plan.json:3: version is 9.*Upgrade seqplan"),
        (lambda text: text.replace('"cp": 2', '"cp": "two"'), r"plan.json:\d+: topology.cp is two"),
        (lambda text: text.replace('"spec"', '"spek"'), "spek is not a key of a plan file"),
    ],
)
def test_a_damaged_plan_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "plan.json"
    planner.compile(small_spec(length=8)).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(planner.SpecError, match=message):
        planner.compile(path)


def test_a_general_mask_is_not_silently_left_out_of_a_file(tmp_path):
    plan = planner.compile(small_spec()).bind({"text": 4}, masks={"decoder": np.eye(4, dtype=bool)})
    with pytest.raises(planner.SpecError, match="cannot hold a general mask"):
        plan.save(tmp_path / "plan.json")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(self, text, **options):
        self.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr("pathlib.Path.write_text", disk_full)
    with pytest.raises(OSError, match=r"No space left on device.*plan\.json"):
        planner.compile(small_spec()).save(tmp_path / "plan.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("plan.json", "old")]
