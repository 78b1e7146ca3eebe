"""`generate` on a wrapped model, whose cache stays split, and `without_cp`."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import runtime
from tests.support import plain_models
from tests.support.families import CLASSIC, assert_same_step, batch_of, plan_of, twins, watch_tokens
from tests.support.models import assert_close, assert_same_gradients, restarting_positions, tiny, token_ids
from tests.support.observer import Observer
from tests.support.spies import sent_bytes

OPTIONS = {"pad_token_id": 0, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}


def left_padded(length, *real):
    mask = (torch.arange(length) >= length - torch.tensor(real)[:, None]).long()
    return {"input_ids": token_ids(len(real), length) * mask, "attention_mask": mask}


def assert_same_text(model, reference, new=6, **arguments):
    ours, theirs = (each.eval().generate(**OPTIONS | arguments, max_new_tokens=new) for each in (model, reference))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours, theirs


def greedy(family, spec):
    model, reference = twins(family, plan=plan_of(**spec))
    assert_same_text(model, reference, **left_padded(19, 19, 11, 2))
    right_padded = {name: x.flip(1) for name, x in left_padded(19, 19, 17).items()}
    assert_same_text(model, reference, new=2, **right_padded)
    # Fewer tokens than ranks.
    assert_same_text(model, reference, new=3, input_ids=token_ids(1, 1))


@pytest.mark.parametrize(
    ("family", "size", "spec"),
    [
        ("llama", 4, {"topology": {"strategy": "hybrid", "ulysses": 2}}),
        ("llama", 2, {"sequences": {"text": {"modules": "model.layers.*"}}}),
        ("gpt_oss", 2, {}),
        ("gemma2", 2, {"topology": {"strategy": "ring"}}),
        ("gpt2", 2, {}),
        ("deepseek_v3", 2, {}),
        *(pytest.param(f, 4, {}, marks=pytest.mark.sweep) for f in (*CLASSIC, "gemma3_text", "mixtral", "gpt_oss")),
    ],
)
def test_greedy_text_equals_one_process_with_left_padding_windows_and_sinks(ranks, family, size, spec):
    ranks(size).run(greedy, family, spec)


def step_without_a_mask():
    """A hook may read the padding, which is then computed."""
    model, reference = twins("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    batch, new = left_padded(19, 19, 11), token_ids(2, 1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(new)], 1)
    with torch.no_grad():
        expected = reference.eval()(new, attention_mask=mask, cache=reference(**batch).cache).logits
        cache = model.eval()(**batch).cache
        assert_close(model(new, cache=cache).logits, expected)
    return cache.layers[0].keys.shape[2]


def test_the_prompts_padding_stays_hidden_in_a_step_without_a_mask(ranks):
    assert max(ranks(2).run(step_without_a_mask)) < 14


def held_tokens():
    model, reference = twins("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    seen, widths = watch_tokens(model), []
    model.lm_head.register_forward_pre_hook(Observer(lambda _, args: widths.append(args[0].untyped_storage().nbytes())))
    model.eval().generate(token_ids(1, 80), max_new_tokens=1, **OPTIONS)
    assert max(seen.values()) <= 22
    assert widths == [32 * 4]
    ours, theirs = assert_same_text(model, reference, new=21, input_ids=token_ids(1, 80))
    assert ours.cache.get_seq_length() == theirs.cache.get_seq_length() == 100
    with torch.no_grad(), sent_bytes() as sent:
        model(ours.sequences[:, -1:], cache=copy.deepcopy(ours.cache))
    assert not sent
    return [layer.keys.shape[2] for layer in ours.cache.layers]


def test_each_rank_holds_its_share_of_the_cache_and_of_a_window_only_the_window(ranks):
    full, window = zip(*ranks(4).run(held_tokens), strict=True)
    assert sum(full) == 100
    assert all(23 <= held <= 27 for held in full)
    assert sum(window) == 7


def sampled():
    model, reference = twins("llama", plan=plan_of(2))
    rank, options = dist.get_rank(), {"do_sample": True, "max_new_tokens": 8, "num_return_sequences": 2, **OPTIONS}
    batch = left_padded(9 + rank // 2, 9, 4)
    torch.manual_seed(rank)
    ours = [model.eval().generate(**batch, **options).sequences for _ in range(2)]
    after = float(torch.rand(()))
    torch.manual_seed(rank - rank % 2)
    assert all(torch.equal(each, reference.eval().generate(**batch, **options).sequences) for each in ours)
    assert not torch.equal(*ours)
    torch.manual_seed(0)
    model.generate(**batch, **options)
    return after, float(torch.rand(()))


def test_ranks_with_other_seeds_sample_what_the_first_of_their_group_would_alone(ranks):
    apart, equal = zip(*ranks(4).run(sampled), strict=True)
    assert len(set(apart)) == 4
    assert equal[0] == equal[1]


def held_bytes(cache):
    parts = [held for layer in cache.layers if layer.shard for held in (*layer.shard._shared, layer.shard._held)]
    return sum(x.untyped_storage().nbytes() for held in parts for x in (held.keys, held.values))


def rollouts(family):
    """As GRPO asks for them, but in any order and number."""
    (model, reference), batch = twins(family), left_padded(400, 400, 390, 399)
    batch = {name: x[[1, 0, 1, 2, 1, 1, 0, 1]] for name, x in batch.items()}
    found = []
    for each in (model, reference):
        torch.manual_seed(0)
        found.append(each.eval().generate(**batch, **OPTIONS, do_sample=True, top_k=0, max_new_tokens=5))
    assert torch.equal(found[0].sequences, found[1].sequences)
    assert len(found[0].sequences.unique(dim=0)) > 3
    assert_close(*(torch.stack(each.logits) for each in found))
    theirs = [layer for layer in found[1].cache.layers if getattr(layer, "keys", None) is not None]
    return held_bytes(found[0].cache) / sum(layer.keys.nbytes + layer.values.nbytes for layer in theirs)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.sweep)])
def test_samples_of_one_prompt_share_its_cache(ranks, family):
    # Half of 3 prompts for 8 rows, and room for the new tokens.
    assert max(ranks(2).run(rollouts, family)) < 0.25


def on_meshes(topology):
    """The replicas have prompts and answers of different lengths. With tp, the ranks have different seeds."""
    plan, replica = plan_of(2, topology=topology), 0 if "tp" in topology else dist.get_rank() // 2
    (model, reference), batch = twins("llama", plan=plan), left_padded(12 + 2 * replica, 12, 5)
    if topology.get("weights") == "external":
        policy = MixedPrecisionPolicy(param_dtype=torch.float64)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=runtime.mesh(plan)["dp", "cp"], mp_policy=policy)
    ours, _ = assert_same_text(model, reference, new=3 + replica, **batch)
    options = {"do_sample": True, "max_new_tokens": 4, **OPTIONS, **batch}
    torch.manual_seed(dist.get_rank())
    sampled = model.generate(**options).sequences
    torch.manual_seed(2 * replica)
    assert torch.equal(sampled, reference.generate(**options).sequences)
    with runtime.without_cp(model):
        # transformers' eager attention gives nan for left padding in float64.
        assert_same_text(model, reference, new=2, input_ids=token_ids(1, 5))
    return ours.cache.layers[0].keys.shape[1:3]


@pytest.mark.parametrize("topology", [{"tp": 2}, {"weights": "sharded"}, {"weights": "external"}])
def test_generation_with_tensor_parallelism_and_fsdp(ranks, topology):
    for heads, tokens in ranks(4).run(on_meshes, topology):
        assert (heads, 6 <= tokens <= 9) == (1 if "tp" in topology else 2, True)


def other_modes():
    (model, reference), batch = twins("gemma2"), left_padded(13, 13, 6)
    assert_same_text(model, reference, num_beams=3, num_return_sequences=2, **batch)
    assert_same_text(model, reference, new=3, use_cache=False, **batch)
    assert_same_text(model, reference, new=2, prefill_chunk_size=9, **batch)
    assert_same_text(model, reference, new=2, inputs_embeds=reference.get_input_embeddings()(token_ids(1, 7)))
    first, theirs = assert_same_text(model, reference, **batch)
    assert_same_text(model, reference, eos_token_id=int(first.sequences[0, 14]), **batch)
    # A second turn, padded in the middle.
    turn = left_padded(5, 3, 5)
    ids = torch.cat([first.sequences, turn["input_ids"]], 1)
    mask = torch.cat([batch["attention_mask"], torch.ones(2, 6).long(), turn["attention_mask"]], 1)
    ours, want = (
        each.generate(ids, attention_mask=mask, cache=out.cache, max_new_tokens=3, **OPTIONS)
        for each, out in ((model, first), (reference, theirs))
    )
    assert_close(torch.stack(ours.logits), torch.stack(want.logits))

    def first_rank_stops(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= 15 + dist.get_rank())

    assert model.generate(**batch, max_new_tokens=6, stopping_criteria=[first_rank_stops], **OPTIONS)[0].shape[1] == 15

    def adapted():
        options = {"target_modules": ["k_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(tiny(), peft.LoraConfig(r=2, **options))

    assert_same_text(copy.deepcopy(runtime.apply(plan_of(), adapted())), adapted(), new=3, **batch)


@pytest.mark.sweep
def test_beams_second_turns_stops_and_lora_equal_one_process(ranks):
    ranks(2).run(other_modes)


def own_loop():
    (model, reference), ids = twins("llama"), token_ids(2, 12)
    with torch.inference_mode():
        out = model.eval()(ids[:, :9])
    with torch.no_grad():
        steps = [out.logits, model(ids[:, 9:10], past_key_values=out.cache).logits]
        steps.append(model(ids[:, 10:], cache=out.cache, return_dict=False)[0])
        assert_close(torch.cat(steps, 1), reference(ids).logits)


def test_a_hand_written_loop_goes_on_from_the_cache_that_forward_returns(ranks):
    ranks(2).run(own_loop)


def between_steps():
    model, reference = twins("llama")
    for each in (model, reference):
        each.gradient_checkpointing_enable()
    assert_same_step(model, reference, batch_of("llama"))
    with torch.no_grad():
        assert_close(*(each.eval()(token_ids(3, 7)).logits for each in (model, reference)))
    ours, _ = assert_same_text(model, reference, new=4, input_ids=token_ids(1, 10))
    assert torch.equal(model.train().generate(token_ids(1, 10), max_new_tokens=4, **OPTIONS)[0], ours.sequences)
    assert_same_step(model, reference.train(), batch_of("llama", padded=True))


def test_train_evaluate_generate_and_train_again(ranks):
    ranks(2).run(between_steps)


def refusals():
    (model, reference), ids = twins("llama"), token_ids(1, 8)
    options = {"max_new_tokens": 2, **OPTIONS}
    for changes, message in [
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens asks for assisted"),
        ({"assistant_model": reference}, "assistant_model asks for assisted"),
        ({"cache_implementation": "static"}, "cache_implementation is static"),
        ({"cache": transformers.StaticCache(model.config, 16)}, "cannot split a StaticCache"),
        ({"cache": reference.eval()(ids[:, :4]).cache}, "is not split"),
        ({"position_ids": restarting_positions([[3, 5]])}, "packed documents"),
        ({"max_new_tokens": 2 + dist.get_rank()}, "disagree on max_new_tokens"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.eval().generate(ids, **options | changes)
    with pytest.raises(ValueError, match="no gradient"):
        model(ids[:, :1], cache=model(ids).cache)
    with torch.no_grad():
        with pytest.raises(ValueError, match="packed documents"):
            model(ids[:, :1], cache=model(ids, position_ids=restarting_positions([[3, 5]])).cache)
        with pytest.raises(ValueError, match="No cache is kept with labels"):
            model(ids[:, :1], cache=model(ids, labels=ids, use_cache=True).cache)
        with pytest.raises(ValueError, match=r"must be \[1, 9\]"):
            model(ids[:, :1], cache=model(ids).cache, attention_mask=torch.ones(1, 1))
        with pytest.raises(ValueError, match="Leave out is_causal=False"):
            model(ids[:, :2], cache=model(ids).cache, is_causal=False)
        with pytest.raises(ValueError, match="split over the ranks"):
            reference(ids[:, :1], cache=model(ids).cache)
    assert_same_text(model, reference, new=2, input_ids=ids)
    for family, message in [("t5", "encoder-decoder"), ("lfm2", "state a sharded KV cache cannot keep")]:
        gathered = plan_of(sequences={"text": {"gather": "model.layers.*.conv"}}) if family == "lfm2" else None
        model, reference = twins(family, plan=gathered)
        with pytest.warns(UserWarning, match=f"{message}.* each rank generates with all"):
            assert_same_text(model, reference, new=2, input_ids=ids)
        given = {"input_ids": ids, "use_cache": True} | ({"decoder_input_ids": ids} if family == "t5" else {})
        with pytest.raises(ValueError, match=r"without_cp"):
            model(**given, cache=model(**given).cache)
    assert_same_text(model, reference, new=2, input_ids=ids, use_cache=False)


def test_what_cannot_be_right_is_refused_by_name_and_the_next_call_works(ranks):
    ranks(2).run(refusals)


def turned_off():
    (model, reference), other = twins("llama"), runtime.apply(plan_of(), tiny())
    seen, others_seen, rank = watch_tokens(model), watch_tokens(other), dist.get_rank()
    with runtime.without_cp(model):
        with runtime.without_cp(model):
            if rank == 0:
                assert_same_text(model, reference, new=2, input_ids=token_ids(1, 5))
        ids = token_ids(2, 12)
        model.train()(ids[rank : rank + 1], labels=ids[rank : rank + 1]).loss.backward()
        other(ids)
    assert (set(seen.values()), set(others_seen.values())) == ({12}, {6})
    reference.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)
    with pytest.raises(KeyError), runtime.without_cp(model):
        raise KeyError
    assert_same_step(model, reference, batch_of("llama"))
    assert set(seen.values()) == {8}
    with pytest.raises(ValueError, match="nothing to turn off"), runtime.without_cp(reference):
        pass


def test_without_cp_makes_one_model_data_parallel_until_the_block_ends(ranks):
    ranks(2).run(turned_off)


def plain_turned_off():
    (model, reference), ids = plain_models.pair(plain_models.Decoder()), plain_models.token_ids(1, 10)
    with runtime.without_cp(model):
        assert plain_models.compare(model, reference, ids)[0] == 0
    assert plain_models.compare(model, reference, ids)[0] > 0


def test_without_cp_turns_off_a_plain_model_too(ranks):
    ranks(2).run(plain_turned_off)
