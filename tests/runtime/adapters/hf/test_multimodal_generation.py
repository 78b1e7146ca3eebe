"""`generate` on a multimodal model: its towers, its prompt and its KV cache are split."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import runtime
from benchmarks.model_sweep.tiny import tiny_model
from tests.runtime.adapters.hf.test_any_model import image_batch
from tests.runtime.adapters.hf.test_generation import OPTIONS, assert_same_text
from tests.runtime.adapters.hf.test_multimodal import twins, watch_layers
from tests.support.families import plan_of
from tests.support.models import VOCABULARY, assert_close
from tests.support.multimodal import MULTIMODAL, batch_of_rows, one_large, tiny_multimodal, usual_rows
from tests.support.spies import computed_pairs

_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def prompts(family, rows, seed=0):
    """Padded on the left."""
    batch = batch_of_rows(family, rows, seed)
    del batch["labels"]
    order = batch["attention_mask"].argsort(dim=1, stable=True)
    return {name: x.gather(1, order) if name in _BY_TOKEN else x for name, x in batch.items()}


def words_only(model):
    return {"suppress_tokens": [0, *range(VOCABULARY, model.config.get_text_config().vocab_size)]}


def assert_split(ours, theirs):
    """The full layers' keys are spread over the ranks."""
    pairs = zip([x for x in ours.cache.layers if x.shard], _with_keys(theirs.cache), strict=True)
    held = torch.tensor([[own.keys.shape[2], whole.keys.shape[2]] for own, whole in pairs]).amax(0)
    assert held[0] < 0.75 * held[1]


def _with_keys(cache):
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def two_turns(family):
    (model, reference), batch = twins(family), prompts(family, usual_rows(family))
    seen, whole = watch_layers(model), watch_layers(reference)
    assert_split(*assert_same_text(model, reference, new=1, **batch, **words_only(model)))
    assert all(sum(seen[sequence]) < 0.7 * sum(tokens) for sequence, tokens in whole.items())
    assert_same_text(model, reference, new=2, **prompts(family, [[5], [3]]), **words_only(model))
    ours, theirs = assert_same_text(model, reference, new=3, **batch, **words_only(model))
    for rows in ([[3], [2]], one_large(family) * 2):
        turn, new = prompts(family, rows, 7), ours.sequences[:, batch["input_ids"].shape[1] :]
        between = {"input_ids": new, "attention_mask": torch.ones_like(new)}
        for name in (name for name in _BY_TOKEN if name in batch):
            turn[name] = torch.cat([batch[name], between.get(name, torch.zeros_like(new)), turn[name]], 1)
        # Qwen's rotary positions are worked out anew, from the grids of all turns.
        if turn.keys() & {"image_grid_thw"}:
            turn["position_ids"] = turn["attention_mask"].cumsum(1)
        found = [
            each.generate(**turn, **OPTIONS, **words_only(model), cache=copy.deepcopy(out.cache), max_new_tokens=2)
            for each, out in ((model, ours), (reference, theirs))
        ]
        assert_close(*(torch.stack(each.logits) for each in found))


@pytest.mark.parametrize(
    "family",
    [name if name in ("qwen3_vl", "gemma3") else pytest.param(name, marks=pytest.mark.sweep) for name in MULTIMODAL],
)
def test_two_turns_with_left_padding_equal_one_process(ranks, family):
    ranks(2).run(two_turns, family)


def samples(family):
    (model, reference), rows = twins(family), usual_rows(family)
    batch, found = prompts(family, rows), []
    options = OPTIONS | words_only(model) | {"do_sample": True, "max_new_tokens": 3}
    with computed_pairs() as once:
        model.eval().generate(**batch, **options | {"max_new_tokens": 1})
    with computed_pairs() as thrice:
        model.generate(**batch, **options | {"max_new_tokens": 1}, num_return_sequences=3)
    assert sum(thrice) == sum(once)
    # The first two rows have the same words, and other images.
    repeated = batch_of_rows(family, rows[:1], 0), batch_of_rows(family, rows[:1], 5)
    repeated[1]["input_ids"] = repeated[0]["input_ids"]
    joined = {name: torch.cat([repeated[i][name] for i in (0, 1, 0)]) for name in repeated[0] if name != "labels"}
    for each in (model, reference):
        torch.manual_seed(0)
        found.append(each.eval().generate(**joined, **options))
    assert_close(*(torch.stack(each.logits) for each in found))
    assert [len(layer.shard._shared[0].keys) for layer in found[0].cache.layers] == [2, 2]
    ours = model.generate(**batch, **options, num_return_sequences=3)
    assert_close(ours.logits[0], reference.generate(**batch, **options).logits[0].repeat_interleave(3, 0))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "idefics3", "qwen2_audio"])
def test_samples_of_a_prompt_run_it_once(ranks, family):
    ranks(2).run(samples, family)


def own_loop():
    (model, reference), batch = twins("qwen2_vl"), prompts("qwen2_vl", one_large("qwen2_vl"))
    with torch.no_grad():
        found = [
            each(input_ids=torch.tensor([[5, 6]]), cache=each.eval()(**batch).cache).logits
            for each in (model, reference)
        ]
    assert_close(*found)


def test_a_hand_written_loop_goes_on_from_the_rotary_positions_of_its_images(ranks):
    ranks(2).run(own_loop)


def other_types(name, topology):
    changes = {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0} if name == "gemma4" else {}
    reference = tiny_model(name, "image-text", **changes)
    model = runtime.apply(plan_of(2, topology=topology), copy.deepcopy(reference))
    batch = {key: x for key, x in image_batch(name, reference.config).items() if key != "labels"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, theirs = assert_same_text(model, reference, new=2 + dist.get_rank() // 2, **batch)
    is_whole = any("generates with all" in str(each.message) for each in caught)
    if name != "paligemma":
        assert not is_whole
        assert_split(ours, theirs)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4", "llama4", "mistral3", "paligemma"])
def test_hybrids_and_models_whose_towers_run_whole(ranks, name):
    ranks(2).run(other_types, name, {})


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "paligemma"])
def test_replicas_with_sharded_weights(ranks, name):
    ranks(4).run(other_types, name, {"weights": "sharded"})


def greedy_and_beams(family, folder):
    """The model comes from a checkpoint, whose config may differ from the one that was saved."""
    reference, batch = tiny_multimodal(family), prompts(family, usual_rows(family))
    model = runtime.apply(plan_of(), type(reference).from_pretrained(folder, attn_implementation="eager"))
    assert_same_text(model, reference, new=3, **batch, **words_only(model))
    assert_same_text(model, reference, new=2, num_beams=2, **prompts(family, one_large(family)), **words_only(model))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "llava"])
def test_greedy_and_beam_search_on_every_release(ranks, family, tmp_path):
    tiny_multimodal(family).save_pretrained(tmp_path)
    ranks(2).run(greedy_and_beams, family, tmp_path)
