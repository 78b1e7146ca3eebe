"""With one added line, TRL's trainers log and step as they do in one process, and every model of theirs is split."""

import re
import warnings
import zlib
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import runtime
from runtime.base.patching import overrides_in
from tests.support.models import tiny
from tests.support.multimodal import tiny_multimodal
from tests.support.spies import computed_pairs
from tests.support.stack import plan_of, swept
from tests.support.trainers import (
    CP,
    DP_CP,
    assert_same_run,
    launched,
    logs_of,
    size_of,
    texts,
    weights_of,
    word_tokenizer,
)

pytestmark = pytest.mark.imports("trl.trainer.sft_trainer")
SHARDED = DP_CP | {"weights": "sharded"}


def columns(count, seed, *names):
    from datasets import Dataset

    return Dataset.from_dict({name: texts(count, seed + 10 * index) for index, name in enumerate(names)})


def saved(folder, seed=0, **changes):
    """TRL loads its reference model from the policy's folder."""
    model = tiny(seed=seed, pad_token_id=0, **changes)
    with patch.object(model, "should_save_on_this_rank", bool, create=True):
        model.save_pretrained(folder := folder / f"model{seed}-{dist.get_rank() if dist.is_initialized() else ''}")
    return type(model).from_pretrained(folder)


def sft(trl, folder, options, extras):
    train, held_out = (columns(count, seed, "prompt", "completion") for count, seed in ((13, 0), (5, 1)))
    config = trl.SFTConfig(**options | {"eval_strategy": "epoch"})
    return trl.SFTTrainer(saved(folder), config, train_dataset=train, eval_dataset=held_out, **extras)


def dpo(trl, folder, options, extras):
    train, held_out = (columns(count, seed, "prompt", "chosen", "rejected") for count, seed in ((13, 0), (5, 1)))
    extras |= {} if "peft_config" in extras else {"ref_model": saved(folder, 1)}
    config = trl.DPOConfig(**options | {"eval_strategy": "epoch"})
    return trl.DPOTrainer(saved(folder), args=config, train_dataset=train, eval_dataset=held_out, **extras)


def reward(trl, folder, options, extras):
    model = saved(folder, auto="AutoModelForSequenceClassification", num_labels=1)
    train = columns(13, 0, "chosen", "rejected")
    return trl.RewardTrainer(model, trl.RewardConfig(**options), train_dataset=train, **extras)


def fixed_completions(trainer):
    """Replicas sample by seeds of their own, so to compare them with one process the completions must be given."""

    def generate(prompt_ids, *args, **kwargs):
        draws = (zlib.crc32(repr((ids, index % 2)).encode()) for index, ids in enumerate(prompt_ids))
        return [[3 + (draw >> shift) % 58 for shift in range(2 + draw % 5)] + [2] for draw in draws], None, None

    trainer._generate_single_turn = generate


def grpo(trl, folder, options, extras):
    def share_of_even_words(completion_ids, **_):
        return [sum(word % 2 == 0 for word in ids) / len(ids) for ids in completion_ids]

    samples = options.pop("samples", False)
    config = trl.GRPOConfig(**{"num_generations": 2, "max_completion_length": 6, "beta": 0.1} | options)
    rewards = [share_of_even_words]
    if not samples:
        rewards.append(saved(folder, 2, auto="AutoModelForSequenceClassification", num_labels=1))
        extras |= {"reward_processing_classes": [None, word_tokenizer()]}
    trainer = trl.GRPOTrainer(saved(folder), rewards, config, columns(8, 0, "prompt"), **extras)
    if not samples:
        fixed_completions(trainer)
    return trainer


def distillation(trl, folder, options, extras):
    config = trl.DistillationConfig(**options | {"max_completion_length": 6, "temperature": 1.0, "top_k": 1})
    teacher = saved(folder, 1, hidden_size=48)
    return trl.DistillationTrainer(
        saved(folder), teacher, args=config, train_dataset=columns(16, 0, "prompt"), **extras
    )


def has_fused_heads():
    from trl.trainer import utils

    return hasattr(utils, "add_fused_lm_head")


@contextmanager
def rows_of_the_heads():
    if not has_fused_heads():
        yield []
        return
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    def counting(function):
        forward = function.forward
        return patch.object(function, "forward", lambda ctx, x, *args: rows.append(len(x)) or forward(ctx, x, *args))

    rows = []
    with counting(ChunkedLogProbFunction), counting(ChunkedDivergenceFunction):
        yield rows


def trainer_of(make, folder, replicas, changes):
    import peft
    import trl

    options = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    options |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // replicas)
    options |= {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 1}
    options |= {"logging_steps": 1, "save_strategy": "no"} | changes
    extras = {"processing_class": word_tokenizer()}
    if options.pop("lora", False):
        extras["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights="gaussian")
    return make(trl, folder, options, extras)


def script(make, topology, folder, changes):
    with launched(), computed_pairs() as pairs, rows_of_the_heads() as rows:
        trainer = trainer_of(make, folder, topology.get("dp", 1) if dist.is_initialized() else 1, changes)
        start = weights_of(trainer.model)
        if dist.is_initialized():
            runtime.apply(plan_of(**topology), trainer)
            others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
            assert all(overrides_in(model) for model in others if model is not None)
        trainer.train()
        logs = [
            (re.sub(r"model2-\d*", "", key), x)
            for key, x in logs_of(trainer)
            if "dp" not in topology or not is_per_process(key)
        ]
        return (logs, weights_of(trainer.model), sum(pairs)), start, sum(rows)


def is_per_process(key):
    """Extremes within one process's batch, and means of each process's own means."""
    return any(word in key for word in ("logits/", "clip_ratio/")) or ("entropy" in key and not has_fused_heads())


@pytest.mark.parametrize(
    ("make", "topology", "changes"),
    [
        (sft, CP, {"packing": True, "max_length": 40}),
        swept(sft, DP_CP, {"padding_free": True, "max_length": None, "lora": True}),
        swept(sft, SHARDED, {"loss_type": "dft", "learning_rate": 5.0}),
        swept(sft, DP_CP, {"label_smoothing_factor": 0.1, "loss_type": "nll"}),
        swept(dpo, CP, {"lora": True}),
        swept(dpo, DP_CP, {}),
        swept(dpo, SHARDED, {"loss_type": "ipo"}),
        (grpo, CP, {"samples": True}),
        swept(grpo, DP_CP, {"lora": True, "gradient_accumulation_steps": 1}),
        swept(grpo, CP, {"steps_per_generation": 4, "num_iterations": 2, "loss_type": "grpo"}),
        swept(reward, CP, {"lora": True}),
        swept(reward, DP_CP, {}),
        swept(distillation, CP | {"weights": "sharded"}, {}),
        swept(distillation, DP_CP, {"lora": True}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_logs_and_weights_match_one_process(ranks, tmp_path, make, topology, changes):
    found = ranks(size_of(topology)).run(script, make, topology, tmp_path / "ranks", changes)
    expected, start, rows = script(make, topology, tmp_path / "one", changes)
    assert_same_run([run for run, _, _ in found], expected, start)
    assert max(own_rows for _, _, own_rows in found) <= 1.3 * rows / len(found)


def with_and_without_sharing(make, folder):
    found = []
    for shares in (False, True):
        with launched(), computed_pairs() as pairs:
            trainer = trainer_of(make, folder, 1, {"gradient_accumulation_steps": 1})
            start = weights_of(trainer.model)
            runtime.apply(plan_of({"sequences": {"text": {"share_prefixes": shares}}}, cp=2), trainer)
            trainer.train()
            found.append((logs_of(trainer), weights_of(trainer.model), sum(pairs)))
    return found, start


@pytest.mark.sweep
@pytest.mark.parametrize("make", [dpo, grpo])
def test_shared_prefixes_change_only_the_work(ranks, tmp_path, make):
    results = ranks(2).run(with_and_without_sharing, make, tmp_path)
    for ((logs, weights, _), (shared_logs, shared_weights, _)), start in results:
        assert dict(shared_logs) == pytest.approx(dict(logs), rel=1e-3, abs=1e-4)
        torch.testing.assert_close(shared_weights, weights, rtol=1e-3, atol=1e-4)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(start, weights, rtol=1e-3, atol=1e-4)
    plain, shared = (sum(found[index][2] for found, _ in results) for index in range(2))
    assert shared < plain


def sizes_of_grpo(folder):
    with launched():
        trainer = trainer_of(grpo, folder, 4, {"gradient_accumulation_steps": 1})
        with pytest.raises(ValueError, match=r"num_generations \(2\) does not divide that\. Raise per_device_train"):
            runtime.apply(plan_of(cp=2), trainer)
        assert not overrides_in(trainer.model)
        trainer = trainer_of(grpo, folder, 2, {"generation_batch_size": 8})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runtime.apply(plan_of(cp=2), trainer)
        return trainer.args.generation_batch_size, [str(each.message) for each in caught]


@pytest.mark.sweep
def test_sizes_that_trl_took_from_the_ranks_are_mended_or_refused(ranks, tmp_path):
    size, messages = ranks(2).run(sizes_of_grpo, tmp_path)[0]
    assert size == 4
    assert any("If you asked for 8, set steps_per_generation=4" in message for message in messages)


def with_images(kind):
    def make(trl, folder, options, extras):
        from datasets import Dataset
        from PIL import Image

        tokenizer, draw = word_tokenizer(), np.random.default_rng(0)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
        tokenizer.chat_template = (
            "{% for m in messages %}{% for part in m['content'] %}"
            "{{ part['text'] if part['type'] == 'text' else '<image>' }} {% endfor %}{% endfor %}"
        )
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        extras["processing_class"] = transformers.LlavaProcessor(
            images, tokenizer, 2, "default", tokenizer.chat_template, num_additional_image_tokens=1
        )
        token = tokenizer.convert_tokens_to_ids("<image>")
        model, frozen = (tiny_multimodal("llava", image_token_index=token) for _ in range(2))
        roles = {"prompt": "user"} | ({"chosen": "assistant", "rejected": "assistant"} if kind == "dpo" else {})
        rows = {
            name: [[{"role": role, "content": text}] for text in texts(8, seed)]
            for seed, (name, role) in enumerate(roles.items())
        }
        rows["images"] = [[Image.fromarray(draw.integers(255, size=(8, 8, 3), dtype=np.uint8))] for _ in range(8)]
        if kind == "dpo":
            config = trl.DPOConfig(**options, max_length=None)
            return trl.DPOTrainer(model, frozen, args=config, train_dataset=Dataset.from_dict(rows), **extras)

        def share_of_even_words(completion_ids, **_):
            return [sum(word % 2 == 0 for word in ids) / len(ids) for ids in completion_ids]

        words = {"suppress_tokens": list(range(len(tokenizer) - 1, model.config.text_config.vocab_size))}
        config = trl.GRPOConfig(**options, num_generations=2, max_completion_length=6, generation_kwargs=words)
        return trl.GRPOTrainer(model, share_of_even_words, config, Dataset.from_dict(rows), **extras)

    return make


def script_with_images(kind, folder):
    return script(with_images(kind), CP, folder, {})[:2]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_preferences_and_rollouts_with_images_match_one_process(ranks, tmp_path, kind):
    found = ranks(2).run(script_with_images, kind, tmp_path / "ranks")
    assert_same_run([run for run, _ in found], *script_with_images(kind, tmp_path / "one"))
