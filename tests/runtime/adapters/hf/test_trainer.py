"""With one added line, a Trainer on several ranks logs, evaluates, steps and saves as one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import runtime
from tests.support.models import tiny, whole
from tests.support.spies import computed_pairs
from tests.support.stack import assert_same_weights, plan_of, swept, with_lora
from tests.support.trainers import launched, samples

LOGGED = ("loss", "grad_norm", "eval_loss", "eval_sum", "num_input_tokens_seen", "epoch")


def own_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


class Subclass(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        result = super().compute_loss(*args, **kwargs)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(16, 0))


def trainer_of(folder, dp=1, count=16, variant=None, **changes):
    options = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 4 // dp, "num_train_epochs": 2}
    options |= {"gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    options |= {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "epoch", "disable_tqdm": True}
    options |= {"include_num_input_tokens_seen": "all" if count % 4 == 0 else "no", "report_to": "none"}
    model = tiny(tie_word_embeddings=True, vocab_size=62)
    return (Subclass if variant == "subclass" else transformers.Trainer)(
        with_lora(model) if variant == "lora" else model,
        transformers.TrainingArguments(folder, use_cpu=True, **options | changes),
        train_dataset=Stream() if variant == "stream" else samples(count, 0),
        eval_dataset=samples(8 if variant == "own loss" else 7, 1),
        compute_metrics=lambda found: {"sum": float(abs(found.predictions).sum())},
        compute_loss_func=own_loss if variant == "own loss" else None,
    )


def results(trainer, resume=None):
    trainer.train(resume)
    logs = [(key, entry[key]) for entry in trainer.state.log_history for key in LOGGED if key in entry]
    return logs, trainer.state.global_step


def on_ranks(topology, folder, resume=None, **changes):
    with launched(), computed_pairs() as pairs:
        trainer = trainer_of(folder, topology.get("dp", 1), **changes)
        runtime.apply(plan_of(**topology), trainer)
        found = results(trainer, resume)
    return *found, {name: whole(x).clone() for name, x in trainer.model.state_dict().items()}, sum(pairs)


def compare(found, folder, **changes):
    with launched():
        reference = trainer_of(folder, **changes)
        expected, steps = results(reference)
    for logs, own_steps, state, _ in found:
        assert own_steps == steps
        assert logs == [(key, pytest.approx(value, rel=1e-4)) for key, value in expected]
        assert_same_weights(state, reference.model)
    return reference.model


def test_16_samples_on_4_ranks_at_cp_2_take_each_sample_once(ranks, tmp_path):
    changes = {"num_train_epochs": 1, "eval_strategy": "no", "save_strategy": "no"}
    found = ranks(4).run(on_ranks, {"dp": 2, "cp": 2}, tmp_path, per_device_train_batch_size=1, **changes)
    compare(found, tmp_path / "one", per_device_train_batch_size=2, **changes)
    assert found[0][1] == 4
    pairs = [each[3] for each in found]
    assert sum(pairs) == 16 * 2 * 4 * 78
    assert max(pairs) < 0.3 * sum(pairs)


@pytest.mark.parametrize(
    ("topology", "changes"),
    [
        ({"dp": 2, "cp": 2}, {"count": 13, "variant": "subclass"}),
        swept({"dp": 2, "cp": 2}, {"variant": "own loss"}),
        swept({"dp": 2, "cp": 2}, {"variant": "stream", "max_steps": 2, "gradient_checkpointing": True}),
        swept({"dp": 2, "cp": 2}, {"label_smoothing_factor": 0.1, "count": 13, "eval_strategy": "no"}),
        swept({"tp": 2, "cp": 2}, {"count": 8}),
        swept({"tp": 2, "cp": 2, "weights": "sharded"}, {"count": 8, "load_best_model_at_end": True}),
    ],
    ids=str,
)
def test_logs_steps_and_weights_match_one_process(ranks, tmp_path, topology, changes):
    compare(ranks(4).run(on_ranks, topology, tmp_path / "ranks", **changes), tmp_path / "one", **changes)


@pytest.mark.parametrize("variant", [None, swept("lora")])
def test_a_sharded_checkpoint_resumes_at_another_cp_and_in_a_plain_trainer(ranks, tmp_path, variant):
    changes = {"variant": variant, "load_best_model_at_end": True}
    first = ranks(4).run(on_ranks, {"dp": 2, "cp": 2, "weights": "sharded"}, tmp_path / "a", **changes)
    saved = str(tmp_path / "a" / "checkpoint-2")
    resumed = ranks(4).run(on_ranks, {"cp": 4, "weights": "sharded"}, tmp_path / "b", saved, **changes)
    reference = compare(first + resumed, tmp_path / "one", **changes)
    with launched():
        results(plain := trainer_of(tmp_path / "c", **changes), saved)
    assert_same_weights(plain.model.state_dict(), reference)


def in_bfloat16(folder):
    with launched():
        trainer = trainer_of(folder, count=8, bf16=True, eval_strategy="no", save_strategy="no")
        if dist.is_initialized():
            runtime.apply(plan_of(cp=2, weights="sharded"), trainer)
        seen = set()
        trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: seen.add(x.dtype))
        logs, _ = results(trainer)
    assert seen == {torch.bfloat16}
    return [value for _, value in logs]


@pytest.mark.sweep
def test_trainers_autocast_reaches_the_wrapped_model(ranks, tmp_path):
    assert ranks(2).run(in_bfloat16, tmp_path)[0] == pytest.approx(in_bfloat16(tmp_path), rel=4e-2)


def refusals(folder):
    with launched():
        for changes, plan, message in [
            ({"accelerator_config": {"dispatch_batches": True}}, plan_of(cp=2), "has dispatch_batches"),
            ({"average_tokens_across_devices": False}, plan_of(cp=2), "average_tokens_across_devices off"),
            ({}, plan_of({"loss": {"reduction": "sum"}}, cp=2), "counts the targets itself"),
            ({}, plan_of(cp=2, weights="external"), "Use replicated or sharded"),
        ]:
            trainer = trainer_of(folder, **changes)
            with pytest.raises(ValueError, match=message):
                runtime.apply(plan, trainer)
            assert "forward" not in vars(trainer.model)
        runtime.apply(plan_of(cp=2), trainer.model)
        with pytest.raises(ValueError, match="another topology"):
            runtime.apply(plan_of(cp=4), trainer)
        runtime.apply(plan_of(cp=2), trainer)
        with pytest.raises(ValueError, match="context-parallel already"):
            runtime.apply(plan_of(cp=2), trainer)


def test_options_that_would_change_the_numbers_are_refused(ranks, tmp_path):
    ranks(4).run(refusals, tmp_path)
