"""Under `inputs: local`, a trainer logs and steps as it does under DDP on the same ranks."""

import pytest
import torch
import transformers

import runtime
from tests.runtime.adapters.trainers import test_trl
from tests.support.models import tiny, token_ids
from tests.support.stack import plan_of
from tests.support.trainers import launched, logs_of, weights_of

pytestmark = pytest.mark.imports("trl.trainer.sft_trainer")


def documents(count):
    rows = [token_ids(1, 60 if index % 3 == 0 else 3 + index, index)[0] for index in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def plain(trl, folder, options, extras):
    options |= {"eval_strategy": "epoch", "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    arguments = transformers.TrainingArguments(**options, ddp_find_unused_parameters=False)
    return transformers.Trainer(tiny(), arguments, train_dataset=documents(7), eval_dataset=documents(3))


def run(make, folder, changes, topology):
    with launched():
        trainer = test_trl.trainer_of(make, folder, 2, changes)
        if topology is not None:
            runtime.apply(plan_of({"inputs": "local"}, cp=2, **topology), trainer)
        trainer.train()
        sent = [entry.get("seqplan/bytes_sent", 0) for entry in trainer.state.log_history]
        return logs_of(trainer), weights_of(trainer.model), max(sent)


@pytest.mark.parametrize(
    ("make", "changes", "topology"),
    [
        (plain, {}, {}),
        (plain, {"average_tokens_across_devices": False, "gradient_checkpointing": True}, {"weights": "sharded"}),
        (test_trl.sft, {"per_device_train_batch_size": 1, "lora": True}, {}),
        (test_trl.dpo, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}, {}),
    ],
    ids=["Trainer", "each rank's own mean", "SFT", "DPO"],
)
def test_logs_and_weights_are_those_of_ddp(ranks, tmp_path, make, changes, topology):
    expected, found = (ranks(2).run(run, make, tmp_path, changes, each) for each in (None, topology))
    for (logs, weights, sent), (wanted_logs, wanted, _) in zip(found, expected, strict=True):
        assert [key for key, _ in logs] == [key for key, _ in wanted_logs]
        assert [x for _, x in logs] == pytest.approx([x for _, x in wanted_logs], rel=2e-4, abs=2e-6)
        torch.testing.assert_close(weights, wanted, rtol=1e-4, atol=1e-4)
        assert sent > 0
