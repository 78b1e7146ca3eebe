"""`inputs: local`: each rank brings its own batch, and gets DDP's numbers. The oracle runs them all."""

import logging
import pickle
import time
from contextlib import closing, contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import planner
import runtime
from tests.support.families import lengths_mask, plan_of
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.multimodal import MULTIMODAL, batch_of_rows, tiny_multimodal, usual_rows
from tests.support.observer import Observer
from tests.support.pool import Pool

# For each rank, the documents of each row.
PACKS = [[[31, 2, 1, 22], [50, 6]], [[3, 4]], [[9], [9]], [[2]]]


def local_plan(cp=None, **spec):
    return plan_of(cp, inputs="local", **spec)


def batch_of(rank, kind):
    rows = PACKS[rank]
    ids = token_ids(len(rows), sum(rows[0]), seed=rank)
    if kind == "packed":
        positions = restarting_positions(rows)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    if kind == "rows" or rank:
        return {"input_ids": ids, "labels": ids}
    mask = lengths_mask(ids.shape[1], ids.shape[1], 33)
    mask = mask.flip(1) if kind == "left" else mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)}


def batches_of(kind):
    return [batch_of(rank, kind) | {"use_cache": False} for rank in range(dist.get_world_size())]


def watch(layer):
    """A list that gets the number of tokens that a layer's first linear module computes."""
    seen, first = [], next(m for m in layer.modules() if isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D")
    first.register_forward_pre_hook(Observer(lambda _, args: seen.append(args[0].shape[:-1].numel())))
    return seen


def layers_of(model):
    decoder = model.get_decoder()
    return next(m for m in decoder.modules() if isinstance(m, nn.ModuleList))


def assert_step_of_ddp(model, reference, batches):
    """Returns this rank's output, and the oracle's."""
    ours = model(**batches[dist.get_rank()])
    ours.loss.backward()
    theirs = [reference(**batch) for batch in batches]
    (sum(each.loss for each in theirs) / len(theirs)).backward()
    assert_close(ours.loss, theirs[dist.get_rank()].loss)
    assert_same_gradients(model, reference)
    return ours, theirs[dist.get_rank()]


def assert_evened_out(tokens):
    """The first rank has brought over three quarters of them."""
    assert min(tokens) > 0
    assert max(tokens) < 1.25 * sum(tokens) / len(tokens)


@contextmanager
def logged():
    lines = []
    with patch.object(logging.getLogger("seqplan"), "warning", lines.append):
        yield lines


def step(family, kind, spec=None, **changes):
    model, reference = runtime.apply(local_plan(**spec or {}), tiny(family, **changes)), tiny(family, **changes)
    seen, batches = watch(layers_of(model)[-1]), batches_of(kind)
    ours, theirs = assert_step_of_ddp(model, reference, batches)
    real = batches[dist.get_rank()].get("attention_mask", torch.ones(theirs.logits.shape[:2])).bool()
    assert_close(ours.logits[real], theirs.logits[real])
    return seen[0]


@pytest.mark.parametrize("kind", ["rows", "packed", "left", "right"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_each_rank_gets_the_loss_logits_and_gradients_of_ddp(ranks, family, kind):
    assert_evened_out(ranks(3).run(step, family, kind))


def hybrid_step(family):
    """Stock mixers carry one document into the next, so the oracle of a pack runs each alone."""
    model, reference = runtime.apply(local_plan(), tiny(family)), tiny(family)
    seen = watch(layers_of(model)[0])
    assert_step_of_ddp(model, reference, batches_of("left"))
    batches = batches_of("packed")
    losses = [torch.cat(document_losses(reference, x["input_ids"], PACKS[n])).mean() for n, x in enumerate(batches)]
    (loss := model(**batches[dist.get_rank()]).loss).backward()
    torch.stack(losses).mean().backward()
    assert_close(loss, losses[dist.get_rank()])
    assert_same_gradients(model, reference)
    return seen[-1]


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "lfm2", "nemotron_h"])
def test_hybrid_layers_move(ranks, family):
    assert_evened_out(ranks(2).run(hybrid_step, family))


def collecting_step(family):
    model, reference = runtime.apply(local_plan(), tiny(family)), tiny(family)
    asked, seen = {"output_router_logits": True, "output_hidden_states": True}, watch(layers_of(model)[-1])
    ours, theirs = assert_step_of_ddp(model, reference, [batch | asked for batch in batches_of("rows")])
    assert_close(ours.aux_loss, theirs.aux_loss)
    for name in ("hidden_states", "router_logits"):
        for got, want in zip(ours[name], theirs[name], strict=True):
            assert_close(got, want)
    return seen[0]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_the_balance_loss_and_the_hidden_states_are_each_ranks_own(ranks, family):
    assert_evened_out(ranks(2).run(collecting_step, family))


SETTINGS = {
    "checkpoints": {"memory": {"checkpoint": "layers"}, "topology": {"keep_attention": True}},
    "all memory keys": {"memory": {"checkpoint": "layers", "offload": True, "mlp_tiles": 3, "head_rounds": 2}},
    "sharded": {"memory": {"checkpoint": "layers"}, "topology": {"weights": "sharded"}},
    "two nodes": {"topology": {"ranks_per_node": 2, "buffer_tokens": 8}},
}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_memory_keys_and_sharded_weights(ranks, setting, family):
    assert_evened_out(ranks(4).run(step, family, "right", SETTINGS[setting]))


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
def test_tokens_move_only_within_a_cp_group(ranks, weights):
    tokens = ranks(4).run(step, "llama", "packed", {"cp": 2, "topology": {"weights": weights}})
    assert (sum(tokens[:2]), sum(tokens[2:])) == (119, 20)
    assert_evened_out(tokens[:2])


def one_kind_of_weights_after_another():
    """A timeout of its own gives the plans groups that no other test has used."""
    for weights in ("replicated", "sharded", "replicated"):
        tokens = step("llama", "packed", {"topology": {"weights": weights, "timeout": 123}})
    return tokens


def test_plans_with_other_weights_share_a_process(ranks):
    assert_evened_out(ranks(2).run(one_kind_of_weights_after_another))


def tensor_parallel_step():
    model, reference = runtime.apply(local_plan(2, topology={"tp": 2}), tiny()), tiny()
    assert_step_of_ddp(model, reference, [batches_of("packed")[rank // 2] for rank in range(4)])
    return runtime.stats(model)["local_tokens"]


@pytest.mark.sweep
def test_tensor_parallel_ranks_share_a_batch(ranks):
    assert_evened_out(ranks(4).run(tensor_parallel_step))


def lora_step(weights, reentrant):
    import peft

    def made():
        model, config = tiny(), peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
        if reentrant:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        return peft.get_peft_model(model, config)

    model = runtime.apply(local_plan(topology={"weights": weights}), made())
    seen = watch(layers_of(model)[-1])
    assert_step_of_ddp(model, made(), batches_of("packed"))
    return seen[0]


@pytest.mark.imports("peft")
@pytest.mark.parametrize(("weights", "reentrant"), [("replicated", True), ("sharded", False)])
def test_lora(ranks, weights, reentrant):
    assert_evened_out(ranks(2).run(lora_step, weights, reentrant))


def multimodal_step(family, weights):
    model = runtime.apply(local_plan(topology={"weights": weights}), tiny_multimodal(family))
    reference, seen = tiny_multimodal(family), watch(layers_of(model)[-1])
    # Only the first rank has images, and only its embeddings need a gradient.
    for each in (model, reference):
        each.get_input_embeddings().requires_grad_(False)
    assert_step_of_ddp(model, reference, [batch_of_rows(family, usual_rows(family)), batch_of_rows(family, [[4]])])
    return seen[0]


@pytest.mark.parametrize("family", MULTIMODAL)
def test_towers_run_at_home(ranks, family):
    assert_evened_out(ranks(2).run(multimodal_step, family, "sharded" if family == "qwen3_vl" else "replicated"))


def test_rotary_tables_that_follow_the_length_are_each_ranks_own(ranks):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
    assert_evened_out(ranks(2).run(step, "llama", "rows", max_position_embeddings=16, **rope))


def step_with_a_hook(on_ranks):
    model, reference = runtime.apply(local_plan(), tiny(num_hidden_layers=4)), tiny(num_hidden_layers=4)
    shapes, seen = [], [watch(layer) for layer in layers_of(model)]

    def centre(module, args, output):
        return output - output.mean((0, 1))

    if on_ranks == "all":
        for each in (model, reference):
            layers_of(each)[1].mlp.register_forward_hook(centre)
    elif dist.get_rank() == 1:
        layers_of(model)[1].mlp.register_forward_hook(lambda _, args, output: shapes.append(output.shape))
    with logged() as lines:
        assert_step_of_ddp(model, reference, batches_of("packed"))
    assert shapes == [(1, 7, 32)] * (on_ranks == "one" and dist.get_rank() == 1)
    return [each[0] for each in seen], lines


@pytest.mark.parametrize("on_ranks", ["all", "one"])
def test_a_layer_with_a_hook_runs_at_home_and_the_report_says_so(ranks, on_ranks):
    (first, lines), (second, _) = ranks(2).run(step_with_a_hook, on_ranks)
    assert (first[1], second[1]) == (112, 7)
    for layer in (0, 2, 3):
        assert_evened_out([first[layer], second[layer]])
    assert "in 3 of 4 layers. These run at home" in lines[0]
    assert "layers.1 (LlamaDecoderLayer)" in lines[0]


def step_at_home(cause):
    family = {"sparse": "deepseek_v32", "two stacks": "t5", "no family": "falcon_h1"}.get(cause, "llama")
    auto = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    model, batches = runtime.apply(local_plan(), tiny(family, auto=auto)), batches_of("rows")
    if cause == "dense mask":
        batches[1]["attention_mask"] = torch.zeros(1, 1, 7, 7)
    if cause == "checkpoints" and dist.get_rank() == 0:
        model.gradient_checkpointing_enable()
    if cause == "two-way":
        batches[1]["is_causal"] = False
    batches[1]["output_hidden_states"] = cause == "outputs"
    with logged() as lines:
        assert_step_of_ddp(model, tiny(family, auto=auto), batches)
    return " ".join(lines), runtime.stats(model)["bytes_sent"]


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("dense mask", "a mask that is more than documents and padding"),
        ("outputs", "the ranks ask for different outputs"),
        ("two-way", "the ranks differ in their kind of mask"),
        ("checkpoints", "training mode, checkpoints or autocast"),
        ("sparse", "mixes tokens in code that seqplan cannot split"),
        ("no family", "does not know the layers of FalconH1ForCausalLM"),
        ("two stacks", "a single stack"),
    ],
)
def test_what_cannot_move_runs_at_home(ranks, cause, words):
    (report, sent), _ = ranks(2).run(step_at_home, cause)
    assert words in report
    assert sent == 0


def step_with_other_settings(setting):
    """The second rank's setting must not touch the first rank's tokens."""
    import peft

    def made():
        config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny(attention_dropout=0.5), config).eval()
        model.add_adapter("other", config)
        return model

    model, reference, batches = runtime.apply(local_plan(), made()), made(), batches_of("rows")
    if dist.get_rank() == 1 and setting == "adapter":
        model.set_adapter("other")
    model.train(dist.get_rank() == 1 and setting == "training")
    with logged() as lines, torch.autocast("cpu", enabled=dist.get_rank() == 1 and setting == "autocast"):
        logits = model(**batches[dist.get_rank()]).logits
    if dist.get_rank() == 0:
        assert_close(logits, reference(**batches[0]).logits)
    return " ".join(lines)


@pytest.mark.imports("peft")
@pytest.mark.parametrize("setting", ["adapter", "training", "autocast"])
def test_no_token_moves_to_a_rank_whose_layers_are_set_otherwise(ranks, setting):
    assert "the ranks differ in" in ranks(2).run(step_with_other_settings, setting)[0]


def changing_batches():
    """Also under no_sync, and with a model that has been pickled."""
    model, reference = pickle.loads(pickle.dumps(runtime.apply(local_plan(), tiny()))), tiny()
    uneven, sent = batches_of("rows"), []
    alike = [{"input_ids": ids, "labels": ids} for ids in token_ids(2, 20)[:, None]]
    one_token = [uneven[0], {"input_ids": token_ids(1, 1), "labels": token_ids(1, 1)}]
    no_target = [uneven[0] | {"labels": uneven[0]["labels"] * 0 - 100}, uneven[1]]
    for batches in (alike, one_token, uneven[::-1], no_target):
        with nullcontext() if batches is no_target else model.no_sync():
            model(**batches[dist.get_rank()], num_items_in_batch=50).loss.backward()
        sent.append(runtime.stats(model)["bytes_sent"])
        for batch in batches:
            (reference(**batch, num_items_in_batch=50).loss / 2).backward()
    assert_same_gradients(model, reference)
    return sent


def test_equal_batches_stay_and_a_rank_with_one_token_or_no_target_takes_part(ranks):
    for alike, *others in ranks(2).run(changing_batches):
        assert alike == 0 < min(others)


def alone():
    model, reference = runtime.apply(plan := local_plan(), tiny()), tiny()
    if dist.get_rank() == 0:
        batch = batch_of(0, "rows")
        with torch.no_grad():
            assert_close(model.eval()(**batch).loss, reference.eval()(**batch).loss)
        ours, theirs = (each.generate(token_ids(1, 5), max_new_tokens=3) for each in (model, reference))
        assert torch.equal(ours, theirs)
    assert_step_of_ddp(model.train(), reference.train(), batches_of("rows"))
    return list(runtime.sampler(plan, range(6), shuffle=False)), runtime.mesh(plan)["dp"].size()


def test_a_rank_may_evaluate_and_generate_alone_and_counts_as_a_replica(ranks):
    assert ranks(2).run(alone) == [([0, 2, 4], 2), ([1, 3, 5], 2)]


def after_bad_steps():
    model, batches = runtime.apply(local_plan(), tiny()), batches_of("rows")
    own = batches[dist.get_rank()]
    with pytest.raises(ValueError, match="the vocabulary runs from"):
        model(**own | {"input_ids": own["input_ids"] + 100 * dist.get_rank()})
    with (
        pytest.raises(ValueError, match="as many micro-batches"),
        model.no_sync() if dist.get_rank() else nullcontext(),
    ):
        model(**own)
    assert_step_of_ddp(model, tiny(), batches)


def test_one_ranks_bad_batch_raises_on_all_and_the_next_step_is_right(ranks):
    ranks(2).run(after_bad_steps)


def ending_early():
    model = runtime.apply(local_plan(topology={"timeout": 3}), tiny())
    if dist.get_rank() == 1:
        time.sleep(6)
        return
    with pytest.raises(RuntimeError, match=r"whose data must not end early.* lost rank 1"):
        model(**batch_of(0, "rows"))


@pytest.mark.sweep
def test_a_rank_whose_data_ends_early_is_named(tmp_path):
    with closing(Pool(2, tmp_path)) as pool:
        pool.run(ending_early)


def refusals():
    plan = local_plan(sequences={"text": {"length": 8}}, attention={"own": {"heads": 1, "head_dim": 4}})
    with pytest.raises(ValueError, match="not in the plain module Linear"):
        runtime.apply(plan, nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Give it a plan with `inputs: shared`"):
        runtime.shard(plan, torch.zeros(1, 16), 1)
    with pytest.raises(ValueError, match="Give it a plan with `inputs: shared`"):
        runtime.attention(plan, *torch.zeros(3, 1, 1, 8, 4))


def test_plain_modules_and_the_functions_on_shards_are_refused(ranks):
    ranks(2).run(refusals)


@pytest.mark.imports("diffusers")
def test_a_diffusers_model_is_refused():
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=12, num_layers=1, ffn_dim=4, text_dim=4)
    with pytest.raises(ValueError, match="not in the diffusers model WanTransformer3DModel"):
        runtime.apply(planner.compile({"inputs": "local", "topology": {"cp": 1}}), model)
