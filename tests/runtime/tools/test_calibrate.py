"""`runtime calibrate`, and the cost model's memory against what the executor really holds."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from planner.cost.prediction import predict
from planner.plan import compiled_of
from planner.spec.hardware import presets, read_hardware
from runtime.kernels.cpu.kernel import widens_below
from runtime.tools.calibrate import calibrate
from runtime.tools.calibrate.kernel import fit
from tests.support.live_bytes import LiveBytes
from tests.support.plans import explained, small_spec


def quick_calibration(path, in_node=None):
    environment = {} if in_node is None else {"LOCAL_WORLD_SIZE": str(in_node)}
    with patch("runtime.tools.calibrate.kernel._LONGEST", 256), patch.dict(os.environ, environment):
        return calibrate(Path(path), dtypes=["float32"], repeats=1)


@pytest.mark.sweep
@pytest.mark.parametrize(("cp", "in_node"), [(2, 2), (4, 2)])
def test_calibration_writes_a_file_that_a_spec_can_name(ranks, tmp_path, cp, in_node):
    path = tmp_path / "machine.yaml"
    assert ranks(cp).run(quick_calibration, path, in_node) == [True] + [False] * (cp - 1)
    hardware = read_hardware(path)
    assert (hardware.ranks_per_node, hardware.between_nodes is not None) == (in_node, cp > in_node)
    assert os.listdir(tmp_path) == ["machine.yaml"]
    spec = small_spec(strategy="auto", length=4096)
    spec["topology"]["hardware"] = path
    assert explained(spec)["predicted"]["hardware"].endswith("CPU (calibrated)")


def refused(path, full_disk=False):
    figures = patch(
        "runtime.tools.calibrate._figures", return_value=read_hardware(path).model_dump() if full_disk else None
    )
    no_space = patch.object(Path, "replace", side_effect=OSError(28, "No space left on device"))
    with figures, no_space, pytest.raises(planner.SpecError) as error:
        quick_calibration(path)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("none/out.yaml", "folder does not exist"), (".", "is a folder"), ("spec.yaml", "not a hardware")],
)
def test_a_bad_target_stops_every_rank_and_loses_nothing(ranks, tmp_path, name, message):
    (tmp_path / "spec.yaml").write_text("topology: {cp: 2}")
    assert all(message in text for text in ranks(2).run(refused, tmp_path / name))
    assert (tmp_path / "spec.yaml").read_text() == "topology: {cp: 2}"


def test_a_failed_write_leaves_the_old_calibration(ranks, tmp_path):
    old = Path("specs/hardware/cpu.yaml").read_text()
    (tmp_path / "old.yaml").write_text(old)
    assert all("No space left" in text for text in ranks(2).run(refused, tmp_path / "old.yaml", full_disk=True))
    assert [path.read_text() for path in tmp_path.iterdir()] == [old]


@pytest.mark.sweep
def test_one_process_is_told_to_use_torchrun(tmp_path):
    command = [sys.executable, "-m", "runtime", "calibrate", "-o", tmp_path / "out.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, os.listdir(tmp_path)) == (2, [])
    assert "torchrun --nproc-per-node 2 -m runtime calibrate" in done.stderr


def test_the_fit_finds_known_prices_and_none_below_zero():
    terms, prices = np.random.default_rng(0).random((12, 4)) * [1e9, 1e6, 10, 1], np.array([1e-11, 0, 2e-4, 1e-3])
    known = np.full(12, 1e-4)
    assert fit(terms, terms @ prices + known, known) == pytest.approx(prices, rel=1e-6, abs=1e-18)
    assert fit(terms, terms @ (prices - [0, 5e-10, 0, 0]) + known, known)[1] == 0


def measured_over_predicted(strategy, dtype):
    layer = {"heads": 8, "kv_heads": 4, "head_dim": 64}
    spec = small_spec(dist.get_world_size(), strategy, attention=layer, documents=[400, 112], layout="zigzag")
    widens = widens_below(torch.bfloat16) > 512
    spec["topology"]["hardware"] = read_hardware(presets()["cpu"]).model_dump(exclude_none=True) | {"widens": widens}
    plan = planner.compile(spec | {"dtype": dtype})
    tokens, weight = len(runtime.positions(plan)), torch.ones((), dtype=getattr(torch, dtype), requires_grad=True)
    with LiveBytes() as live:
        operands = [weight.expand(1, tokens, heads, 64).contiguous() for heads in (8, 4, 4)]
        out = runtime.attention(plan, *operands, order="bshd")
        dout, (last, *firsts) = torch.ones_like(out), map(torch.autograd.graph.get_gradient_edge, (out, *operands))
        # As in a model, only autograd holds them by the time of backward.
        del out, operands
        torch.autograd.grad([last], firsts, [dout])
    return live.peak / predict(compiled_of(plan), "decoder").memory[dist.get_rank()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid", "allgather", "direct"])
def test_predicted_memory_is_near_what_each_rank_holds(ranks, strategy, dtype):
    assert ranks(4).run(measured_over_predicted, strategy, dtype) == pytest.approx([1] * 4, abs=0.15)
