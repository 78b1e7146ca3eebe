"""Under `inputs: local`, keys cross to a node once and are passed on there. Their gradients go back the same way."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import runtime
from planner.binding.bound_plan import BoundPlan
from runtime.comm.transport import Group
from tests.runtime.adapters.hf.test_local_inputs import assert_evened_out, assert_step_of_ddp, local_plan
from tests.runtime.attn import test_latent
from tests.runtime.kernels.device.test_schedule_rules import attention_calls, faults
from tests.support.attention_cases import Case, differences
from tests.support.interpreter import Interpreted, needs_interpreter
from tests.support.models import tiny, token_ids
from tests.support.plans import explained


def two_nodes():
    """`runtime.attention` takes only shared inputs, so their plans get the relays of two nodes of two ranks."""
    layer = BoundPlan.layer
    return patch.object(BoundPlan, "layer", lambda *args: replace(layer(*args), relay_nodes=np.arange(4) // 2))


def on_two_nodes(function, *args):
    with two_nodes():
        return function(*args)


def relayed(**keys):
    return Case(4, "direct", **{"layout": "contiguous", "rows": ((45,),), "heads": 2, "kv_heads": 1} | keys)


CASES = {
    "one round": relayed(),
    "many rounds": relayed(topology={"buffer_tokens": 7}, keep=True),
    "packed rows": relayed(rows=((3, 40, 2), (30, 9)), padding="left", layout="balanced", sinks=True),
    "both ways": relayed(mask="full", layout="zigzag", value_dim=3, head_rounds=2),
    "a prefix": relayed(mask="prefix_lm", prefix=30),
}


def check(pool, case):
    results = pool.run(on_two_nodes, differences, case)
    for result in results:
        assert "relay 1" in result["steps"]
        assert max(result["errors"].values()) <= 1e-9, result["errors"]
    assert sum(result["pairs"] for result in results) == results[0]["visible"]
    return results


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_the_oracles(ranks, name):
    check(ranks(4), CASES[name])


@needs_interpreter
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["many rounds", "packed rows"])
def test_so_are_those_of_the_triton_program(ranks, name):
    check(Interpreted(ranks(4)), CASES[name])


def test_explain_states_the_bytes_of_both_hops(ranks):
    results = check(ranks(4), case := CASES["many rounds"])
    stated = on_two_nodes(explained, case.spec())["attention"]["decoder"]
    assert [result["forward_bytes"] for result in results] == stated["sent_bytes"]
    assert [result["backward_bytes"] for result in results] == stated["backward_sent_bytes"]


def test_both_hops_keep_the_rules_of_nccl_and_hccl(ranks):
    assert faults(ranks(4).run(on_two_nodes, attention_calls, CASES["many rounds"])) == set()


def test_latents_are_relayed_too(ranks):
    results = ranks(4).run(on_two_nodes, test_latent.differences, "direct", "contiguous", ((37,),))
    assert max(result["error"] for result in results) < 1e-9
    assert sum(result["pairs"] for result in results) == results[0]["visible"]


def step_of_a_model(family):
    plan = local_plan(topology={"ranks_per_node": 2}, memory={"checkpoint": "layers"})
    model, rows = runtime.apply(plan, tiny(family)), [token_ids(1, length, seed=length) for length in (150, 4, 7, 2)]
    batches = [{"input_ids": ids, "labels": ids, "use_cache": False} for ids in rows]
    with patch.object(Group, "post", autospec=True, side_effect=Group.post) as post:
        assert_step_of_ddp(model, tiny(family), batches)
    return {call.args[1] for call in post.call_args_list}, runtime.stats(model)["local_tokens"]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_model_on_two_nodes_gets_the_gradients_of_ddp(ranks, family):
    steps, tokens = zip(*ranks(4).run(step_of_a_model, family), strict=True)
    assert {"relay 1", "fetch 1"} <= steps[-1]
    assert_evened_out(tokens)
