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


def test_it_states_its_precision_and_the_trainers_arguments(fit):
    options = ("--devices", 8, "--length", "32k", "--batch", 16, "--set", "topology.dp=2")
    out = fit(*options)[1]
    assert all(
        words in out for words in ("all in bfloat16", "gradient_accumulation_steps=8", "A float32 model would need")
    )
    out = fit(*options, "--set", "training.master_weights=true")[1]
    assert all(words in out for words in ("float32 master weights and bfloat16 compute", "dtype=float32", "bf16=True"))


@pytest.mark.parametrize(
    ("stored", "item"),
    [({"load_in_4bit": True}, 0.5625), ({"load_in_8bit": True}, 1), ({"quant_method": "gptq", "bits": 4}, 0.5625)],
)
def test_a_quantised_model_is_priced_as_it_is_stored(fit, stored, item):
    options = ("--devices", 1, "--length", "2k", "--hardware", "rtx4090", "--json", "-o", "best.yaml")
    (plan,) = plans_of(fit(*options, config=LLAMA_8B | {"quantization_config": stored}))
    tables, adapters = 2 * 128256 * 4096, 41_943_040
    expected = (plan["parameters"] - tables) * item + 2 * tables + 4 * adapters
    assert plan["memory_parts"]["weights"] == pytest.approx(expected)
    assert explained("best.yaml")["job"]["memory_bytes"] == plan["memory_bytes"]


def test_muon_has_half_the_state_and_takes_longer_and_neither_it_nor_adafactor_is_cut(fit):
    def best(optimizer, devices):
        options = ("--devices", devices, "--length", "1k", "--hardware", "b200", "--json")
        return plans_of(fit(*options, "--set", f"training.optimizer={optimizer}"))

    (muon,), (adamw,) = best("muon", 1), best("adamw", 1)
    assert 2 * muon["parameters"] < muon["memory_parts"]["optimizer"] < 2.7 * muon["parameters"]
    assert muon["step_parts"]["optimizer"] > 2 * adamw["step_parts"]["optimizer"]
    for plan in (*best("muon", 4), *best("adafactor", 4)):
        assert (plan["spec"]["topology"]["weights"], plan["spec"]["topology"].get("tp")) == ("replicated", None)


def test_a_table_of_learned_positions_is_the_limit(fit):
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
    out = fit("--devices", 2, config=gpt2)[1]
    assert "is 1,024 tokens" in out
    assert "has learned 1,024 positions" in out
    status, _, errors = fit("--devices", 2, "--length", "2k", config=gpt2)
    assert (status, "has learned 1,024 positions" in errors) == (2, True)


def test_within_the_error_of_the_prediction_headroom_wins(fit):
    options = ("--devices", 4, "--length", "192k", "--set", "topology.cp=4", "--set", "topology.tp=1", "--json")
    (chosen,) = plans_of(fit(*options))
    # The same job, on a device that its peak nearly fills.
    tight = f"topology.device_memory={int(chosen['memory_bytes'] / 0.895)}"
    (leaner,) = plans_of(fit(*options, "--set", tight))
    assert leaner["memory_bytes"] < 0.95 * chosen["memory_bytes"]
    assert leaner["step_seconds"] < 1.02 * chosen["step_seconds"]


def test_it_writes_any_of_its_plans_and_a_page_of_them(fit):
    options = ("--devices", 8, "--length", "64k", "--json")
    plans = plans_of(fit(*options, "--plan", 2, "-o", "second.yaml", "--html", "plans.html"))
    assert yaml.safe_load(Path("second.yaml").read_text()) == plans[1]["spec"]
    assert Path("plans.html").read_text().count('class="stack"') == 2 * len(plans)
    assert "Add --output" in fit(*options, "--plan", 2)[2]
    assert (
        "the list ends with plan 1"
        in fit("--devices", 1, "--hardware", "b200", "--length", "1k", "--plan", 2, "-o", "other.yaml")[2]
    )


def test_the_page_of_a_plan_draws_its_job(run):
    assert run("explain", "whole-job", "--html", "job.html")[0] == 0
    page = Path("job.html").read_text()
    assert (page.count('class="stack"'), "\\n" in page) == (2, False)
