"""Each benchmark runs at a tiny size, and its contenders agree. Nothing here looks at a time."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks.attention.cases import CASES
from benchmarks.features import FEATURES
from benchmarks.model_sweep.compare import exact_step
from benchmarks.one_gpu import layer, step
from benchmarks.sizes import near
from tests.support.launch import ROOT, forked_run
from tests.support.models import tiny

pytestmark = pytest.mark.sweep


def rows(printed):
    """The cells of a Markdown table, without its header."""
    return [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| ")][1:]


def test_drawn_sizes_are_near_the_nominal_one_and_not_round(monkeypatch):
    drawn = set()
    for seed in range(20):
        monkeypatch.setenv("BENCHMARK_SIZES", str(seed))
        drawn.add(near(8192, 4))
    assert len(drawn) > 15
    assert all(size % 8 == 4 and 0.79 < size / 8192 < 1.26 for size in drawn)


def test_attention(tmp_path):
    sizes = ("--tokens", 524, "--repeats", 1, "--seconds", 0)
    printed = forked_run("-m", "benchmarks.attention", *sizes, "--save", tmp_path / "rows.jsonl")
    saved = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row[0] for row in rows(printed)] == [row["case"] for row in saved] == list(CASES)
    assert {"seqplan", "ring, all-gather", "ring, all-to-all"} <= saved[0]["shares"].keys()
    command = [sys.executable, "-m", "benchmarks.plot", tmp_path / "rows.jsonl", tmp_path / "plot.png", "--tokens=524"]
    subprocess.run(command, cwd=ROOT, timeout=120, check=True)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_attention_in_bfloat16():
    sizes = ("--tokens", 524, "--repeats", 1, "--seconds", 0, "--dtypes", "bfloat16")
    assert [row[0] for row in rows(forked_run("-m", "benchmarks.attention", *sizes))] == list(CASES)


def test_features():
    printed = forked_run("-m", "benchmarks.features", "--tokens", 524, "--repeats", 1, "--seconds", 0)
    assert [row[0] for row in rows(printed)] == list(FEATURES)


def test_training_step(tmp_path):
    tiny().save_pretrained(tmp_path)
    printed = forked_run("-m", "benchmarks.training_step", "--model", tmp_path, "--tokens", 64, "--repeats", 1)
    assert [row[0] for row in rows(printed)] == ["1", "8"]


@pytest.mark.sweep
def test_local_inputs():
    printed = forked_run("-m", "benchmarks.local_inputs.step", "--tokens", 64, "--repeats", 1)
    assert [row[0] for row in rows(printed)] == ["56 and 8", "32 and 32"]


def test_the_allocator_sees_the_memory_that_explain_predicts():
    found = rows(forked_run("-m", "benchmarks.memory", "--tokens", 2048))
    assert [float(row[-1]) for row in found] == pytest.approx([1] * 4, abs=0.2)


def test_the_manual_has_todays_predictions_of_published_runs():
    assert run_module("benchmarks.job.published") in (ROOT / "docs" / "job.md").read_text()


def test_scale():
    printed = run_module("benchmarks.scale", "--ranks", 4, "--shrink", 32, "--repeats", 1)
    assert [row[0] for row in rows(printed)] == ["balanced", "contiguous"]


def run_module(*arguments):
    return forked_run("-m", *arguments, ranks=1)


def test_one_gpu_on_the_cpu():
    printed = run_module("benchmarks.one_gpu", "--device", "cpu", "--tokens", 70, "--cp", 2, "--repeats", 1)
    assert [row[0] for row in rows(printed)] == [*layer.CASES, step.NAME]


def test_host_time():
    host_time = pytest.importorskip("benchmarks.host_time", reason="needs Triton")
    command = [sys.executable, "-m", "benchmarks.host_time", "--repeats", "1"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240, check=True).stdout
    assert [row[0] for row in rows(printed)] == list(host_time.CASES)


def test_packing():
    assert rows(run_module("benchmarks.packing", "--documents", 100))[0][0] == "packed_batches"


def test_hybrid():
    printed = forked_run("-m", "benchmarks.hybrid", "--tokens", 512, "--width", 64, "--repeats", 1)
    split, gathered = (float(row[-1]) for row in rows(printed)[:2])
    assert split < 0.75 < gathered


def test_compressed():
    first, _, growth = rows(forked_run("-m", "benchmarks.compressed", "--tokens", 256))
    assert float(first[2]) <= 1.15
    assert float(growth[-2]) <= 2.1


def test_shared_prefixes(tmp_path):
    tiny().save_pretrained(tmp_path)
    printed = forked_run("-m", "benchmarks.shared_prefixes", "--model", tmp_path, "--prompt", 40, "--answer", 8)
    assert [row[0] for row in rows(printed)] == ["2"]


def test_wrapped_layer():
    assert [row[0] for row in rows(run_module("benchmarks.wrapped_layer", "--rounds", 2))] == ["no", "yes"]


def test_model_sweep(tmp_path):
    forked_run("-m", "benchmarks.model_sweep", "--task", "causal", "--write", tmp_path / "page.md", "opt", "bart")
    page = (tmp_path / "page.md").read_text()
    assert "| split | split | split | `opt` |" in page
    assert "| split | split | refused | `bart` |" in page


def test_the_exact_reference_of_the_model_sweep_does_not_round_to_float32():
    class Rounds(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(0.1, dtype=torch.float64))

        def forward(self):
            return SimpleNamespace(loss=self.weight.float() * self.weight.to(torch.float32))

    assert [x.item() for x in exact_step(Rounds(), [(1, {})])] == [0.1 * 0.1, 0.2]
