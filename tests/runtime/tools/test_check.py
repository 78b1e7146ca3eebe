"""`runtime.check` and its command pass what is right, and find what is wrong."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import planner
import runtime
from planner.plan import compiled_of
from runtime.attn.rank_schedule import RankSchedule
from runtime.tools.checking.command import check_spec
from runtime.tools.checking.report import Report
from tests.support.launch import forked_run
from tests.support.models import restarting_positions, tiny, token_ids
from tests.support.plans import small_spec

IDS = token_ids(2, 16)
BATCHES = {
    "plain": {"input_ids": IDS, "labels": IDS},
    "no labels": {"input_ids": IDS},
    "packed": {"input_ids": IDS, "labels": IDS, "position_ids": restarting_positions([[5, 8, 3], [1, 15]])},
    "left padding": {"input_ids": IDS, "labels": IDS, "attention_mask": (torch.arange(16) >= torch.tensor([[0], [5]]))},
}


def checked(batch, **spec):
    model = tiny(seed=dist.get_rank(), attention_dropout=0.5)
    before = copy.deepcopy(model.state_dict())
    report = runtime.check(planner.compile({"topology": {"cp": 2}, **spec}), model, BATCHES[batch])
    assert model.training
    assert model.config._attn_implementation == "eager"
    assert all(p.grad is None and torch.equal(p, before[name]) for name, p in model.named_parameters())
    return report.ok, str(report)


@pytest.mark.parametrize("batch", BATCHES)
def test_a_right_model_passes_and_is_left_as_it_was(ranks, batch):
    (ok, text), *others = ranks(4).run(checked, batch)
    assert ok, text
    assert others == [(ok, text)] * 3
    subjects = [line.split()[1] for line in text.splitlines()]
    assert subjects == ["loss"] * (batch != "no labels") + ["outputs", "gradients", "split"]


def test_another_reduction_is_checked_as_the_mean(ranks):
    assert ranks(2).run(checked, "packed", loss={"reduction": "sum"})[0][0]


def with_a_hidden_mixer():
    model = tiny()
    model.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, args, out: out - out.mean(1, keepdim=True))
    report = runtime.check(planner.compile({"topology": {"cp": 2}, "hooks": "local"}), model, BATCHES["plain"])
    return bool(report), str(report)


def test_a_mismatch_names_the_first_module_that_differs(ranks):
    for ok, text in ranks(2).run(with_a_hidden_mixer):
        assert not ok
        assert "FAILED  gradients" in text
        assert "first module that differs  model.layers.1.mlp.down_proj (Linear)" in text


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(61, 8), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.embed(ids)[:, None]
        return self.out(F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0])


def other_models():
    spec = {"topology": {"cp": 2}, "tensors": {"ids": {"dims": ["batch", "text"]}}, "attention": {"decoder": {}}}
    mask = torch.arange(16) < torch.tensor([[16], [9]])
    bert = tiny("bert", auto=transformers.AutoModelForMaskedLM)
    return [
        str(runtime.check(planner.compile(spec), Plain(), {"ids": IDS})),
        str(runtime.check(planner.compile({"topology": {"cp": 2}}), bert, {"input_ids": IDS, "attention_mask": mask})),
    ]


def test_plain_models_and_encoders_are_checked_too(ranks):
    for text in ranks(2).run(other_models)[0]:
        assert "FAILED" not in text
        assert "ok      split" in text


def test_a_wrapped_model_is_refused():
    plan = planner.compile({"topology": {"cp": 1}})
    with pytest.raises(ValueError, match=r"Call it before runtime\.apply"):
        runtime.check(plan, runtime.apply(plan, tiny()), BATCHES["plain"])


def attention_alone(layer, broken):
    prefix = 9 if layer.get("mask") == "prefix_lm" else None
    compiled = compiled_of(planner.compile(small_spec(3, "auto", attention=layer, length="128k", prefix=prefix)))
    tiles = RankSchedule.tiles
    with patch.object(
        RankSchedule, "tiles", lambda *given: [t._replace(min_offset=t.min_offset - broken) for t in tiles(*given)]
    ):
        return str(Report(list(check_spec(compiled, device="cpu", tokens=70))))


@pytest.mark.parametrize(
    "layer",
    [{}, {"window": 4096}, {"mask": "full", "chunk": 8192}, {"mask": "prefix_lm"}, {"mask": "general"}],
    ids=str,
)
def test_without_a_model_the_specs_attention_is_checked(ranks, layer):
    lines = ranks(3).run(attention_alone, layer, broken=False)[0].splitlines()
    assert [line.split()[:4] for line in lines] == [["ok", "attention", "decoder,", t] for t in ("float32", "bfloat16")]


def test_a_kernel_that_is_off_by_one_fails_the_check(ranks):
    assert ranks(3).run(attention_alone, {}, broken=True)[0].count("FAILED") == 2


@pytest.mark.sweep
def test_the_command_checks_the_model_that_a_spec_names(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    (tmp_path / "spec.yaml").write_text("model: model\ntopology: {cp: 2}\n")
    lines = forked_run("-m", "runtime", "check", tmp_path / "spec.yaml", "--tokens", 40).splitlines()
    assert [line.split()[1] for line in lines] == ["attention", "attention", "loss", "outputs", "gradients", "split"]
    assert all(line.startswith("ok") for line in lines)
