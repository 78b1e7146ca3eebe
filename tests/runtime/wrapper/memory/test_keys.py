"""Each key of `memory` gives the loss and every gradient of one process, and does what it says."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

import planner
import runtime
from examples.small_gpt import GPT
from planner.cli.main import app
from runtime.wrapper.memory import host_copies
from tests.support.families import assert_same_step, batch_of
from tests.support.grids import STRATEGIES, degree
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids
from tests.support.multimodal import batch_of_rows, one_large, tiny_multimodal
from tests.support.observer import Trusted
from tests.support.spies import computed_pairs
from tests.support.stack import plan_of, step, swept, with_lora

CHECKPOINT = {"checkpoint": "layers"}
ALL_KEYS = CHECKPOINT | {"offload": True, "mlp_tiles": 3, "head_rounds": 2}
KEYS = {
    "checkpoint": CHECKPOINT,
    "offload": CHECKPOINT | {"offload": True},
    "mlp_tiles": {"mlp_tiles": 3},
    "head_rounds": {"head_rounds": 4},
    "all": ALL_KEYS,
}
GPT_SPEC = {"attention": {"decoder": {}}, "tensors": {"ids": {"dims": ["batch", "text"]}}}


def wrapped(model, memory, spec=None, **topology):
    return runtime.apply(plan_of({"memory": memory, **(spec or {})}, **{"cp": dist.get_world_size()} | topology), model)


def one_step(keys, strategy, wrapper):
    """The pairs that attention computed, the most tokens in one activation, and the count of offloaded tensors."""
    topology = {"strategy": strategy, "ulysses": degree(strategy, 4)}
    reference = tiny() if wrapper == "transformers" else GPT(61, 64, 16)
    model = wrapped(copy.deepcopy(reference), KEYS[keys], None if wrapper == "transformers" else GPT_SPEC, **topology)
    ids, tokens, name = token_ids(1, 48), [], "silu" if wrapper == "transformers" else "gelu"
    activation, take = getattr(nn.functional, name), host_copies._HostCopy.take

    def loss_of(model):
        return model(input_ids=ids, labels=ids).loss if wrapper == "transformers" else model(ids)

    def counting(x, **options):
        tokens.append(x.shape[1])
        return activation(x, **options)

    taking = patch.object(host_copies._HostCopy, "take", autospec=True, side_effect=take)
    with patch.object(nn.functional, name, Trusted(counting)), computed_pairs() as pairs, taking as taken:
        (loss := loss_of(model)).backward()
    (expected := loss_of(reference)).backward()
    assert_close(loss, expected)
    assert_same_gradients(model, reference)
    return sum(pairs), max(tokens), taken.call_count


@pytest.mark.parametrize("wrapper", ["transformers", "plain"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("keys", KEYS)
def test_each_key_gives_the_numbers_of_one_process(ranks, keys, strategy, wrapper):
    pairs, tokens, offloaded = zip(*ranks(4).run(one_step, keys, strategy, wrapper), strict=True)
    assert sum(pairs) == 2 * 4 * 48 * 49 // 2 * (2 if "checkpoint" in KEYS[keys] else 1)
    assert max(tokens) == (4 if "mlp_tiles" in KEYS[keys] else 12)
    assert set(offloaded) == {2 if "offload" in KEYS[keys] else 0}


def beside(topology, lora):
    model, reference = (with_lora(tiny("qwen3")) if lora else tiny("qwen3") for _ in range(2))
    model = wrapped(model, ALL_KEYS, cp=2, **topology)
    for seed in range(2):
        step(model, reference, dp=2 // topology.get("tp", 1), seed=seed)
        assert_same_gradients(model, reference)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("topology", "lora"),
    [
        ({"weights": "sharded", "keep_attention": True}, False),
        ({"tp": 2}, True),
        ({"tp": 2, "weights": "sharded"}, False),
        ({"weights": "sharded"}, True),
    ],
)
def test_all_keys_beside_fsdp_tensor_parallelism_and_lora(ranks, topology, lora):
    ranks(4).run(beside, topology, lora)


def of_family(family):
    changes = {"output_router_logits": True} if family == "mixtral" else {}
    model, reference = (tiny(family, **changes) for _ in range(2))
    assert_same_step(wrapped(model, ALL_KEYS), reference, batch_of(family))


@pytest.mark.parametrize(
    "family", ["mixtral", *map(swept, ("gpt2", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next"))]
)
def test_all_keys_on_experts_latents_and_recurrences(ranks, family):
    ranks(2).run(of_family, family)


def with_images(family):
    model, reference = (tiny_multimodal(family) for _ in range(2))
    assert_same_step(wrapped(model, ALL_KEYS), reference, batch_of_rows(family, one_large(family)))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_all_keys_with_a_vision_tower(ranks, family):
    ranks(2).run(with_images, family)


def compiled_layers():
    model, reference = wrapped(tiny(), ALL_KEYS), tiny()
    step(torch.compile(model, backend="aot_eager"), reference)
    assert_same_gradients(model, reference)
    torch.compiler.reset()


@pytest.mark.sweep
def test_all_keys_under_torch_compile(ranks):
    ranks(2).run(compiled_layers)


def from_a_fitted_spec(path):
    model, reference = runtime.apply(planner.compile(path), tiny()), tiny()
    step(model, reference)
    assert_same_gradients(model, reference)


def test_apply_runs_the_spec_that_fit_writes_for_the_longest_context(ranks, tmp_path):
    tiny().config.save_pretrained(tmp_path)
    options = ["--devices", "2", "--hardware", "cpu", "--set", "topology.device_memory=8MiB"]
    assert CliRunner().invoke(app, ["fit", str(tmp_path), *options, "-o", str(tmp_path / "spec.yaml")]).exit_code == 0
    assert "head_rounds" in (tmp_path / "spec.yaml").read_text()
    ranks(2).run(from_a_fitted_spec, tmp_path / "spec.yaml")


def in_any_order():
    model, reference = wrapped(tiny(), ALL_KEYS), tiny()
    for each in (model, reference):
        dropped, first, second = (each(input_ids=token_ids(1, n), labels=token_ids(1, n)).loss for n in (9, 16, 3))
        del dropped
        first.backward(retain_graph=True)
        (first + second).backward()
    assert_same_gradients(model, reference)
    with torch.no_grad():
        assert_close(model.eval()(token_ids(1, 16)).logits, reference.eval()(token_ids(1, 16)).logits)
    runtime.remove(model)
    assert not model.is_activation_checkpointing


def test_offload_serves_any_order_of_forwards_and_backwards(ranks):
    ranks(2).run(in_any_order)


def with_dropout():
    """A recomputation that drew anew would give a gradient that the loss does not follow."""
    model, ids = wrapped(tiny("gpt2", resid_pdrop=0.5).double(), ALL_KEYS), token_ids(1, 24)
    weight = model.transformer.h[0].mlp.c_fc.weight

    def loss_at(shift):
        with torch.no_grad():
            weight[0, 0] += shift
        torch.manual_seed(3)
        return model(input_ids=ids, labels=ids).loss

    loss_at(0).backward()
    slope = (loss_at(1e-3) - loss_at(-2e-3)).item() / 2e-3
    assert slope == pytest.approx(weight.grad[0, 0].item(), rel=1e-2)


def test_tiles_drop_the_same_values_when_they_are_recomputed(ranks):
    ranks(2).run(with_dropout)


class OwnMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.up(x).relu())


def code_of_the_callers():
    reference, ids = GPT(61, 64, 16), token_ids(1, 24)
    for block in reference.blocks:
        block.mlp = OwnMlp()
    with pytest.raises(ValueError, match=r"finds no MLP in GPT .* sequences\.text\.local"):
        wrapped(model := copy.deepcopy(reference), ALL_KEYS, GPT_SPEC)
    wrapped(model, ALL_KEYS, GPT_SPEC | {"sequences": {"text": {"local": "blocks.*.mlp"}}})
    for each in (model, reference):
        each(ids).backward()
    assert_same_gradients(model, reference)
    with pytest.raises(ValueError, match="finds no layers in Block"):
        wrapped(reference.blocks[0], CHECKPOINT, GPT_SPEC | {"tensors": {"x": {"dims": ["batch", "text", "width"]}}})

    model, reference = wrapped(tiny(), ALL_KEYS, {"hooks": "whole"}), tiny()
    for each in (model, reference):
        each.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, y: y.cumsum(1))
    with pytest.warns(UserWarning, match="a hook inside it would run for each tile"):
        step(model, reference)
    assert_same_gradients(model, reference)


def test_code_that_may_mix_tokens_is_never_cut_into_tiles(ranks):
    ranks(2).run(code_of_the_callers)
