"""`runtime.packed_batches`: each document once, full rows, even replicas, and a way back in."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import planner
import runtime
from planner.cost.packing import Packer, document_costs
from planner.plan import compiled_of
from tests.support.models import assert_close, tiny, token_ids
from tests.support.trainers import launched

ALONE = {"topology": {"cp": 1}}
LENGTHS = [3 + 7 * n % 19 for n in range(23)]


def samples():
    return [{"input_ids": token_ids(1, length, seed)[0].tolist()} for seed, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("seed", range(3))
def test_long_tailed_documents_fill_the_rows_and_even_out_eight_replicas(seed):
    lengths = np.random.default_rng(seed).lognormal(8, 1.5, 8000).clip(1, 65536).astype(np.int64)
    costs = document_costs(compiled_of(planner.compile(ALONE)).spec, lengths)
    steps = Packer(lengths, costs, tokens=65536, replicas=8).epoch((seed, 0))
    assert sorted(document for step in steps for row in step for document in row) == list(range(8000))
    tokens = np.array([[lengths[row].sum() for row in step] for step in steps])
    work = np.array([[(lengths[row] * (lengths[row] / 2 + 6 * 4096)).sum() for row in step] for step in steps])
    assert tokens.max() <= 65536
    assert tokens.mean() >= 0.98 * 65536
    assert (work.max(1) / work.mean(1)).max() <= 1.05


def epochs_of_a_replica(lengths, tokens, **options):
    batches = runtime.packed_batches(planner.compile({"topology": {"cp": 2}}), lengths, tokens, **options)
    loader, epochs = DataLoader(range(len(lengths)), batch_sampler=batches, collate_fn=list), []
    for epoch in (0, 1, 0):
        batches.set_epoch(epoch)
        epochs.append(list(loader))
        assert len(epochs[-1]) == len(loader)
    return epochs


def test_the_replicas_share_each_epoch_and_their_ranks_agree(ranks):
    first, its_peer, second, _ = ranks(4).run(epochs_of_a_replica, LENGTHS, 40)
    assert first == its_peer
    assert first[0] == first[2] != first[1]
    for ours, theirs in zip(first, second, strict=True):
        assert sorted(index for row in ours + theirs for index in row) == list(range(len(LENGTHS)))
        assert max(sum(LENGTHS[index] for index in row) for row in ours + theirs) <= 40


def too_few_documents():
    with pytest.raises(ValueError, match=r"5 documents cannot give each of 2 replicas a row\. Pass drop_last"):
        epochs_of_a_replica([8] * 5, 8)
    return epochs_of_a_replica([8] * 5, 8, drop_last=True)[0]


def test_a_short_last_step_is_refused_or_dropped(ranks):
    first, _, second, _ = ranks(4).run(too_few_documents)
    assert len({index for (index,) in first + second}) == 4


def test_a_pass_can_be_resumed():
    batches, again = (runtime.packed_batches(planner.compile(ALONE), LENGTHS, 40, seed=3) for _ in range(2))
    batches.set_epoch(2)
    rows = iter(batches)
    next(rows), next(rows)
    again.load_state_dict(batches.state_dict())
    again.set_epoch(2)
    assert list(again) == list(rows)
    assert len(list(again)) == len(again) > 2


def test_a_long_document_is_named_or_cut():
    plan, data = planner.compile(ALONE), [{"input_ids": torch.arange(n) + 100 * n} for n in (3, 25, 10)]
    with pytest.raises(ValueError, match="Document 1 has 25 tokens, more than the 10 of a row"):
        runtime.packed_batches(plan, [3, 25, 10], 10)
    rows = list(runtime.packed_batches(plan, [3, 25, 10], 10, cut=True).loader(data))
    ids, positions = (torch.cat([row[name][0] for row in rows]) for name in ("input_ids", "position_ids"))
    assert ids.sort().values.tolist() == torch.cat([sample["input_ids"] for sample in data]).sort().values.tolist()
    assert sorted(ids[positions == 0].tolist()) == [300, 1000, 2500, 2510, 2520]
    assert all((row["labels"][row["position_ids"] == 0] == -100).all() for row in rows)


@pytest.mark.parametrize(
    ("lengths", "tokens", "message"),
    [([], 8, "list of whole numbers"), ([3, 0], 8, "Document 1 has 0 tokens"), ([3], 0, "tokens is 0")],
)
def test_bad_arguments_are_refused(lengths, tokens, message):
    with pytest.raises(ValueError, match=message):
        runtime.packed_batches(planner.compile(ALONE), lengths, tokens)


def trained(folder):
    """Two epochs in a Trainer, the same resumed inside the second, and a plain loop over all replicas' documents."""
    plan, data, reference = planner.compile({"topology": {"cp": 2}}), samples(), tiny()
    options = {"use_cpu": True, "num_train_epochs": 2, "per_device_train_batch_size": 1, "report_to": []}
    options |= {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    batches, models = runtime.packed_batches(plan, LENGTHS, 60), []
    for checkpoint in (None, f"{folder}/checkpoint-{len(batches) + 1}"):
        with launched():
            arguments = transformers.TrainingArguments(folder, save_steps=len(batches) + 1, **options)
            trainer = transformers.Trainer(copy.deepcopy(reference), arguments, train_dataset=data)
            runtime.apply(plan, trainer)
            runtime.packed_batches(plan, LENGTHS, 60).attach(trainer)
            trainer.train(checkpoint)
            models.append(trainer.model)
        dist.barrier()
    optimizer = torch.optim.SGD(reference.parameters(), 0.05)
    for epoch in range(2):
        batches.set_epoch(epoch)
        for row in batches:
            dist.all_gather_object(rows := [None] * dist.get_world_size(), row)
            documents = [torch.tensor([data[index]["input_ids"]]) for row in rows[::2] for index in row]
            targets = sum(ids.shape[1] - 1 for ids in documents)
            sum(reference(ids, labels=ids).loss * (ids.shape[1] - 1) / targets for ids in documents).backward()
            optimizer.step()
            optimizer.zero_grad()
    for model in models:
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours, theirs)
    return len(batches)


@pytest.mark.sweep
def test_a_trainer_trains_on_them_and_resumes(ranks, tmp_path):
    assert ranks(4).run(trained, str(tmp_path)) == [3] * 4
