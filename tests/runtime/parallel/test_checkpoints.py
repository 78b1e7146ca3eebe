"""What a run with cut weights saves, a run of another shape resumes, and a process without seqplan loads."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import runtime
from tests.support.models import tiny, token_ids
from tests.support.stack import assert_same_weights, plan_of, swept, with_lora

TIED = {"tie_word_embeddings": True, "vocab_size": 62}


def adam(model):
    # With the usual eps, a gradient that is only rounding noise moves its weight as far as any other.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, foreach=False)


def train(model, optimizer, seeds):
    for seed in seeds:
        ids = token_ids(2, 11, seed)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def one_process(steps):
    model = tiny(**TIED)
    return train(model, adam(model), range(steps))


def save(topology, folder):
    model = runtime.apply(plan_of(**topology), tiny(**TIED))
    train(model, optimizer := adam(model), range(2))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp"
    )
    model.save_pretrained(folder / "pretrained")


def resume(topology, folder):
    model = runtime.apply(plan_of(**topology), tiny(seed=1, **TIED))
    weights, moments = get_state_dict(model, optimizer := adam(model))
    dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=folder / "dcp")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same_weights(train(model, optimizer, [2]).state_dict(), one_process(3))


@pytest.mark.parametrize(
    ("size", "before", "after"),
    [
        (2, {"cp": 2, "weights": "sharded"}, {"cp": 4, "weights": "sharded"}),
        swept(2, {"cp": 2}, {"cp": 4}),
        swept(4, {"cp": 2, "tp": 2, "weights": "sharded"}, {"cp": 4, "weights": "sharded"}),
    ],
    ids=str,
)
def test_saved_at_cp_2_resumes_at_cp_4_and_loads_without_seqplan(ranks, tmp_path, size, before, after):
    ranks(size).run(save, before, tmp_path)
    ranks(4).run(resume, after, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same_weights(loaded.state_dict(), one_process(2))
    dcp.load({"model": (state := tiny(seed=1, **TIED).state_dict())}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same_weights(state, loaded)
    # A pickle names each module that it needs.
    for path in filter(lambda path: path.is_file(), tmp_path.glob("*/*")):
        assert not any(word in path.read_bytes() for word in (b"runtime.", b"planner.", b'"seqplan"')), path


def save_adapter(folder):
    model = runtime.apply(plan_of(cp=2, weights="sharded"), with_lora(tiny()))
    train(model, adam(model), [0]).save_pretrained(folder)
    with pytest.raises((ValueError, RuntimeError), match="should be a directory"):
        model.save_pretrained(folder / "adapter_config.json")


def test_a_sharded_adapter_is_saved_whole_and_a_failure_reaches_every_rank(ranks, tmp_path):
    from peft import PeftModel

    ranks(2).run(save_adapter, tmp_path)
    reference = with_lora(tiny())
    assert_same_weights(
        PeftModel.from_pretrained(tiny(), tmp_path).state_dict(), train(reference, adam(reference), [0])
    )
