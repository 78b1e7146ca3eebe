"""Pretrained encoders and encoder-decoders on two ranks, against one process."""

import numpy as np
import pytest
import torch
import transformers

import planner
import runtime
from tests.support.families import assert_same_step, plan_of, watch_tokens
from tests.support.models import assert_close

pytestmark = pytest.mark.slow

SENTENCES = ["The river runs past the old mill and under a stone bridge before it reaches the sea.", "It is cold."]
MODELS = {
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


def batch_for(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    if "bert" in name:
        hidden = (torch.arange(labels.shape[1]) % 3 == 1) & (labels >= 0)
        masked = text.input_ids.masked_fill(hidden, tokenizer.mask_token_id)
        return {**text, "input_ids": masked, "labels": labels.masked_fill(~hidden, -100)}
    if "t5" in name:
        prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
        return {**tokenizer(prompts, padding=True, return_tensors="pt"), "labels": labels}
    seconds = np.arange(48000) / 16000
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = extractor(np.sin(2 * np.pi * (200 + 300 * seconds) * seconds), sampling_rate=16000, return_tensors="pt")
    return {"input_features": sound.input_features, "labels": labels[:1]}


def pretrained_step(name):
    load = getattr(transformers, MODELS[name]).from_pretrained
    model, reference = runtime.apply(plan_of(), load(name)), load(name)
    seen, whole, batch = watch_tokens(model), watch_tokens(reference), batch_for(name)
    ours, theirs = assert_same_step(model, reference, batch)
    counted = batch["labels"] >= 0
    assert_close(ours.logits[counted], theirs.logits[counted])
    assert whole
    assert all(seen[layer] <= length // 2 + 2 for layer, length in whole.items())


@pytest.mark.parametrize("name", MODELS)
def test_loss_logits_and_gradients_match_one_process(ranks, name):
    planner.compile({"model": name, "topology": {"cp": 2}})
    ranks(2).run(pretrained_step, name)
