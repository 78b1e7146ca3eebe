"""`apply` keeps the model's face, refuses what it cannot split, and keeps its ranks in step."""

import inspect
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.models import tiny, token_ids
from tests.support.observer import Observer
from tests.support.training_steps import compare_step, pair

IDS = token_ids(1, 16)


def alone(model, **spec):
    return runtime.apply(planner.compile({"topology": {"cp": 1}, **spec}), model)


def test_the_model_keeps_its_identity_keys_and_signature(tmp_path):
    model, reference = tiny(), tiny()
    twin = type(model)(model.config)
    assert alone(model) is model
    assert list(model.state_dict()) == list(reference.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert twin(IDS).logits.shape == (1, 16, 61)
    model.save_pretrained(tmp_path)
    assert "seqplan" not in (tmp_path / "config.json").read_text()


def test_a_second_apply_is_refused():
    with pytest.raises(ValueError, match="context-parallel already"):
        alone(alone(tiny()))


def test_a_spec_that_contradicts_the_model_is_refused():
    with pytest.raises(planner.SpecError, match=r"attention\.decoder\.heads is 9, but the model has 4"):
        alone(tiny(), attention={"decoder": {"heads": 9}})


def test_attention_switched_away_after_apply_is_refused():
    model = alone(tiny())
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="switched to sdpa"):
        model(IDS)


def test_an_unknown_attention_argument_is_refused():
    model = alone(tiny())
    hook = lambda _, args, kwargs: (args, kwargs | {"temperature": 2.0})  # noqa: E731
    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.raises(ValueError, match="LlamaAttention passes temperature to attention"):
        model(IDS)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"loss_mask": IDS}, "loss_mask"),
        ({"labels": IDS[:, :8]}, r"labels has shape \[1, 8\]"),
        ({"labels": IDS + 100}, "the vocabulary runs from 0 to 60"),
        ({"attention_mask": torch.tensor([[1] * 8 + [-1] * 8])}, "values other than 0 and 1"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "cu_seq_lens_q ends at 12"),
        ({"labels": IDS, "num_items_in_batch": -1}, "num_items_in_batch is -1"),
    ],
)
def test_a_batch_that_cannot_be_honoured_is_refused_by_name(batch, message):
    with pytest.raises(ValueError, match=message):
        alone(tiny())(IDS, **batch)


def disagreement(fault):
    model, reference = pair(topology={"cp": 2})
    odd, batch = dist.get_rank() == 1, {"input_ids": IDS, "labels": IDS}
    used = model
    if fault == "plan":
        used, _ = pair(topology={"cp": 2, "strategy": "ulysses" if odd else "ring"})
    elif odd:
        batch |= {
            "token": {"input_ids": IDS.index_fill(1, torch.tensor(3), 0)},
            "length": {"input_ids": IDS[:, :9], "labels": IDS[:, :9]},
            "labels": {"labels": None},
            "bad batch": {"input_ids": IDS + 100},
        }[fault]
    with pytest.raises(ValueError, match=r"(?i)rank 1|vocabulary|ranks 0, 1") as caught:
        used(**batch)
    assert all(parameter.grad is None for parameter in used.parameters())
    compare_step(model, reference, input_ids=IDS, labels=IDS)
    return str(caught.value)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("token", "input_ids"),
        ("length", "shape"),
        ("labels", "labels"),
        ("plan", "the plan"),
        ("bad batch", "vocabulary"),
    ],
)
def test_ranks_that_disagree_all_raise_and_the_next_batch_works(ranks, size, fault, named):
    assert all(named in message for message in ranks(size).run(disagreement, fault))


def dropout_run(equal_seeds, checkpointing):
    model, _ = pair("gpt2", topology={"cp": 2}, attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.5)
    if checkpointing:
        model.gradient_checkpointing_enable()
    masks, losses = [], []
    model.transformer.drop.register_forward_hook(Observer(lambda _, args, out: masks.append(str((out == 0).tolist()))))
    torch.manual_seed(0 if equal_seeds else dist.get_rank())
    for _ in range(2):
        loss = model(input_ids=IDS, labels=IDS).loss
        loss.backward()
        losses.append(loss.item())
    return masks, losses, model.transformer.wte.weight.grad


@pytest.mark.filterwarnings("ignore:attention.decoder runs on the slower")
@pytest.mark.parametrize("equal_seeds", [True, False])
def test_dropout_differs_by_rank_and_step_and_is_replayed_by_checkpointing(ranks, equal_seeds):
    masks, losses, gradients = zip(*ranks(4).run(dropout_run, equal_seeds, False), strict=True)
    assert len({mask for own in masks for mask in own}) == 4 * 2
    assert losses.count(losses[0]) == 4
    _, replayed_losses, replayed = ranks(4).run(dropout_run, equal_seeds, True)[0]
    assert replayed_losses == losses[0]
    torch.testing.assert_close(replayed, gradients[0])


def test_a_model_without_dropout_leaves_the_callers_random_stream_alone():
    model = alone(tiny())
    before = torch.get_rng_state()
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_transformers_that_is_too_old_is_named():
    model, plan = tiny(), planner.compile({"topology": {"cp": 1}})
    with (
        patch.object(sys.modules["transformers"], "__version__", "4.56.0.dev0"),
        pytest.raises(ValueError, match=r"needs transformers 4\.57 or later, but 4\.56\.0\.dev0"),
    ):
        runtime.apply(plan, model)
