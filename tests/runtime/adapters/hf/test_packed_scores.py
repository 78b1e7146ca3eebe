"""A sequence classifier gives each document of a pack the score that it gets alone."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import runtime
from benchmarks.model_sweep.tiny import tiny_model
from tests.support.families import plan_of
from tests.support.models import assert_close, assert_same_gradients, restarting_positions, token_ids
from tests.support.spies import computed_pairs

ROWS = [(7, 1, 12), (4, 11, 5)]


def classifier(name):
    config = tiny_model(name, "masked" if "bert" in name else "causal").config
    config.num_labels, config.pad_token_id = 3, 0
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    for parameter in (x for x in model.parameters() if x.ndim > 1):
        parameter.data.normal_(std=0.2)
    return model.float().eval()


def scored(name, spec):
    """The last document is padding, and the one before it ends in a padding token."""
    reference, ids = classifier(name), token_ids(2, 20)
    model = runtime.apply(plan_of(2, **spec), copy.deepcopy(reference))
    ids[1, 14:], mask = 0, torch.arange(20) < torch.tensor([[20], [15]])
    documents = [x for row, sizes in zip(ids, ROWS, strict=True) for x in row.split(sizes)][:5]
    labels = torch.tensor([0, 2, 1, 1, 2])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": restarting_positions(ROWS)}
    own = slice(None)
    if dist.get_world_size() == 4:
        replica = dist.get_rank() // 2
        batch, own = {key: x[replica, None] for key, x in batch.items()}, slice(3 * replica, 3 * replica + 3)
    with computed_pairs() as pairs:
        output = model(**batch, labels=labels[own])
    output.loss.backward()
    expected = torch.cat([reference(x[None], position_ids=torch.arange(len(x))[None]).logits for x in documents])
    (loss := F.cross_entropy(expected, labels)).backward()
    assert_close(output.logits, expected[own])
    assert_close(output.loss, loss)
    assert_same_gradients(model, reference)
    with torch.no_grad():
        assert_close(model(**batch).logits, expected[own])
    with pytest.raises((ValueError, RuntimeError), match=r"labels has shape|batch_size"):
        model(**batch, labels=labels[:1])
    return sum(pairs)


@pytest.mark.parametrize(
    ("name", "size", "spec"),
    [
        ("llama", 2, {}),
        ("roberta", 2, {}),
        *(pytest.param(name, 2, {}, marks=pytest.mark.sweep) for name in ("bert", "modernbert", "gpt2", "qwen3_next")),
        pytest.param("qwen3", 2, {"sequences": {"text": {"share_prefixes": True}}}, marks=pytest.mark.sweep),
        pytest.param("qwen3", 4, {"topology": {"weights": "sharded"}}, marks=pytest.mark.sweep),
        pytest.param("bert", 4, {}, marks=pytest.mark.sweep),
    ],
)
def test_each_document_has_the_score_and_the_gradients_that_it_has_alone(ranks, name, size, spec):
    pairs = ranks(size).run(scored, name, spec)
    assert max(pairs) < 0.8 * sum(pairs)
