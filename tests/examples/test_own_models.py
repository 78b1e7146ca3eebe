"""The examples for people's own models run under torchrun, without transformers, and match one process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.sweep
@pytest.mark.parametrize(("example", "cases", "tolerance"), [("small_gpt", 1, 1e-4), ("cpm_attention", 4, 1e-9)])
def test_example_prints_a_difference_within_the_tolerance(tmp_path, example, cases, tolerance):
    (tmp_path / "transformers.py").write_text("raise ModuleNotFoundError('transformers')")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node", "2", ROOT / "examples" / f"{example}.py"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    differences = re.findall(r"difference from one process.*: (\S+)", result.stdout)
    assert len(differences) == cases
    assert all(float(difference) <= tolerance for difference in differences)
