"""Files that a release read or wrote open whole. Never edit those in data/version1: a new format gets a new folder."""

import json
from pathlib import Path

import pytest
import yaml

import planner
from planner.spec.hardware import read_hardware
from tests.support.plans import explained

FOLDER = Path(__file__).parents[1] / "data" / "version1"
NAMES = ["least", "every_key", "as_typed", "auto"]


def saved_again(path, folder):
    planner.compile(path).save(folder / "again.json")
    return json.loads((folder / "again.json").read_text())["spec"]


def leaves(data, at=()):
    if not isinstance(data, dict):
        return {at: data}
    return {path: leaf for key, value in data.items() for path, leaf in leaves(value, (*at, key)).items()}


def as_released(name):
    return leaves(json.loads((FOLDER / f"{name}.plan.json").read_text())["spec"])


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_plan_keeps_every_value(tmp_path, name):
    assert as_released(name).items() <= leaves(saved_again(FOLDER / f"{name}.plan.json", tmp_path)).items()


@pytest.mark.parametrize("name", NAMES)
def test_a_spec_means_what_it_meant(tmp_path, name):
    # What auto chooses may improve.
    free = ("layout", "ulysses", "strategy") if name == "auto" else ()
    fixed = {path: leaf for path, leaf in as_released(name).items() if path[-1] not in free}
    assert fixed.items() <= leaves(saved_again(FOLDER / f"{name}.yaml", tmp_path)).items()


@pytest.mark.parametrize("suffix", ["yaml", "plan.json"])
@pytest.mark.parametrize(
    ("name", "kind", "pairs"),
    [
        ("auto", "decoder", 9 * sum(n * (n + 1) // 2 for n in (4100, 1350, 703))),
        ("as_typed", "decoder", 8 * sum(n * (n + 1) // 2 for n in (5000, 3192))),
        ("every_key", "vision", 2 * (256**2 + 16**2 + 64**2)),
    ],
)
def test_each_plans_the_pairs_of_its_mask(name, kind, pairs, suffix):
    assert sum(explained(FOLDER / f"{name}.{suffix}")["attention"][kind]["pairs"]) == pairs


@pytest.mark.parametrize("name", ["every_key", "calibrated"])
def test_a_hardware_file_keeps_every_figure(name):
    path = FOLDER / f"{name}.hardware.yaml"
    assert leaves(yaml.safe_load(path.read_text())).items() <= leaves(read_hardware(path).model_dump()).items()
