"""CP beside data parallelism, FSDP2 and tensor parallelism gives the numbers of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import runtime
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids, whole
from tests.support.spies import computed_pairs
from tests.support.stack import assert_same_weights, held_share, own_rows, plan_of, step, swept, with_lora
from tests.support.sweeps import slow

SHARDED = {"weights": "sharded"}
TIED = {"tie_word_embeddings": True, "vocab_size": 62}


def pair(topology, family="llama", adapt=lambda model: model, **changes):
    """Each rank starts from other weights, and must get the first one's."""
    model = adapt(tiny(family, seed=dist.get_rank(), **changes))
    return runtime.apply(plan_of(**topology), model), adapt(tiny(family, **changes))


def trained(topology, family, changes):
    dp, cp, tp = (topology.get(axis, 1) for axis in ("dp", "cp", "tp"))
    model, reference = pair(topology, family, **changes)
    optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=0.5, foreach=False)
    for seed in range(2):
        with model.no_sync(), computed_pairs() as pairs:
            step(model, reference, dp, 16, seed)
        step(model, reference, dp, 3, seed)
        assert_same_gradients(model, reference)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        assert_close(runtime.clip_grad_norm_(model.parameters(), 0.5), norm)
        optimizer.step()
        optimizer.zero_grad()
        assert_same_weights(model.state_dict(), reference)
    ids = token_ids(1, 9)
    with torch.no_grad():
        assert_close(model.eval()(ids).logits, reference(ids).logits)
        assert_close(model.base_model(ids).last_hidden_state, reference.base_model(ids).last_hidden_state)
    assert sum(pairs) == pytest.approx(4 * 2 * 4 * 136 / (dp * cp * tp), rel=0.3)
    return held_share(model)


@pytest.mark.parametrize(
    ("topology", "family", "changes", "share"),
    [
        swept({"dp": 4, "cp": 1}, "llama", {}, 1),
        ({"dp": 2, "cp": 2}, "llama", {}, 1),
        swept({"cp": 4}, "llama", {}, 1),
        swept({"dp": 4, "cp": 1} | SHARDED, "llama", {}, 0.25),
        ({"dp": 2, "cp": 2} | SHARDED, "llama", TIED, 0.25),
        swept({"cp": 4} | SHARDED, "llama", {}, 0.25),
        ({"tp": 2, "cp": 2}, "qwen3", TIED, 0.5),
        swept({"tp": 2, "cp": 2} | SHARDED, "qwen3", TIED, 0.25),
    ],
    ids=str,
)
def test_accumulated_and_clipped_steps_match_one_process(ranks, topology, family, changes, share):
    assert ranks(4).run(trained, topology, family, changes) == pytest.approx([share] * 4, abs=0.02)


def one_step(topology, family, changes=None):
    model, reference = pair(topology, family, **changes or {})
    step(model, reference, topology.get("dp", 1))
    assert_same_gradients(model, reference)
    return held_share(model)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss", "mixtral", "deepseek_v3", "qwen3_next", "lfm2", "t5"])
def test_other_families_with_sharded_weights(ranks, family):
    changes = {"auto": "AutoModelForSeq2SeqLM"} if family == "t5" else {}
    assert max(ranks(4).run(one_step, {"dp": 2, "cp": 2} | SHARDED, family, changes)) < 0.3


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "glm", "glm4", "gemma2", "gemma3_text", "mixtral"])
def test_other_families_with_their_tp_plans(ranks, family):
    assert max(ranks(4).run(one_step, {"tp": 2, "cp": 2}, family)) < 0.9


@pytest.mark.sweep
def test_all_three_axes_at_once(ranks):
    assert max(ranks(8).run(one_step, {"dp": 2, "cp": 2, "tp": 2} | SHARDED, "qwen3", TIED)) < 0.15


def in_any_order(reentrant):
    model, reference = pair({"dp": 2, "cp": 2} | SHARDED)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.raises(ValueError, match="input_ids"):
        model(input_ids=token_ids(1, 5) + 99 * (dist.get_rank() == 3))
    batches = [token_ids(2, tokens) for tokens in (16, 11)]
    for each, rows in ((model, [own_rows(ids, 2) for ids in batches]), (reference, batches)):
        for loss in [each(input_ids=ids, labels=ids).loss for ids in rows]:
            loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reentrant", [swept(False), True])
def test_sharded_weights_survive_a_refused_batch_and_two_forwards_before_two_backwards(ranks, reentrant):
    ranks(4).run(in_any_order, reentrant)


def head_read_outside(topology):
    model, reference = pair(topology, **TIED)
    plan, ids = plan_of(**topology).bind({"text": 12}), token_ids(2, 13)
    hidden = runtime.shard(plan, model.model(ids[:, :-1]).last_hidden_state, 1)
    runtime.cross_entropy(plan, hidden, runtime.shard(plan, ids[:, 1:], 1), weight=model.lm_head.weight).backward()
    reference(input_ids=ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("topology", [{"cp": 4} | SHARDED, swept({"cp": 2, "tp": 2} | SHARDED)], ids=str)
def test_cross_entropy_takes_a_sharded_weight(ranks, topology):
    ranks(4).run(head_read_outside, topology)


def adapted(topology):
    model, reference = pair(topology, adapt=with_lora)
    step(model, reference, topology.get("dp", 1))
    assert_same_gradients(model, reference)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in reference.parameters()]
    return held_share(model)


@pytest.mark.parametrize("topology", [{"dp": 2, "cp": 2} | SHARDED, swept({"tp": 2, "cp": 2})], ids=str)
def test_lora_matches_one_process(ranks, topology):
    assert max(ranks(4).run(adapted, topology)) < 0.65


def autocast(topology):
    model, reference = pair(topology, initializer_range=0.05)
    ids = token_ids(2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        loss, expected = (each(input_ids=ids, labels=ids).loss for each in (model, reference))
    (loss + expected).backward()
    assert_close(loss, expected, 4e-2)
    assert_same_gradients(model, reference, 4e-2)


@pytest.mark.parametrize("topology", [{"cp": 2} | SHARDED, swept({"tp": 2, "cp": 2})], ids=str)
def test_autocast_stays_within_bfloat16_rounding(ranks, topology):
    ranks(4).run(autocast, topology)


def compiled_layers(topology, backend):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model, reference = pair(topology, num_hidden_layers=1)
    for layer in model.model.layers:
        layer.compile(backend=backend)
    for tokens in (16, 24):
        step(model, reference, tokens=tokens)
        assert_same_gradients(model, reference)
    assert counters["stats"]["unique_graphs"] >= 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "topology", "backend"),
    [(2, {"cp": 2} | SHARDED, "aot_eager"), slow(4, {"cp": 2, "tp": 2}, "aot_eager")],
    ids=str,
)
def test_compiled_layers_keep_their_gradients_at_16_then_24_tokens(ranks, size, topology, backend):
    ranks(size).run(compiled_layers, topology, backend)


def dropout_under_tp():
    model = tiny("llama", attention_dropout=0.3)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: torch.dropout(x, 0.5, True))
    runtime.apply(plan_of(cp=2, tp=2), model)
    torch.manual_seed(dist.get_rank())
    logits = model(token_ids(1, 9)).logits
    with pytest.raises(ValueError, match="disagree on input_ids"):
        model(token_ids(1, 9, seed=dist.get_rank() % 2))
    return logits.detach().clone()


def test_tp_ranks_drop_the_same_units_and_must_hold_the_same_batch(ranks):
    first, *others = ranks(4).run(dropout_under_tp)
    assert all(torch.equal(first, other) for other in others)


def generated(topology):
    model, reference = (each.eval() for each in pair(topology))
    replica = dist.get_rank() * topology.get("dp", 1) // dist.get_world_size()
    ids, options = token_ids(1, 9 + replica, replica), {"max_new_tokens": 3 + 2 * replica, "eos_token_id": None}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    wanted = reference(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    assert_close(runtime.model_log_probs(model, input_ids=ids, labels=ids)[:, 1:], wanted)
    torch.manual_seed(dist.get_rank())
    return model.generate(ids, do_sample=True, **options).tolist()


@pytest.mark.parametrize("topology", [{"dp": 2, "cp": 2} | SHARDED, swept({"tp": 2, "cp": 2})], ids=str)
def test_generation_and_log_probs_run_on_cut_weights(ranks, topology):
    tokens = ranks(4).run(generated, topology)
    assert len(set(map(str, tokens))) == topology.get("dp", 1)


def from_meta(topology):
    reference = tiny(**TIED)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(copy.deepcopy(reference.config))
    runtime.apply(plan_of(**topology), model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, parameter in model.named_parameters():
        values = whole(parameter.detach())
        if "norm" in name:
            assert values.eq(1).all()
        else:
            assert len(values.unique()) > 0.99 * values.numel()
            assert values.std() == pytest.approx(0.2, rel=0.15)
    model.load_state_dict(reference.state_dict())
    step(model, reference, topology.get("dp", 1))
    assert_same_gradients(model, reference)
    return held_share(model)


@pytest.mark.parametrize("topology", [{"dp": 2, "cp": 2} | SHARDED, swept({"tp": 2, "cp": 2} | SHARDED)], ids=str)
def test_a_model_on_the_meta_device_is_initialised_in_shards_and_takes_whole_weights(ranks, topology):
    assert max(ranks(4).run(from_meta, topology)) < 0.27


def wrapped_by_the_caller():
    plan = plan_of(cp=2, weights="external")
    mesh, ids = runtime.mesh(plan), token_ids(1, 8)

    def sharded(model, mesh, **options):
        for module in (*model.model.layers, model.lm_head, model):
            fully_shard(module, mesh=mesh, **options)
        return model

    model, reference = runtime.apply(plan, tiny()), tiny()
    step(DistributedDataParallel(model), reference, 2)
    assert_same_gradients(model, reference)
    policy = MixedPrecisionPolicy(param_dtype=torch.float64)
    for model in (
        sharded(runtime.apply(plan, tiny()), mesh["dp", "cp"], mp_policy=policy),
        runtime.apply(plan, sharded(tiny(), init_device_mesh("cpu", (4,)))),
    ):
        # The ranks have from 1 to 3 chunks of targets.
        long = token_ids(12, 120)
        labels = long.masked_fill(torch.arange(12)[:, None] > 6, -100).repeat_interleave(2, 0)
        long, reference = long.repeat_interleave(2, 0), tiny()
        model(input_ids=own_rows(long, 2), labels=own_rows(labels, 2)).loss.backward()
        reference(input_ids=long, labels=labels).loss.backward()
        assert_same_gradients(model, reference)
    for model, message in [
        (DistributedDataParallel(runtime.apply(plan, tiny()), process_group=mesh["dp"].get_group()), "and leaves out"),
        (sharded(runtime.apply(plan, tiny()), mesh["dp"]), "fully_shard on .* and leaves out"),
        (runtime.apply(plan, tiny()), "no wrapper averages"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(input_ids=ids, labels=ids)
    with pytest.raises(ValueError, match="no wrapper averages"):
        model.eval()(input_ids=ids, labels=ids).loss.backward()


@pytest.mark.sweep
def test_external_wrappers_must_span_the_cp_ranks(ranks):
    ranks(4).run(wrapped_by_the_caller)


def on_a_given_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp_shard"))
    ids, own = token_ids(2, 11), dist.get_rank() % 2
    for weights in ("replicated", "sharded"):
        plan = runtime.with_mesh(plan_of(cp=2, weights=weights), mesh)
        assert runtime.mesh(plan) is mesh
        model, reference = runtime.apply(plan, tiny()), tiny()
        model = copy.deepcopy(model) if weights == "replicated" else model
        model(input_ids=ids[own, None], labels=ids[own, None]).loss.backward()
        reference(input_ids=ids, labels=ids).loss.backward()
        assert_same_gradients(model, reference)
    assert list(runtime.sampler(plan, range(6), shuffle=False)) == [own, own + 2, own + 4]
    with pytest.raises(ValueError, match=r"topology\.cp is 4, but the mesh has 2"):
        runtime.with_mesh(plan_of(cp=4), mesh)
    with pytest.raises(ValueError, match="has the axis data"):
        runtime.with_mesh(plan, init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "cp")))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "cp"))
    model, reference = runtime.apply(runtime.with_mesh(plan_of(cp=2, tp=2, **SHARDED), mesh), tiny()), tiny()
    step(model, reference)
    assert_same_gradients(model, reference)


@pytest.mark.sweep
def test_the_callers_mesh_decides_which_ranks_share_a_batch(ranks):
    ranks(4).run(on_a_given_mesh)


def sampled(topology):
    sampler = runtime.sampler(plan_of(**topology), range(16))
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first
    return first


@pytest.mark.parametrize("topology", [{"cp": 2}, {"cp": 1, "tp": 2}], ids=str)
def test_sampler_deals_each_sample_to_one_replica(ranks, topology):
    a, b, c, d = ranks(4).run(sampled, topology)
    assert (a, c) == (b, d)
    assert sorted(a + c) == list(range(16))


def refusals():
    unplanned = tiny("qwen3")
    unplanned.tp_plan = {pattern: style for pattern, style in unplanned.tp_plan.items() if "q_norm" not in pattern}
    for topology, model, message in [
        ({"cp": 1, "tp": 4}, tiny(), "does not divide the 2 KV heads"),
        ({"cp": 2, "tp": 2}, tiny(intermediate_size=47), "does not divide the 47 features"),
        ({"cp": 2, "tp": 2}, tiny("gpt2"), "does not split the heads"),
        ({"cp": 2, "tp": 2}, unplanned, r"leaves out model\.layers\.0\.self_attn\.q_norm\.weight"),
        ({"cp": 4}, fully_shard(tiny()), "Set topology.weights to external"),
        ({"cp": 4} | SHARDED, fully_shard(tiny()), "Set topology.weights to external"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtime.apply(plan_of(**topology), model)
        assert "forward" not in vars(model)
    model, ids = with_lora(runtime.apply(plan_of(cp=4, **SHARDED), tiny())), token_ids(1, 8)
    with pytest.raises(ValueError, match="was added after the weights were sharded"):
        model(input_ids=ids, labels=ids)
    with pytest.raises(ValueError, match="is cut over ranks"):
        runtime.check(plan_of(cp=4, weights="external"), fully_shard(tiny()), {"input_ids": ids})


def test_what_cannot_be_cut_is_refused_by_name(ranks):
    ranks(4).run(refusals)


def checked(topology):
    ids = token_ids(1, 12)
    report = runtime.check(plan_of(**topology), tiny(), {"input_ids": ids, "labels": ids})
    assert report.ok, report
    return str(report)


@pytest.mark.sweep
@pytest.mark.parametrize("topology", [{"cp": 2, "tp": 2} | SHARDED, {"cp": 2, "weights": "external"}], ids=str)
def test_check_runs_under_cut_weights(ranks, topology):
    assert len(set(ranks(4).run(checked, topology))) == 1
