"""What a run says of itself: its figures, a slow rank, a spec that it departs from, and why memory ran out."""

import json
import logging
import time
import traceback
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

import runtime
from runtime.base.meter import Stopwatch
from tests.support.families import plan_of
from tests.support.models import tiny, token_ids
from tests.support.observer import Observer
from tests.support.trainers import launched, samples

IDS = token_ids(2, 37)
BATCH = {"input_ids": IDS, "labels": IDS}


@contextmanager
def logged():
    lines = []
    with patch.object(logging.getLogger("seqplan"), "warning", lines.append):
        yield lines


def after_a_step():
    model = runtime.apply(plan_of(topology={"strategy": "ring"}), tiny())
    assert runtime.stats(model) == {}
    began = time.perf_counter()
    model(**BATCH).loss.backward()
    plan = runtime.last_plan(model)
    return runtime.stats(model), time.perf_counter() - began, plan.explain(), plan.explain(html=True)


def test_the_figures_of_the_last_step_and_their_predictions(ranks):
    found = ranks(2).run(after_a_step)
    assert sum(stats["local_tokens"] for stats, *_ in found) == 74
    for stats, seconds, text, page in found:
        assert json.loads(json.dumps(stats)) == stats
        assert (stats["tokens"], stats["strategy"], stats["kernels"]) == (74, {"decoder": "ring"}, {"decoder": ["cpu"]})
        assert 1 <= stats["balance"] < 1.1
        assert stats["bytes_sent"] == stats["predicted"]["bytes_sent"] > 0
        assert 0 < stats["waiting_seconds"] < stats["attention_seconds"] < seconds
        assert stats["peak_memory_bytes"] > stats["predicted"]["peak_memory_bytes"] > 0
        assert all(words in text and words in page for words in ("37 tokens", "all in float32", "batch 2"))


def test_a_model_that_is_not_wrapped_has_no_figures():
    with pytest.raises(ValueError, match="is no model that"):
        runtime.stats(torch.nn.Linear(1, 1))


def test_a_stopwatch_never_waits_for_a_device():
    class Event:
        is_done = False

        def __init__(self, enable_timing):
            self.record, self.elapsed_time = lambda stream: None, lambda stop: 250

        def query(self):
            return Event.is_done

    stopwatch = Stopwatch()
    with patch.object(torch.cuda, "Event", Event), patch.object(torch.cuda, "current_stream"):
        for _ in range(2):
            with stopwatch.running(torch.device("cuda")):
                assert stopwatch.seconds() in (0, None)
    assert stopwatch.seconds() is None
    Event.is_done = True
    assert stopwatch.seconds() == 0.5


def with_a_slow_rank(slow_steps, weights):
    model = runtime.apply(plan_of(topology={"weights": weights}), tiny())
    with logged() as lines:
        for step in range(11):
            pause = 0.3 * (dist.get_rank() == 1 and step in slow_steps)
            with model.model.norm.register_forward_pre_hook(Observer(lambda *_, pause=pause: time.sleep(pause))):
                model(**BATCH).loss.backward()
    return [line for line in lines if "slow" in line]


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
def test_a_rank_that_is_steadily_slow_is_named(ranks, weights):
    (message,), others = ranks(2).run(with_a_slow_rank, range(11), weights)
    assert ("rank 1 is steadily slow" in message, others) == (True, [])
    assert ranks(2).run(with_a_slow_rank, [3, 4], weights) == [[], []]


def out_of_memory(in_backward):
    def fail(*_):
        if dist.get_rank() == 1:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")

    def fail_later(module, inputs, output):
        output.register_hook(fail)

    model = runtime.apply(plan_of(), tiny())
    model.model.layers[0].mlp.register_forward_hook(Observer(fail_later if in_backward else fail))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(**BATCH).loss.backward()
    return "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_out_of_memory_error_says_what_to_try(ranks, in_backward):
    text = ranks(2).run(out_of_memory, in_backward)[1]
    assert all(words in text for words in ("2 x 37 tokens of text", "The predicted peak is", "weights", "Next, try "))


def trained_by(spec, folder):
    with launched(), logged() as lines:
        options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "logging_steps": 1}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=2, save_strategy="no", **options)
        trainer = runtime.apply(plan_of(**spec), transformers.Trainer(tiny(), arguments, train_dataset=samples(8, 0)))
        trainer.train()
    return [line for line in lines if "first step" not in line], trainer.state.log_history[0]


def test_a_run_that_departs_from_its_spec_is_reported_once_and_trainers_log_the_figures(ranks, tmp_path):
    spec = {"config": tiny().config.to_dict(), "training": {"lora_rank": 8}, "sequences": {"text": {"length": 8}}}
    ((message,), log), (others, _) = ranks(2).run(trained_by, spec, tmp_path)
    expected = (
        "dtype is float32, not bfloat16",
        "lora_rank is unset, not 8",
        "micro_batches is 2, not 1",
        "is 12, not 8",
    )
    assert (all(words in message for words in expected), others) == (True, [])
    assert (log["seqplan/tokens"], log["seqplan/bytes_sent"] > 0) == (12, True)
    assert ranks(2).run(trained_by, {}, tmp_path)[0][0] == []
    (message,), _ = ranks(2).run(trained_by, {"topology": {"device_memory": "100KiB"}}, tmp_path)[0]
    assert "will not fit" in message
    assert "Next, try topology.weights: sharded" in message


def best_tokens():
    model, reference = runtime.apply(plan_of(), tiny()), tiny()
    with logged() as lines:
        logits = model(**BATCH).logits
        assert torch.equal(logits.detach().double().argmax(dim=-1), reference(**BATCH).logits.argmax(-1))
    with torch.no_grad():
        logits[..., 5] = 1e4
    assert logits.argmax(-1).eq(5).all()
    return [line for line in lines if "logits were read" in line]


def test_an_accuracy_needs_no_whole_logits(ranks):
    assert ranks(2).run(best_tokens) == [[], []]
