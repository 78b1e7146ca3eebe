"""What `explain` and `fit` say of `topology.ep`."""

import json
from pathlib import Path

import pytest

import planner
from tests.planner.job.test_estimate import job_of, spec_of

EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "num_experts": 128}
EXPERTS |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768}


def test_a_rank_holds_its_share_of_the_experts_and_sends_its_tokens_to_the_others():
    whole, split = (job_of(config=EXPERTS, length=8192, topology={"ep": ep}) for ep in (1, 8))
    of_experts = 4 * 128 * 3 * 2048 * 768 * 2
    assert whole["memory_parts"]["weights"] - split["memory_parts"]["weights"] == pytest.approx(of_experts * 7 / 8)
    found = split["experts"]
    assert (found["layers"], found["experts_on_a_rank"], "experts" in whole) == (4, 16, False)
    assert 1 < found["skew"] < 1.5
    assert found["all_to_all_bytes"] == pytest.approx(1024 * 8 * 2048 * 2 * 7 / 8 * found["skew"], abs=2)
    text = planner.compile(spec_of(EXPERTS, 8192, {"ep": 8})).explain()
    assert "16 on each of 8 ranks, in 4 layers" in text
    assert "experts' all-to-all" in text


def test_ep_must_divide_the_experts():
    with pytest.raises(planner.SpecError, match="ep is 8, which does not divide the model's 12 experts"):
        job_of(config=EXPERTS | {"num_experts": 12}, topology={"ep": 8})


@pytest.mark.sweep
def test_deepseek_v3_fits_on_512_devices_with_its_experts_split(run):
    Path("config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))
    status, out, _ = run("fit", "config.json", "--devices", "512", "--length", "128k", "--json")
    plans = json.loads(out)["plans"]
    assert (status, plans[0]["parameters"]) == (0, pytest.approx(671e9, rel=0.01))
    assert all(plan["spec"]["topology"]["ep"] > 1 for plan in plans)
