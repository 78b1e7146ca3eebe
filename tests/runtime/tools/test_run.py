"""`runtime run` applies the plan to what an unedited program makes."""

import json
import subprocess
import sys

import pytest

from planner.plan import compiled_of
from runtime.tools.launch.program import Program
from tests.support.launch import forked_run

START = """
import json, sys, torch
from tests.support.models import tiny
from tests.support.spies import computed_pairs
from tests.support.trainers import samples
model, data, losses = tiny(), samples(8, 0), []
optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.5), torch.utils.data.DataLoader(data, 2)
"""
PROGRAMS = {
    "accelerate": """
from accelerate import Accelerator
host = Accelerator(cpu=True)
model, optimizer, loader = host.prepare(model, optimizer, loader)
""",
    "fabric": """
from lightning import Fabric
import os
host = Fabric(accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]))
host.launch()
(model, optimizer), loader = host.setup(model, optimizer), host.setup_dataloaders(loader, use_distributed_sampler=False)
""",
    "bare": "import types; host = types.SimpleNamespace(backward=torch.Tensor.backward)",
}
LOOP = """
with computed_pairs() as pairs:
    for batch in loader:
        host.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
sys.stdout.write(json.dumps([losses, sum(pairs), sys.argv[1:], __name__]) + "\\n")
sys.stdout.flush()
"""


def results(*arguments, ranks=2):
    return [json.loads(line) for line in forked_run(*arguments, ranks=ranks).splitlines() if line.startswith("[[")]


def script(folder, name):
    (path := folder / f"with_{name}.py").write_text(START + PROGRAMS[name] + LOOP)
    return path


@pytest.mark.parametrize("name", ["accelerate", pytest.param("fabric", marks=pytest.mark.sweep)])
def test_an_unedited_loop_is_split_and_has_the_losses_of_one_process(tmp_path, name):
    ((expected, *_),) = results(script(tmp_path, "bare"), ranks=1)
    found = results("-m", "runtime", "run", "--cp", 2, script(tmp_path, name), "--set", "x", "--help")
    for losses, pairs, arguments, module in found:
        assert losses == pytest.approx(expected, rel=1e-4)
        assert 0 < pairs < 0.6 * sum(each[1] for each in found)
        assert (arguments, module) == (["--set", "x", "--help"], "__main__")


def test_a_program_that_trains_unwrapped_is_stopped_in_its_first_step(tmp_path):
    with pytest.raises(AssertionError, match="The program trains, but runtime run has wrapped no model"):
        results("-m", "runtime", "run", "--cp=2", script(tmp_path, "bare"))


@pytest.mark.sweep
@pytest.mark.parametrize(("code", "status", "words"), [("raise ValueError('x')", 1, "Traceback"), ("exit(7)", 7, "")])
def test_the_programs_errors_stay_its_own(tmp_path, code, status, words):
    (path := tmp_path / "fails.py").write_text(code)
    command = [sys.executable, "-m", "runtime", "run", "--cp=1", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, words in done.stderr) == (status, True)


@pytest.mark.parametrize(
    ("line", "cp", "name", "arguments"),
    [
        ("spec.yaml a.py -m x --cp 3", 4, "a.py", ["-m", "x", "--cp", "3"]),
        ("spec.yaml --set topology.cp=2 -m json.tool a.py", 2, "json.tool", ["a.py"]),
        ("--set=topology.cp=2 llama3-8b-128k a.py", 2, "a.py", []),
        ("--cp 8 a.py spec.yaml", 8, "a.py", ["spec.yaml"]),
        ("--cp=8 spec.yaml a.py", 8, "a.py", []),
        ("--cp 8 -m json.tool", 8, "json.tool", []),
    ],
)
def test_the_command_line(tmp_path, monkeypatch, line, cp, name, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text("topology: {cp: 4}")
    (tmp_path / "a.py").touch()
    program = Program.read(line.split())
    assert (compiled_of(program.plan).spec.topology.cp, program.name, program.arguments) == (cp, name, arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.py", "A spec or a program is missing"),
        ("-m json.tool", "A spec or a program is missing"),
        ("train.py --lr 1", "--lr is no option of runtime run"),
        ("--cp 2 absent.py", "There is no script absent.py"),
        ("--cp 2 -m absent.module", "There is no module absent.module"),
        ("--cp", "--cp needs a value"),
        ("--cp none -m json.tool", "topology.cp"),
    ],
)
def test_a_bad_command_line_is_explained(line, message):
    with pytest.raises(ValueError, match=message):
        Program.read(line.split())


@pytest.mark.sweep
def test_under_local_inputs_each_rank_has_the_losses_of_ddp(tmp_path):
    (spec := tmp_path / "local.yaml").write_text("{inputs: local, topology: {cp: 2}}")
    expected = sorted(losses for losses, *_ in results(script(tmp_path, "accelerate")))
    found = sorted(losses for losses, *_ in results("-m", "runtime", "run", spec, script(tmp_path, "accelerate")))
    assert expected[0] != pytest.approx(expected[1], rel=1e-2)
    assert found == [pytest.approx(losses, rel=1e-4) for losses in expected]
