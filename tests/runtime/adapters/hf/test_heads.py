"""Classification, question answering and users' own heads on a split transformers model."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import runtime
from tests.support.families import (
    CLASSIC,
    DECODERS,
    TEXT,
    assert_same_outputs,
    assert_same_step,
    batch_of,
    lengths_mask,
    noise,
    own_rows,
    plan_of,
    twins,
    watch_tokens,
)
from tests.support.models import assert_close, assert_same_gradients, restarting_positions, tiny, token_ids

HEADLESS = ("lfm2", "qwen3_5_moe_text")
ROWS, TOKENS, SPANS = (
    f"AutoModelFor{task}" for task in ("SequenceClassification", "TokenClassification", "QuestionAnswering")
)
CASES = [
    *((family, ROWS) for family in (*CLASSIC, *DECODERS, "bert", "t5") if family not in HEADLESS),
    *(
        (family, TOKENS)
        for family in (*CLASSIC, *DECODERS, "bert", "t5")
        if family not in (*HEADLESS, "gemma3_text", "qwen3_5_text")
    ),
    *(
        (family, SPANS)
        for family in ("llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_next", "bert", "t5")
    ),
    ("bert", "BertForPreTraining"),
    ("bert", "BertForNextSentencePrediction"),
    ("bert", "BertForMultipleChoice"),
    ("bert", "BertLMHeadModel"),
    ("whisper", "WhisperForAudioClassification"),
]


def head_twins(family, auto, plan=None, **changes):
    sizes = {"num_labels": 2 if auto == SPANS else 3, "classifier_dropout": 0.0, "pad_token_id": 0}
    sizes |= {"BertLMHeadModel": {"is_decoder": True}}.get(auto, {})
    sizes |= {"whisper": {"use_weighted_layer_sum": True}}.get(family, {})
    return twins(family, auto, plan, **sizes | changes)


def head_batch(family, auto, *, padded=True):
    mask = lengths_mask(TEXT, TEXT, 9 if padded else TEXT)
    ids = token_ids(2, TEXT).scatter(1, mask.sum(1, keepdim=True) - 1, 2) * mask
    batch, classes = {"input_ids": ids, "attention_mask": mask}, torch.tensor([1, 0])
    words = ids.masked_fill((mask == 0) | (ids % 4 == 0), -100)
    if family == "whisper":
        return {"input_features": batch_of(family)["input_features"], "labels": classes}
    if family == "bert":
        batch["token_type_ids"] = ids % 2
    if auto == "BertForMultipleChoice":
        batch = {name: torch.stack([x, x.flip(0), x.roll(1, 1)], 1) for name, x in batch.items()}
    return batch | {
        TOKENS: {"labels": words.where(words < 0, words % 3)},
        SPANS: {"start_positions": torch.tensor([3, 7]), "end_positions": torch.tensor([12, 99])},
        "BertForPreTraining": {"labels": words, "next_sentence_label": classes},
        "BertLMHeadModel": {"labels": words},
    }.get(auto, {"labels": classes})


def head_step(family, auto, cp):
    model, reference = head_twins(family, auto, plan_of(cp))
    seen, whole, joined = watch_tokens(model), watch_tokens(reference), head_batch(family, auto)
    assert_same_step(model, reference, own_rows(joined, cp), joined)
    assert all(seen[name] <= length // cp + 2 for name, length in whole.items())
    if cp == dist.get_world_size():
        assert_same_outputs(model, reference, head_batch(family, auto, padded=False))


@pytest.mark.parametrize(("family", "auto"), CASES)
def test_each_head_matches_one_process(ranks, family, auto):
    ranks(3).run(head_step, family, auto, 3)


@pytest.mark.parametrize(("family", "auto"), [case for case in CASES if case[0] in ("llama", "bert", "t5", "whisper")])
def test_each_head_joins_its_loss_over_replicas(ranks, family, auto):
    ranks(4).run(head_step, family, auto, 2)


@pytest.mark.parametrize("cp", [2, 4])
@pytest.mark.parametrize("auto", [ROWS, TOKENS])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_classification_at_other_degrees(ranks, family, auto, cp):
    ranks(cp).run(head_step, family, auto, cp)


def problem_step(labels, changes):
    model, reference = head_twins("bert", ROWS, plan_of(2), **changes)
    joined = head_batch("bert", ROWS) | {"labels": labels}
    assert_same_step(model, reference, own_rows(joined, 2), joined)
    assert model.config.problem_type == reference.config.problem_type


@pytest.mark.parametrize(
    ("labels", "changes"),
    [
        (torch.tensor([0.5, -2.0]), {"num_labels": 1}),
        (noise(2, 3), {"problem_type": "regression"}),
        (torch.tensor([[1.0, 0, 1], [0, 0, 1]]), {}),
        (torch.tensor([-100, 2]), {}),
    ],
    ids=["regression", "three regressions", "several labels", "a replica without a target"],
)
def test_each_kind_of_problem_is_joined_over_replicas(ranks, labels, changes):
    ranks(4).run(problem_step, labels, changes)


def counted(reduction, count, factor):
    model, reference = head_twins("bert", ROWS, plan_of(2, loss={"reduction": reduction}))
    joined = head_batch("bert", ROWS)
    loss, expected = model(**own_rows(joined, 2), num_items_in_batch=count).loss, factor * reference(**joined).loss
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(("reduction", "count", "factor"), [("sum", None, 2), ("token_mean", 8, 0.25)])
def test_a_loss_over_rows_follows_the_reduction_and_the_count(ranks, reduction, count, factor):
    ranks(4).run(counted, reduction, count, factor)


def pools_padding(family):
    model, reference = head_twins(family, ROWS)
    mask = lengths_mask(TEXT, TEXT, 9)
    batch = {"input_ids": token_ids(2, TEXT), "attention_mask": mask.flip(1) if family == "bert" else mask}
    assert_same_step(model, reference, batch | {"labels": torch.tensor([1, 0])})


@pytest.mark.parametrize("family", ["bert", "llama", "qwen3_next"])
def test_a_head_that_pools_a_padded_position_gets_the_models_value_there(ranks, family):
    ranks(3).run(pools_padding, family)


def packed_tags():
    model, reference = head_twins("llama", TOKENS)
    ids, documents = token_ids(1, TEXT), [5, 8, 3]
    output = model(input_ids=ids, labels=ids % 3, position_ids=restarting_positions([documents]))
    alone = torch.cat([reference(each).logits for each in ids.split(documents, 1)], 1)
    assert_close(output.logits, alone)
    assert_close(output.loss, F.cross_entropy(alone[0], ids[0] % 3))


def test_token_classification_of_packed_documents_keeps_every_label(ranks):
    ranks(3).run(packed_tags)


class ShiftsByHand(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.lm_head(self.model(input_ids, attention_mask=attention_mask)[0])
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


class MeanPooled(transformers.BertForSequenceClassification):
    def forward(self, labels, **batch):
        logits = self.classifier(self.bert(**batch)[0].mean(1))
        return transformers.modeling_outputs.SequenceClassifierOutput(F.cross_entropy(logits, labels), logits)


def own_head(family, auto, batch, changes):
    model, reference = twins(family, auto, **changes)
    seen, whole = watch_tokens(model), watch_tokens(reference)
    assert_same_step(model, reference, batch)
    assert all(seen[name] <= length // 3 + 2 for name, length in whole.items())


@pytest.mark.parametrize(
    ("family", "auto", "batch", "changes"),
    [
        ("llama", ShiftsByHand, batch_of("llama", padded=True), {}),
        ("bert", MeanPooled, batch_of("bert", padded=True) | {"labels": torch.tensor([1, 0])}, {}),
        ("whisper", "WhisperForCausalLM", batch_of("llama"), {}),
        (
            "vit",
            "ViTForMaskedImageModeling",
            {"pixel_values": noise(2, 3, 8, 8), "bool_masked_pos": noise(2, 16) > 0},
            {"image_size": 8, "encoder_stride": 2},
        ),
    ],
    ids=["shifts by hand", "pools the padding too", "whisper decoder", "masked image"],
)
def test_any_other_head_runs_on_the_whole_result(ranks, family, auto, batch, changes):
    ranks(3).run(own_head, family, auto, batch, changes)


def own_loss_on_replicas():
    model, _ = twins("llama", ShiftsByHand, plan_of(2))
    with pytest.raises(ValueError, match="ShiftsByHand computes a loss of its own, which cannot be joined"):
        model(**batch_of("llama"))


def test_a_heads_own_loss_is_refused_where_it_would_have_to_be_joined(ranks):
    ranks(4).run(own_loss_on_replicas)


def bad_batch_on_one_rank():
    model, reference = head_twins("bert", ROWS, plan_of(2))
    joined = head_batch("bert", ROWS)
    with pytest.raises(ValueError, match="labels holds 7, but the list of classes runs from 0 to 2"):
        model(**own_rows(joined, 2) | {"labels": torch.tensor([7 if dist.get_rank() == 3 else 1])})
    assert_same_step(model, reference, own_rows(joined, 2), joined)


def test_a_bad_label_on_one_rank_stops_every_rank(ranks):
    ranks(4).run(bad_batch_on_one_rank)


IDS = token_ids(2, TEXT)


@pytest.mark.parametrize(
    ("family", "auto", "batch", "message"),
    [
        ("llama", "AutoModelForQuestionAnswering", {"position_ids": restarting_positions([[9, 7]])}, "each row"),
        ("bert", ROWS, {"labels": IDS}, r"labels has shape \[2, 16\], but the head predicts \[2\]"),
        ("bert", SPANS, {"end_positions": IDS[:, 0]}, "needs both start_positions and end_positions"),
        ("bert", "BertForMaskedLM", {"shift_labels": IDS}, "does not know how to split shift_labels"),
        ("bert", "BertForMaskedLM", {"token_type_ids": IDS}, "token_type_ids holds .* from 0 to 1"),
        ("bert", "BertForMaskedLM", {"input_ids": token_ids(1, 65)}, "position table runs from 0 to 63"),
        ("t5", "T5ForConditionalGeneration", {}, "The decoder has no tokens"),
        ("t5", "T5ForConditionalGeneration", {"labels": IDS, "cu_seq_lens_q": [0, 4, 16, 32]}, "neither packed"),
        ("whisper", "WhisperForAudioClassification", {"input_ids": None, "input_features": noise(1, 5, 9)}, "to 38"),
    ],
)
def test_what_a_head_cannot_honour_is_refused(family, auto, batch, message):
    model = runtime.apply(plan_of(1), tiny(family, auto=auto))
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": IDS} | batch)
