import json
import pickle

import pytest
import yaml

import planner
from planner.spec.hardware import presets, read_hardware
from tests.support.plans import explained, small_spec

FILE = """\
format: seqplan hardware
version: 1
name: lab
kernel:
  float32:
    forward: {tflops: 2.5e-2, call_us: 40}
    backward: {tflops: 0.02}
memory_gb_per_s: 10
inside_node:
  gb_per_s: 2
  latency_us: 100
"""


def spec_file(folder, hardware, **text):
    spec = small_spec(4, "auto", **text)
    spec["topology"]["hardware"] = hardware
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder / "spec.yaml"


@pytest.mark.parametrize("name", presets())
def test_each_figure_of_a_preset_has_a_source_or_is_marked(name):
    assert read_hardware(presets()[name]).name == name
    for line in presets()[name].read_text().splitlines():
        code, _, comment = line.partition("#")
        if any(c.isdigit() for c in code.partition(":")[2]) and not code.startswith(("version", "name")):
            assert any(mark in comment for mark in ("[1]", "[2]", "[3]", "[5]", "assumed")), line


@pytest.mark.parametrize(
    ("topology", "name"),
    [
        ({}, "h100"),
        ({"kernel": "cpu"}, "cpu"),
        ({"kernel": "npu"}, "ascend-910b"),
        ({"hardware": "Ascend_910B"}, "ascend-910b"),
    ],
)
def test_the_default_follows_the_kernel_and_a_preset_may_be_in_any_case(topology, name):
    spec = small_spec(length=64)
    spec["topology"] |= topology
    assert explained(spec)["predicted"]["hardware"] == name


@pytest.mark.parametrize("text", [{}, {"length": 4096}], ids=["open", "pinned"])
def test_a_saved_or_pickled_plan_opens_without_its_hardware_file(tmp_path, text):
    (tmp_path / "lab.yaml").write_text(FILE)
    plan = planner.compile(spec_file(tmp_path, "lab.yaml", **text))
    plan.save(tmp_path / "plan.json")
    (tmp_path / "lab.yaml").unlink()
    expected = explained(plan.bind({"text": 4096}))
    assert expected["predicted"]["hardware"] == "lab"
    for again in (planner.compile(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        found = explained(again.bind({"text": 4096}))
        assert (found["attention"], found["predicted"]) == (expected["attention"], expected["predicted"])


def test_explain_says_when_the_dtype_was_not_measured(tmp_path):
    (tmp_path / "lab.yaml").write_text(FILE)
    text = planner.compile(spec_file(tmp_path, "lab.yaml", length=64)).explain()
    assert "Predicted on lab (at the speed of float32)" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  gb_per_s: 2", "  gb_per_s: 0", "lab.yaml:10: inside_node.gb_per_s is 0. Use a number from"),
        ("tflops: 0.02", "tflops: nan", "lab.yaml:7: kernel.float32.backward.tflops is nan"),
        ("call_us", "cal_us", "lab.yaml:6: kernel.float32.forward.cal_us is not a key .* Did you mean call_us"),
        ("  latency_us: 100\n", "", "lab.yaml:9: inside_node.latency_us is missing"),
        ("name:", "nam:", "lab.yaml:3: nam is not a key of a hardware file"),
        ("version: 1", "version: 2\nnew: 1", r"lab.yaml:2: version is 2.*Upgrade seqplan\.$"),
        ("seqplan hardware", "seqplan plan", "lab.yaml:1: format is seqplan plan"),
        ("{tflops: 0.02}", "{tflops: 0.02", r"lab.yaml:\d+: This is not valid YAML"),
        (FILE, "", "lab.yaml:1: The file is empty"),
        (FILE, "topology: {cp: 2}", "lab.yaml:1: The file is a spec"),
    ],
)
def test_a_bad_hardware_file_is_refused_with_its_line(tmp_path, old, new, message):
    (tmp_path / "lab.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(planner.SpecError, match=message):
        planner.compile(spec_file(tmp_path, "lab.yaml"))


def test_an_unknown_name_lists_the_presets(tmp_path):
    with pytest.raises(planner.SpecError, match=r"spec.yaml:\d+: topology.hardware is h10, .* Did you mean h100"):
        planner.compile(spec_file(tmp_path, "h10"))


def test_bad_figures_inside_a_saved_plan_are_refused_with_their_line(tmp_path):
    planner.compile(spec_file(tmp_path, yaml.safe_load(FILE))).save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    saved["spec"]["topology"]["hardware"]["inside_node"]["overlap"] = 7
    (tmp_path / "plan.json").write_text(json.dumps(saved, indent=2))
    with pytest.raises(planner.SpecError, match=r"plan.json:\d\d: topology.hardware.inside_node.overlap is 7"):
        planner.compile(tmp_path / "plan.json")
