"""Every plan that `planner fit` lists runs, with the numbers of one process."""

import copy
import json
import random

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import planner
import runtime
from benchmarks.model_sweep.compare import batch_of
from benchmarks.model_sweep.tiny import TASKS, tiny_model
from planner.backend import FAMILIES
from planner.cli.main import app
from planner.job.architecture import Architecture
from planner.job.limits import can_tile
from planner.plan import compiled_of
from runtime.wrapper.memory.tiles import prepare_tiles
from tests.support.models import assert_same_gradients

TYPES = ["llama", "bert", "opt", "gpt2", "mixtral", "gemma2", "lfm2", "phi3", "starcoder2", "deepseek_v3"]


def built(name):
    return tiny_model(name, "masked" if name in ("bert", "modernbert") else "causal").float()


def listed(folder, name):
    """On a device so small that the plans need the memory keys, and on one of a drawn size."""

    def fit(*options):
        words = ["fit", str(folder), "--devices=2", "--length=64", "--set=dtype=float32", "--json", *options]
        return json.loads(CliRunner().invoke(app, words).stdout)["plans"]

    built(name).config.save_pretrained(folder)
    plans = fit("--set=batch=64")
    size, share = plans[0]["memory_bytes"], random.Random(name).uniform(0.6, 0.8)
    while found := fit("--set=batch=64", f"--set=topology.device_memory={int(size := size * share)}"):
        plans += found
    return list(
        {
            json.dumps(plan["spec"] | {"topology": plan["spec"]["topology"] | {"device_memory": None}}): 0
            for plan in plans
        }
    )


def one_step(name, text):
    spec, reference, (batch, _) = json.loads(text), built(name), batch_of("plain")
    model = runtime.apply(planner.compile(spec), copy.deepcopy(reference))
    dp = spec["topology"]["dp"]
    loss = model(**{key: x.chunk(dp)[dist.get_rank() % dp] for key, x in batch.items()}).loss
    loss.backward()
    (expected := reference(**batch).loss).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", TYPES)
def test_the_plans_of_a_tiny_model_run(ranks, tmp_path, name):
    specs = listed(tmp_path, name)
    assert len(specs) > 1
    for text in random.Random(0).sample(specs, min(len(specs), 5)):
        ranks(2).run(one_step, name, text)


@pytest.mark.sweep
def test_tiles_are_offered_only_to_families_that_take_them():
    compiled = compiled_of(planner.compile({"topology": {"cp": 2}, "memory": {"mlp_tiles": 2}}))
    names = [name for name in FAMILIES if name in {*TASKS["causal"], *TASKS["masked"]} and not FAMILIES[name].decoder]
    offered = [name for name in names if can_tile(Architecture(name, (), 0, False, 0, 0))]
    assert len(offered) > 30
    for name in offered:
        assert prepare_tiles(compiled, built(name)), name
