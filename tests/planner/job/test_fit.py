"""`planner fit`, as a user runs it."""

import json
from itertools import product
from pathlib import Path

import pytest
import yaml

from planner.spec.hardware import read_preset
from tests.support.configs import LLAMA_8B
from tests.support.plans import explained

LENGTH = 1 << 18


@pytest.fixture
def fit(run):
    def fit(*options, config=LLAMA_8B):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(config))
        return run("fit", "model", *map(str, options))

    return fit


def plans_of(result):
    status, out, errors = result
    assert status == 0, errors
    return json.loads(out)["plans"]


def test_the_plans_fit_are_sorted_and_are_what_explain_predicts(fit):
    plans = plans_of(fit("--devices", 16, "--length", "256k", "--json", "-o", "best.yaml"))
    speeds = [plan["spec"]["topology"]["dp"] * LENGTH / plan["step_seconds"] for plan in plans]
    assert (len(plans), speeds) == (3, sorted(speeds, reverse=True))
    assert yaml.safe_load(Path("best.yaml").read_text()) == plans[0]["spec"]
    for plan in plans:
        job, topology = explained(plan["spec"])["job"], plan["spec"]["topology"]
        assert topology["dp"] * topology["cp"] * topology.get("tp", 1) == 16
        assert (job["fits"], job["memory_bytes"]) == (True, plan["memory_bytes"])
        assert job["step_seconds"] == pytest.approx(plan["step_seconds"])


def test_no_job_of_a_plain_grid_is_faster_than_the_best(fit):
    best = plans_of(fit("--devices", 4, "--length", "128k", "--json"))[0]
    speeds = []
    memories = ({}, {"mlp_tiles": 8}, {"checkpoint": "layers"}, {"checkpoint": "layers", "offload": True})
    for (dp, cp, tp), memory in product([(1, 4, 1), (2, 2, 1), (4, 1, 1), (1, 2, 2), (2, 1, 2), (1, 1, 4)], memories):
        topology = {"dp": dp, "cp": cp, "tp": tp, "weights": "sharded"}
        spec = {"config": LLAMA_8B, "topology": topology, "sequences": {"text": {"length": "128k"}}, "memory": memory}
        speeds += [job["tokens_per_second"] for job in [explained(spec)["job"]] if job["fits"]]
    assert len(speeds) > 3
    assert best["tokens_per_second"] >= 0.995 * max(speeds)


def test_llama_3_8b_fits_five_million_tokens_on_eight_h100(fit):
    status, out, _ = fit("--devices", 8, "--hardware", "h100", "--length", "5M")
    assert status == 0
    assert all(words in out for words in ("predicted", "offload", "head_rounds", "it fits", "Left out"))


def test_the_longest_context_fits_and_a_little_more_does_not(fit):
    length = plans_of(fit("--devices", 2, "--json"))[0]["spec"]["sequences"]["text"]["length"]
    assert plans_of(fit("--devices", 2, "--length", length, "--json"))
    assert fit("--devices", 2, "--length", int(1.04 * length), "--json")[:2] == (1, '{"plans": []}\n')


def test_where_nothing_fits_it_names_the_cause_and_enough_devices(fit):
    large = LLAMA_8B | {"num_hidden_layers": 320}
    status, out, _ = fit("--devices", 4, "--length", "8k", "-o", "best.yaml", config=large)
    assert (status, Path("best.yaml").exists()) == (1, False)
    assert "Too large: the weights, gradients and optimizer state" in out
    assert "16 devices would do" in out
    assert [fit("--devices", count, "--length", "8k", config=large)[0] for count in (8, 16)] == [1, 0]


def test_a_layer_that_no_device_holds_is_not_mended_by_more_devices(fit):
    status, out, _ = fit("--devices", 4096, "--length", "8k", config=LLAMA_8B | {"intermediate_size": 1 << 23})
    assert status == 1
    assert "No number of devices would do" in out
    assert "the whole layers that FSDP2 gathers" in out


def test_keys_that_are_set_stay_and_a_batch_makes_the_steps_alike(fit):
    fixed = ("--set", "training.lora_rank=8", "--set", "memory={checkpoint: layers}", "--set", "topology.tp=1")
    plans = plans_of(fit("--devices", 8, "--length", "32k", "--batch", 4, "--top", 5, "--json", *fixed))
    for spec in (plan["spec"] for plan in plans):
        assert (spec["training"]["lora_rank"], spec["memory"]["checkpoint"], spec["topology"]["tp"]) == (8, "layers", 1)
        assert spec["topology"]["dp"] * spec["training"].get("micro_batches", 1) == 4
    assert sorted(plan["spec"]["topology"]["dp"] for plan in plans) == [1, 2, 4]


def test_a_multimodal_spec_gets_a_length_for_its_tower(fit):
    config = {
        "model_type": "qwen2_vl",
        "text_config": LLAMA_8B | {"model_type": "qwen2"},
        "vision_config": {"depth": 4},
    }
    (plan,) = plans_of(fit("--devices", 2, "--length", "16k", "--top", 1, "--json", config=config))
    assert explained(plan["spec"])["job"]["memory_bytes"] == plan["memory_bytes"]
    assert "the vision embedding and projector" in plan["left_out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--length", "long"), "--length is long"),
        (("--hardware", "h10"), "neither a file nor a preset"),
        (("--hardware", "old.yaml"), "has no memory_gib"),
        (("--set", "topology.cp=3"), "No dp x cp x tp of 8 devices agrees"),
        (("--set", "config.vocab_size=few"), "no usable vocab_size"),
        (("--length", "8k", "--set", "sequences.text.documents=[5, 6]"), "but sequences.text has 11"),
        (("-o", "small.yaml"), "small.yaml exists"),
    ],
)
def test_bad_input_is_named(fit, options, message):
    Path("old.yaml").write_text(yaml.safe_dump(read_preset("h100").model_dump(exclude={"memory_gib"})))
    status, _, errors = fit("--devices", 8, *options)
    assert status == 2
    assert message in errors
