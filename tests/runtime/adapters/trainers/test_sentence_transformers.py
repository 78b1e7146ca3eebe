"""With one added line, sentence-transformers trains as in one process, also with cached and gathered losses."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import runtime
from tests.support.models import tiny
from tests.support.spies import computed_pairs
from tests.support.stack import plan_of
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

pytestmark = pytest.mark.imports("sentence_transformers")


def script(kind, topology, folder):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import evaluation, losses

    on_ranks = dist.is_initialized()
    with launched(), computed_pairs() as pairs:
        encoder, source = tiny("bert", auto="AutoModel"), folder / f"encoder{dist.get_rank() if on_ranks else ''}"
        with patch.object(encoder, "should_save_on_this_rank", bool):
            encoder.save_pretrained(source)
        word_tokenizer().save_pretrained(source)
        model = st.SentenceTransformer(str(source), device="cpu", local_files_only=True)
        data = {"anchor": texts(16, 0, 30), "positive": texts(16, 1, 30)}
        torch.manual_seed(0)
        if kind == "cached":
            loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1, gather_across_devices=True)
        elif kind == "gathered":
            loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
        else:
            loss, data = losses.SoftmaxLoss(model, 32, 3), data | {"label": [index % 3 for index in range(16)]}
        options = {"per_device_train_batch_size": 4 // (topology.get("dp", 1) if on_ranks else 1), "use_cpu": True}
        options |= {"optim": "sgd", "learning_rate": 0.2, "num_train_epochs": 1, "logging_steps": 1}
        options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none", "disable_tqdm": True}
        evaluator = evaluation.MSEEvaluator(texts(3, 2), texts(3, 3), teacher_model=model)
        arguments = st.SentenceTransformerTrainingArguments(str(folder), **options)
        trainer = st.SentenceTransformerTrainer(
            model, arguments, Dataset.from_dict(data), loss=loss, evaluator=evaluator
        )
        start = weights_of(loss)
        if on_ranks:
            runtime.apply(plan_of(**topology), trainer)
        trainer.train()
        return (logs_of(trainer), weights_of(loss), sum(pairs)), start


@pytest.mark.parametrize(
    ("kind", "topology"),
    [("gathered", CP), ("gathered", DP_CP), ("cached", CP), ("cached", DP_CP), ("softmax", DP_CP)],
    ids=str,
)
def test_logs_and_weights_match_one_process(ranks, tmp_path, kind, topology):
    found = ranks(size_of(topology)).run(script, kind, topology, tmp_path / "ranks")
    assert_same_run([run for run, _ in found], *script(kind, topology, tmp_path / "one"))
    assert (tmp_path / "ranks" / "checkpoint-4" / "model.safetensors").exists()
