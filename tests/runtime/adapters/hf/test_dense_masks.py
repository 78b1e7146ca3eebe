"""A mask of pairs decides alone who sees whom, in whatever form and to whichever model the user gives it."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers.masking_utils import create_causal_mask

import planner
import runtime
from benchmarks.model_sweep.compare import TOKENS, TOLERANCE, batch_of, difference, linear_work, step
from benchmarks.model_sweep.tiny import tiny_model
from tests.support.families import plan_of

# A prompt and two answers, each of which goes on from the prompt's positions.
BRANCH = torch.arange(TOKENS) // 7
POSITIONS = torch.tensor([*range(14), *range(7, 14)]).repeat(2, 1)
CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
TREE = CAUSAL & ((BRANCH == 0) | (BRANCH[:, None] == BRANCH))


def additive(visible):
    return torch.zeros(2, 1, *visible.shape, dtype=torch.float64).masked_fill(~visible, -1e30)


def by_layer_type():
    """The windowed layers get a mask that is no window, and differs from the others'."""
    padding = (torch.arange(TOKENS) >= torch.tensor([[0], [3]])).long()
    return {"full_attention": additive(TREE), "sliding_attention": additive(CAUSAL), "linear_attention": padding}


def tree_batch(mask):
    return batch_of("plain")[0] | {"position_ids": POSITIONS, "attention_mask": mask}


def share_of_work(model, reference, batch, weighted=None):
    """Of one process's in the layers, once the loss and every gradient are found equal."""
    assert difference(step(model, [(1, batch)]), step(reference, weighted or [(1, batch)])) < TOLERANCE
    plain = batch_of("plain")[0]
    return linear_work(model.base_model, plain) / linear_work(reference.base_model, plain)


def given_mask(name, task, form, **spec):
    reference = tiny_model(name, task)
    model = runtime.apply(plan_of(**spec), copy.deepcopy(reference))
    return share_of_work(model, reference, tree_batch(by_layer_type() if form == "dict" else additive(TREE)))


@pytest.mark.parametrize(
    ("name", "task", "form"),
    [
        ("gemma2", "causal", "dict"),
        ("gemma2", "causal", "tensor"),
        ("gpt_neox", "causal", "tensor"),  # It has no family.
        ("qwen3_next", "causal", "tensor"),
        ("smollm3", "causal", "dict"),
    ],
)
def test_positions_that_go_back_under_a_mask_mark_no_documents(ranks, name, task, form):
    assert sum(ranks(2).run(given_mask, name, task, form)) < 1.1


def test_a_decoders_mask_is_not_given_to_its_cross_attention(ranks):
    assert sum(ranks(2).run(given_mask, "whisper", "causal", "tensor")) < 1.1


@pytest.mark.parametrize(("name", "task"), [("qwen3_next", "causal"), ("qwen2_vl", "image-text")])
def test_hybrid_and_multimodal_models_take_a_mask_for_each_layer_type(ranks, name, task):
    assert sum(ranks(2).run(given_mask, name, task, "dict")) < 1.1


def unshared():
    with pytest.warns(UserWarning, match="a mask or positions of its own"):
        return given_mask("gemma2", "causal", "dict", sequences={"text": {"share_prefixes": True}})


def test_prefixes_are_not_shared_under_a_dict_of_masks(ranks):
    assert sum(ranks(2).run(unshared)) < 1.1


def on_one_rank_of_local_inputs():
    reference = tiny_model("gemma2")
    plan = planner.compile({"inputs": "local", "topology": {"cp": 2}})
    model = runtime.apply(plan, copy.deepcopy(reference))
    short = torch.arange(4, 7)[None]
    batches = [tree_batch(by_layer_type()), {"input_ids": short, "labels": short}]
    _, *found = step(model, [(1, batches[dist.get_rank()])])
    loss, *expected = step(reference, [(0.5, batch) for batch in batches])
    return difference([loss, *found], [loss, *expected])


def test_under_local_inputs_one_ranks_dict_keeps_the_step_at_home(ranks):
    assert max(ranks(2).run(on_one_rank_of_local_inputs)) < TOLERANCE


def built_by_the_users_code(name):
    def in_tree(row, head, query, key):
        return (key < 7) | (query // 7 == key // 7)

    def forward(self, input_ids, position_ids=None, **others):
        mask = additive(TREE)
        if name == "qwen2":
            given = dict.fromkeys(("past_key_values", "attention_mask"))
            embeddings = self.get_input_embeddings()(input_ids)
            mask = {"full_attention": create_causal_mask(self.config, embeddings, and_mask_function=in_tree, **given)}
        return stock.forward(self, input_ids=input_ids, position_ids=position_ids, attention_mask=mask, **others)

    reference = tiny_model(name)
    stock = type(reference)
    reference.__class__ = type("TreeModel", (stock,), {"forward": forward})
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    return share_of_work(model, reference, batch_of("plain")[0] | {"position_ids": POSITIONS})


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "qwen2"])
def test_a_mask_that_a_subclass_builds_decides_alone(ranks, name):
    assert sum(ranks(2).run(built_by_the_users_code, name)) < 1.1


def built_by_stock_code(with_mask):
    reference, (batch, weighted) = tiny_model("paligemma", "image-text").eval(), batch_of("packed")
    batch |= {"attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else {}
    return share_of_work(runtime.apply(plan_of(), copy.deepcopy(reference)), reference, batch, weighted)


@pytest.mark.parametrize("with_mask", [False, True])
def test_a_mask_that_stock_code_builds_keeps_packed_documents_apart(ranks, with_mask):
    """In transformers 4, PaliGemma hands its decoder a dense mask. Without one to go by, that has a spare column."""
    assert sum(ranks(2).run(built_by_stock_code, with_mask)) < 1.1
