"""`topology.ep`: with its experts split over dp 2 x cp 2, a model has one device's losses and gradients."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import planner
import runtime
from runtime.adapters.hf import internals
from runtime.parallel import state_dict
from tests.runtime.adapters.hf.test_local_inputs import assert_step_of_ddp, batches_of
from tests.runtime.adapters.trainers import test_hf_trainer, test_trl
from tests.support.families import assert_same_step, own_rows, plan_of
from tests.support.models import assert_close, assert_same_gradients, restarting_positions, tiny, token_ids, whole
from tests.support.stack import assert_same_weights, held_share
from tests.support.sweeps import slow
from tests.support.trainers import assert_same_run, launched

_ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "experts_implementation": "eager"}
FAMILIES = {
    "qwen3_moe": _ROUTED | {"num_experts": 8, "router_aux_loss_coef": 0.5},
    "mixtral": {},
    "gpt_oss": {},
    "deepseek_v3": {},
    "glm4_moe": _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1},
    "qwen3_5_moe_text": {},
}


def made(family="qwen3_moe", **changes):
    return tiny(family, **FAMILIES[family] | changes)


def split(model, ep, weights="replicated", **spec):
    return runtime.apply(plan_of(2, topology={"ep": ep, "weights": weights}, **spec), model)


def rows(tokens=13, seed=0):
    ids = token_ids(4, tokens, seed)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def experts_held(model):
    """The share of all experts' weights that this rank holds."""
    weights = [x for name, x in model.named_parameters() if ".experts." in name]
    return sum(x.to_local().numel() for x in weights) / sum(x.numel() for x in weights)


def steps(family, ep, weights):
    """Two batches add up, of which the second has a rank with no token, and experts that get none."""
    balanced = {"output_router_logits": family not in ("deepseek_v3", "glm4_moe"), "use_cache": False}
    model, reference = split(made(family), ep, weights), made(family)
    ours, theirs = assert_same_step(model, reference, own_rows(rows(), 2) | balanced, rows() | balanced)
    if balanced["output_router_logits"]:
        assert_close(ours.aux_loss, theirs.aux_loss)
    lone = {"input_ids": token_ids(2, 1), "labels": token_ids(2, 1), "shift_labels": token_ids(2, 1, 1)}
    assert_same_step(model, reference, own_rows(lone, 2), lone)
    norm = runtime.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_gradients(model, reference)
    return experts_held(model)


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_losses_and_every_gradient_are_one_devices(ranks, family, ep, weights):
    assert ranks(4).run(steps, family, ep, weights) == [1 / (4 if weights == "sharded" else ep)] * 4


MEMORIES = {"checkpoints": {"checkpoint": "layers"}, "tiles": {"mlp_tiles": 5}}
MEMORIES["both"] = MEMORIES["checkpoints"] | MEMORIES["tiles"]


def packed_step(inputs, memory, weights):
    model, reference = split(made(), 2 + 2 * (weights == "replicated"), weights, inputs=inputs, memory=memory), made()
    if inputs == "local":
        assert_step_of_ddp(model, reference, [x | {"output_router_logits": True} for x in batches_of("packed")])
        return
    positions, batch = restarting_positions([(3, 4), (6, 1), (7,), (2, 2, 3)]), rows(7)
    batch |= {"position_ids": positions, "labels": batch["labels"].masked_fill(positions == 0, -100)}
    assert_same_step(model, reference, own_rows(batch, 2), batch | {"use_cache": False})


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("inputs", ["shared", "local"])
def test_packs_and_the_memory_keys(ranks, inputs, memory, weights):
    ranks(4).run(packed_step, inputs, MEMORIES[memory], weights)


def other_ways_to_run():
    model, reference = split(made(), 2), made()
    for each in (model, reference):
        each.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, args, output: 2 * output)
    if dist.get_rank() == 3:
        model.model.layers[1].mlp.experts.down_proj.data.to_local().add_(1)
    assert_same_step(model, reference, own_rows(rows(), 2), rows())
    with runtime.without_cp(model):
        model(**own_rows(rows(seed=1), 1)).loss.backward()
    (sum(reference(**{n: x[row, None] for n, x in rows(seed=1).items()}).loss for row in range(4)) / 4).backward()
    assert_same_gradients(model, reference)
    prompt, options = token_ids(1, 5 + dist.get_rank() // 2), {"max_new_tokens": 2 + dist.get_rank() // 2}
    assert torch.equal(model.eval().generate(prompt, **options), reference.eval().generate(prompt, **options))


@pytest.mark.sweep
def test_hooks_drifting_weights_without_cp_and_generation(ranks):
    ranks(4).run(other_ways_to_run)


@contextmanager
def gathered_at_once():
    """A list that gets the number of values in each state that is made whole."""
    sizes, original = [], state_dict.whole_state

    def spy(*args, **kwargs):
        state = original(*args, **kwargs)
        sizes.append(sum(x.numel() for x in state.values()))
        return state

    with patch.object(state_dict, "whole_state", spy):
        yield sizes


def from_files(folder, ep):
    with launched():
        config = transformers.DistributedConfig(fsdp_size=4, ep_size=ep)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "first", distributed_config=config)
        model, reference = runtime.apply(plan_of(2), model.train()), made(num_hidden_layers=4)
        assert_same_step(model, reference, own_rows(rows(), 2), rows())
        with gathered_at_once() as sizes:
            model.save_pretrained(folder / "second")
    return held_share(model), max(sizes) / sum(x.numel() for x in model.parameters())


@pytest.mark.parametrize("ep", [2, 4])
def test_a_model_loads_from_ordinary_files_and_saves_to_them_in_parts(ranks, tmp_path, ep):
    made(num_hidden_layers=4).save_pretrained(tmp_path / "first")
    for held, gathered in ranks(4).run(from_files, tmp_path, ep):
        assert max(held, gathered) < 0.3
    index = json.loads((tmp_path / "second" / "model.safetensors.index.json").read_text())
    files = {name: load_file(tmp_path / "second" / file)[name] for name, file in index["weight_map"].items()}
    torch.testing.assert_close(files, load_file(tmp_path / "first" / "model.safetensors"), rtol=0, atol=0)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert_same_weights(loaded.state_dict(), made(num_hidden_layers=4))


def trained(topology, folder, resume=None):
    with launched(), patch.object(test_hf_trainer, "tiny", made):
        trainer = test_hf_trainer.trainer_of(folder, topology.get("dp", 1), count=8, learning_rate=1e-3)
        if topology:
            runtime.apply(plan_of(topology["cp"], topology=topology), trainer)
        logs, _ = test_hf_trainer.results(trainer, resume)
    return logs, {name: whole(x).clone() for name, x in trainer.model.state_dict().items()}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"dp": 2, "cp": 2, "ep": 2, "weights": "sharded"}, {"cp": 4, "ep": 4}),
        slow({"dp": 2, "cp": 2}, {"dp": 2, "cp": 2, "ep": 4, "weights": "sharded"}),
    ],
    ids=str,
)
def test_a_trainer_matches_one_process_and_resumes_at_another_ep_and_cp(ranks, tmp_path, first, second):
    logs, weights = trained({}, tmp_path / "one")
    whole_run = ranks(4).run(trained, first, tmp_path / "first")
    resumed = ranks(4).run(trained, second, tmp_path / "second", str(tmp_path / "first" / "checkpoint-1"))
    assert whole_run[0][0] == [(key, pytest.approx(value, rel=1e-4)) for key, value in logs]
    for _, found in (*whole_run, *resumed):
        torch.testing.assert_close(found, weights, rtol=1e-4, atol=2e-5)


def with_trl(topology, folder):
    with patch.object(test_trl, "tiny", made):
        return test_trl.script(test_trl.sft, topology, folder, {"router_aux_loss_coef": 0.0})


@pytest.mark.sweep
@pytest.mark.imports("trl.trainer.sft_trainer")
def test_trls_sft(ranks, tmp_path):
    found = ranks(4).run(with_trl, {"dp": 2, "cp": 2, "ep": 2, "weights": "sharded"}, tmp_path)
    (logs, *expected), start, _ = with_trl({"dp": 2}, tmp_path)
    assert_same_run([run for run, _, _ in found], (logs, *expected), start)


def refusals():
    for model, ep, words in (
        (made(), 3, "does not divide the 4 ranks"),
        (made(num_experts=6), 4, "does not divide the 6 experts"),
        (tiny(), 2, "no plan that splits experts of LlamaForCausalLM"),
        (torch.nn.Linear(2, 2), 2, "of a transformers model, and not Linear"),
    ):
        with pytest.raises(ValueError, match=words):
            split(model, ep)
    with patch.object(internals, "find_spec", lambda _: None), pytest.raises(ValueError, match=r"ep needs .* lacks"):
        split(made(), 2)


def test_what_cannot_be_split_is_refused_by_name(ranks):
    ranks(4).run(refusals)
    with pytest.raises(planner.SpecError, match=r"topology\.ep is 3, which does not divide dp x cp"):
        planner.compile({"topology": {"dp": 2, "cp": 2, "ep": 3}})
