"""With one added line, a Trainer on several ranks logs, evaluates, steps and saves as one process does."""

import os
import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

import runtime
from runtime.wrapper.stock import packages_of
from tests.support.models import assert_close, tiny, whole
from tests.support.observer import Observer
from tests.support.quick_interpreter import without_repeated_work
from tests.support.spies import computed_pairs
from tests.support.stack import assert_same_weights, plan_of, swept, with_lora
from tests.support.trainers import CP, DP_CP, assert_same_run, launched, samples, size_of, weights_of

LOGGED = ("loss", "grad_norm", "eval_loss", "eval_sum", "num_input_tokens_seen", "epoch")


def own_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


class Subclass(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        result = super().compute_loss(*args, **kwargs)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + 0.01 * outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, seed=0):
        self.count, self.seed = count, seed

    def __iter__(self):
        return iter(samples(self.count, self.seed))


def with_scores(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids[:, 0] / 30}


def in_one_row(rows):
    ids = torch.cat([row["input_ids"] for row in rows])[None]
    places = torch.arange(12).repeat(len(rows))[None]
    return {"input_ids": ids, "labels": ids.masked_fill(places == 0, -100), "position_ids": places}


def trainer_of(folder, dp=1, count=16, variant=None, **changes):
    options = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 4 // dp, "num_train_epochs": 2}
    options |= {"gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    options |= {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "epoch", "disable_tqdm": True}
    options |= {"include_num_input_tokens_seen": "all", "report_to": "none"}
    model = tiny(tie_word_embeddings=True, vocab_size=62)
    if variant == "regression":
        model = tiny(auto="AutoModelForSequenceClassification", num_labels=1, pad_token_id=0)
    return {"subclass": Subclass, "logits": ReadsLogits}.get(variant, transformers.Trainer)(
        with_lora(model) if variant == "lora" else model,
        transformers.TrainingArguments(folder, use_cpu=True, **options | changes),
        train_dataset=Stream(count) if variant == "stream" else samples(count, 0),
        eval_dataset=Stream(5, 1) if variant == "stream" else samples(7 if count % 4 == 0 else 5, 1),
        data_collator={"regression": with_scores, "packed": in_one_row}.get(variant),
        compute_metrics=None if variant == "packed" else lambda found: {"sum": float(abs(found.predictions).sum())},
        compute_loss_func=own_loss if variant == "own loss" else None,
    )


def results(trainer, resume=None):
    trainer.train(resume)
    logs = [(key, entry[key]) for entry in trainer.state.log_history for key in LOGGED if key in entry]
    return logs, trainer.state.global_step


def on_ranks(topology, folder, resume=None, spec=None, **changes):
    with launched(), computed_pairs() as pairs:
        trainer = trainer_of(folder, topology.get("dp", 1), **changes)
        runtime.apply(plan_of(spec, **topology), trainer)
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
        ({"dp": 2, "cp": 2}, {"variant": "stream", "count": 9, "max_steps": 3, "gradient_checkpointing": True}),
        swept({"dp": 2, "cp": 2}, {"variant": "own loss", "count": 13}),
        swept({"dp": 2, "cp": 2}, {"variant": "regression", "count": 13}),
        swept({"dp": 2, "cp": 2}, {"variant": "packed", "count": 13}),
        swept({"dp": 2, "cp": 2}, {"label_smoothing_factor": 0.1, "count": 15}),
        swept({"dp": 2, "cp": 2}, {"variant": "logits", "eval_strategy": "no"}),
        swept({"tp": 2, "cp": 2}, {"count": 8}),
        swept({"tp": 2, "cp": 2, "weights": "sharded"}, {"count": 8, "load_best_model_at_end": True}),
    ],
    ids=str,
)
def test_logs_steps_and_weights_match_one_process(ranks, tmp_path, topology, changes):
    compare(ranks(4).run(on_ranks, topology, tmp_path / "ranks", **changes), tmp_path / "one", **changes)


@pytest.mark.sweep
def test_the_memory_keys_go_with_the_trainers_own_checkpointing(ranks, tmp_path):
    spec = {"memory": {"checkpoint": "layers", "offload": True, "mlp_tiles": 2, "head_rounds": 2}}
    changes = {"count": 8, "gradient_checkpointing": True}
    found = ranks(2).run(on_ranks, {"cp": 2, "weights": "sharded"}, tmp_path / "ranks", spec=spec, **changes)
    compare(found, tmp_path / "one", **changes)


def predict_a_stream(folder, dp):
    with launched():
        trainer = trainer_of(folder, dp)
        if dist.is_initialized():
            runtime.apply(plan_of(cp=2), trainer)
        found = trainer.predict(Stream(5))
    return torch.from_numpy(found.predictions), found.metrics["test_loss"]


def test_a_stream_of_5_samples_gives_5_predictions(ranks, tmp_path):
    logits, loss = predict_a_stream(tmp_path, 1)
    for own_logits, own_loss in ranks(4).run(predict_a_stream, tmp_path, 2):
        assert len(own_logits) == 5
        assert_close(own_logits, logits)
        assert own_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("variant", [None, "lora"])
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
        trainer.model.model.layers[0].mlp.register_forward_hook(Observer(lambda _, __, x: seen.add(x.dtype)))
        gathered, layer = set(), trainer.model.model.layers[0]
        layer.mlp.register_forward_pre_hook(Observer(lambda mlp, _: gathered.add(mlp.up_proj.weight.dtype)))
        logs, _ = results(trainer)
    assert seen == {torch.bfloat16}
    assert gathered == {torch.bfloat16 if dist.is_initialized() else torch.float32}
    assert {p.dtype for p in trainer.model.parameters()} == {torch.float32}
    return [value for _, value in logs]


@pytest.mark.sweep
def test_under_bf16_sharded_weights_travel_in_bfloat16_and_are_kept_in_float32(ranks, tmp_path):
    assert ranks(2).run(in_bfloat16, tmp_path)[0] == pytest.approx(in_bfloat16(tmp_path), rel=4e-2)


def with_speedups(folder, topology, option):
    """The compiler's back end only counts graphs. Liger's kernels run under Triton's interpreter."""
    graphs, changes = [], {"count": 8, "eval_strategy": "no", "save_strategy": "no", "optim": "sgd"}
    with launched(), computed_pairs() as pairs, ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        if dist.is_initialized() and option == "torch_compile":
            changes |= {"torch_compile_backend": "eager"}
            stack.callback(torch.compiler.reset)
            stack.enter_context(patch.object(torch, "compile", partial(counting, torch.compile, graphs)))
        elif dist.is_initialized():
            # The interpreter passes a kernel Python's own floats, which Liger's SwiGLU does not take.
            changes |= {"use_liger_kernel": True, "liger_kernel_config": {"swiglu": False}}
            stack.callback(vars(modeling_llama).update, dict(vars(modeling_llama)))
            stack.enter_context(without_repeated_work())
            # The interpreter has no libdevice.
            stack.enter_context(
                patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: 1 / sys.modules["triton"].language.sqrt(x))
            )
        trainer = trainer_of(folder, topology.get("dp", 1) if dist.is_initialized() else 1, **changes)
        if dist.is_initialized():
            runtime.apply(plan_of(**topology), trainer)
        logs, _ = results(trainer)
        norm = trainer.model.model.layers[0].input_layernorm
        assert not dist.is_initialized() or graphs or "liger_kernel" in packages_of(norm.forward)
    return logs, weights_of(trainer.model), sum(pairs)


def counting(original, graphs, model, **options):
    return original(model, **options | {"backend": lambda graph, _: graphs.append(graph) or graph.forward})


@pytest.mark.sweep
@pytest.mark.parametrize("option", ["torch_compile", "use_liger_kernel"])
@pytest.mark.parametrize("topology", [CP, DP_CP], ids=str)
def test_compiled_and_fused_layers_give_the_same_numbers(ranks, tmp_path, topology, option):
    if option == "use_liger_kernel" and torch.cuda.is_available():
        pytest.skip("On a machine with a GPU, Triton's interpreter is off.")
    found = ranks(size_of(topology)).run(with_speedups, tmp_path / "ranks", topology, option)
    assert_same_run(found, with_speedups(tmp_path / "one", topology, option))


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


def with_random_masks(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.5, -100)}


def saved_at_dp_2_and_resumed_at_cp_2(folder):
    for topology, resume in (({"dp": 2, "cp": 1}, None), ({"cp": 2}, str(folder / "checkpoint-1"))):
        with launched():
            trainer = trainer_of(folder, topology.get("dp", 1), save_strategy="steps", save_steps=1, eval_strategy="no")
            # As dropout does, this leaves each replica's generator elsewhere.
            draws = 1 + dist.get_rank() * (resume is None)
            trainer.data_collator = lambda rows, draws=draws: (torch.rand(draws), with_random_masks(rows))[1]
            runtime.apply(plan_of(**topology), trainer).train(resume_from_checkpoint=resume)
    return trainer.state.global_step


@pytest.mark.sweep
def test_a_masking_collator_resumes_at_another_topology(ranks, tmp_path):
    assert ranks(2).run(saved_at_dp_2_and_resumed_at_cp_2, tmp_path) == [4, 4]


def evaluated_for_the_loss(folder):
    with launched(), patch("runtime.adapters.hf.lazy_logits._log_cost", side_effect=AssertionError("it built logits")):
        trainer = trainer_of(folder)
        trainer.compute_metrics = None
        return (runtime.apply(plan_of(cp=2), trainer) if dist.is_initialized() else trainer).evaluate()["eval_loss"]


def test_an_evaluation_of_the_loss_alone_builds_no_logits(ranks, tmp_path):
    assert ranks(2).run(evaluated_for_the_loss, tmp_path) == [pytest.approx(evaluated_for_the_loss(tmp_path))] * 2
