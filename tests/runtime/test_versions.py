"""On MindSpeed's versions the core trains, and what needs newer ones says so. `make test-mindspeed` runs this there."""

import copy
import os
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import planner
import runtime


@pytest.mark.skipif("EXPECTED_VERSIONS" not in os.environ, reason="only make test-mindspeed sets up older versions")
def test_installing_seqplan_replaced_neither_torch_nor_transformers():
    assert f"torch {torch.__version__}, transformers {transformers.__version__}" == os.environ["EXPECTED_VERSIONS"]


def step_by_hand():
    plan = planner.compile({"topology": {"cp": 2}, "attention": {"decoder": {}}}).bind({"text": 37})
    reference = nn.Sequential(nn.Linear(8, 32), nn.Linear(16, 11)).double()
    model, x, targets = copy.deepcopy(reference), torch.randn(1, 37, 8).double(), torch.randint(11, (1, 37))

    def logits(model, x, attend):
        q, k, v = model[0](x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        return model[1](attend(q, k, v).transpose(1, 2).flatten(2))

    def dense(q, k, v):
        return F.scaled_dot_product_attention(q, *(t.repeat_interleave(2, 1) for t in (k, v)), is_causal=True)

    F.cross_entropy(logits(reference, x, dense)[0], targets[0]).backward()
    runtime.average_gradients(plan, model)
    local = logits(model, runtime.shard(plan, x, 1), lambda *qkv: runtime.attention(plan, *qkv))
    runtime.cross_entropy(plan, local, runtime.shard(plan, targets, 1)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    return local.shape[1]


def test_the_core_trains_with_grouped_heads_beside_transformers(ranks):
    assert sorted(ranks(2).run(step_by_hand)) == [18, 19]


@pytest.mark.parametrize(
    "call", [runtime.apply, lambda plan, model: runtime.check(plan, model, {})], ids=["apply", "check"]
)
@pytest.mark.parametrize(("torch_is", "needed"), [("2.7.1", "torch 2.11"), ("2.13.0", "transformers 5.27")])
def test_wrapping_names_the_release_that_it_needs(call, torch_is, needed):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    versions = patch("torch.__version__", torch_is), patch("transformers.__version__", "4.57.1")
    with versions[0], versions[1], pytest.raises(ValueError, match=f"runtime.apply.* needs {needed} or later, but"):
        call(planner.compile({"topology": {"cp": 1}}), model)
