"""The whole job's memory and time follow the textbook counts, and each key moves the part that it should."""

import json

import pytest

import planner
from benchmarks.job import published
from tests.support.configs import LLAMA, LLAMA_8B
from tests.support.plans import explained

GIB, PARAMETERS, TOKENS = 1 << 30, 8_030_261_248, 1 << 17


def spec_of(config=LLAMA_8B, length=TOKENS, topology=None, **sections):
    topology = {"cp": 8, "dp": 1, "strategy": "ring", "hardware": "h100", **(topology or {})}
    return {"config": config, "topology": topology, "sequences": {"text": {"length": length}}, **sections}


def job_of(**keys):
    return explained(spec_of(**keys))["job"]


def state_of(job):
    return sum(job["memory_parts"][name] for name in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize(
    ("training", "weights", "bytes_each"),
    [
        ({}, "replicated", 8),
        ({}, "sharded", 8 / 8),
        ({"master_weights": True}, "sharded", 16 / 8),
        ({"optimizer": "sgd"}, "replicated", 4),
        ({"optimizer": "adamw_8bit"}, "replicated", 6),
        ({"lora_rank": 16}, "replicated", 2 + 16 * 41_943_040 / PARAMETERS),
    ],
)
def test_a_parameter_takes_the_usual_bytes(training, weights, bytes_each):
    job = job_of(topology={"weights": weights}, training=training | {"micro_batches": 2})
    assert state_of(job) == pytest.approx(bytes_each * PARAMETERS, rel=1e-3)


def test_checkpoints_are_one_hidden_state_a_layer_and_offload_moves_them_to_the_host():
    keys = {"length": 8 * TOKENS, "topology": {"weights": "sharded"}}
    kept, moved = (job_of(**keys, memory={"checkpoint": "layers", "offload": each}) for each in (False, True))
    assert (kept["host_bytes"], moved["host_bytes"]) == (0, 8 * 32 * GIB)
    assert [job["memory_parts"]["activations"] / GIB for job in (kept, moved)] == pytest.approx([32, 2], abs=0.1)


def test_each_memory_key_saves_memory_and_costs_time():
    memory, jobs = {}, []
    for keys in ({}, {"checkpoint": "layers"}, {"offload": True}, {"mlp_tiles": 16}, {"head_rounds": 4}):
        memory = memory | keys
        jobs.append(job_of(length=8 * TOKENS, topology={"weights": "sharded"}, memory=memory))
    sizes, seconds = ([job[key] for job in jobs] for key in ("memory_bytes", "step_seconds"))
    assert sizes == sorted(set(sizes), reverse=True)
    assert seconds[:4] == sorted(seconds[:4])
    assert [job["fits"] for job in jobs] == [False, False, True, True, True]


def test_mfu_counts_six_operations_a_weight_and_the_visible_pairs():
    job = job_of(memory={"checkpoint": "layers"}, topology={"dp": 2})
    linear, pairs = 6 * (PARAMETERS - 128256 * 4096) * TOKENS, 12 * 32 * 4096 * TOKENS * (TOKENS + 1) / 2
    assert job["mfu"] == pytest.approx((linear + pairs) / (job["step_seconds"] * 8 * 989e12), rel=1e-3)
    assert job["tokens_per_second"] == pytest.approx(2 * TOKENS / job["step_seconds"])
    assert sum(job["step_parts"].values()) == pytest.approx(job["step_seconds"])


def test_traffic_shows_where_no_computation_hides_it():
    def share(part, **keys):
        job = job_of(**keys)
        return job["step_parts"].get(part, 0) / job["step_seconds"]

    sharded = {"weights": "sharded", "dp": 4}
    assert share("weights and gradients", length=512, topology=sharded | {"cp": 1, "dp": 32}) > 0.3
    assert share("weights and gradients", length=8 * TOKENS, topology=sharded) < 0.001
    assert share("tensor parallelism", topology={"tp": 2}) > share("tensor parallelism") == 0


def test_a_job_that_does_not_fit_says_so_even_under_a_memory_limit():
    spec = spec_of(topology={"memory_limit": "80GiB"})
    assert explained(spec)["job"]["fits"] is False
    assert "does not fit in 79.6 GiB" in planner.compile(spec).explain()
    assert job_of(topology={"device_memory": "200GiB"})["fits"] is True


def test_checkpoints_that_overfill_the_host_do_not_fit():
    memory, topology = {"checkpoint": "layers", "offload": True}, {"device_memory": "1TiB"}
    spec = spec_of(length=64 * TOKENS, topology=topology, memory=memory)
    assert explained(spec)["job"]["fits"] is False
    assert "2.0 TiB of checkpoints on a node of its 2.0 TiB, which does not fit" in planner.compile(spec).explain()


def test_a_saved_plan_prices_the_job_without_the_models_folder(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"time_step_limit": [0, float("inf")]}))
    plan = planner.compile(spec_of(None) | {"model": str(tmp_path), "config": {"num_hidden_layers": 12}})
    plan.save(tmp_path / "plan.json")
    config.unlink()
    assert explained(tmp_path / "plan.json")["job"] == explained(plan)["job"]
    assert explained(plan)["job"] == job_of(config=LLAMA_8B | {"num_hidden_layers": 12})


@pytest.mark.parametrize("size", ["many", -1])
def test_a_config_without_a_size_is_explained_and_names_it(size):
    spec = spec_of(LLAMA | {"vocab_size": 9, "intermediate_size": size})
    assert "job" not in explained(spec)
    assert "Add --set config.intermediate_size=N" in planner.compile(spec).explain()


def test_offload_needs_checkpoints():
    with pytest.raises(planner.SpecError, match=r"memory\.offload moves checkpoints, and there are none"):
        planner.compile(spec_of(memory={"offload": True}))


def test_trls_run_is_predicted_within_a_fifth():
    run = published.RUNS["TRL, Qwen3-8B, 1M, 8 H100"]
    job = published.predicted(run)
    assert (job.seconds, job.peak.total) == pytest.approx((380, 56.2e9), rel=0.2)
