"""Installed outside the checkout, seqplan explains a shipped spec and wraps a model."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.launch import ROOT

WRAP = """
import sys, torch, transformers, planner, runtime
assert planner.__file__.startswith(sys.argv[1]) and runtime.__file__.startswith(sys.argv[1])
sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.arange(7)[None]
before = model(ids, labels=ids).loss
after = runtime.apply(planner.compile({"topology": {"cp": 1}}), model)(ids, labels=ids)
print(type(after.logits).__name__, torch.allclose(before, after.loss))
"""


def run(*command, timeout=300, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    return result.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_works(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    for name in ("planner", "runtime", "specs", "docs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project)
        requirement = next(tmp_path.glob("seqplan-*.whl"))
    else:
        git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the project"]):
            run(*git, *command)
        requirement = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", site, requirement)
    shutil.rmtree(project)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert "131,072 tokens" in run(sys.executable, site / "bin" / "planner", "explain", "llama3-8b-128k", **outside)
    assert run(sys.executable, "-c", WRAP, site, **outside) == "Deferred True\n"
