"""After `runtime.apply(plan, accelerator)`, an unedited accelerate loop gives the numbers of one process."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import runtime
from tests.support.models import tiny
from tests.support.spies import computed_pairs
from tests.support.stack import held_share, plan_of, swept
from tests.support.trainers import CP, DP_CP, assert_same_run, launched, samples, size_of, weights_of


def accelerator_of(topology, **options):
    accelerator = Accelerator(cpu=True, **options)
    return runtime.apply(plan_of(**topology), accelerator) if dist.is_initialized() else accelerator


def script(topology, folder, *, counts_targets=False):
    with launched(), computed_pairs() as pairs:
        accelerator, logs = accelerator_of(topology, gradient_accumulation_steps=2), []
        processes, model = accelerator.num_processes, tiny().double()
        set_seed(7, device_specific=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
        # As accelerate's examples do, the schedule is sized for the loader before it is dealt out.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / processes))
        train = DataLoader(samples(15, 0), 4 // processes, shuffle=topology.get("dp", 1) == 1)
        held_out = DataLoader(samples(5, 1), 4 // processes)
        model, optimizer, schedule, train, held_out = accelerator.prepare(model, optimizer, schedule, train, held_out)
        for epoch in range(2):
            for batch in train:
                with accelerator.accumulate(model):
                    if counts_targets:
                        count = accelerator.gather(batch["labels"][:, 1:].ne(-100).sum()).sum()
                        loss = model(**batch, num_items_in_batch=count).loss * processes
                    else:
                        loss = model(**batch).loss
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        logs.append(("norm", float(accelerator.clip_grad_norm_(model.parameters(), 5.0))))
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
                logs += [("loss", float(accelerator.reduce(loss, "mean"))), ("rate", schedule.get_last_lr()[0])]
            if accelerator.is_main_process:
                torch.rand(3)  # As for a log. The other ranks must still shuffle alike.
            if epoch == 0:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
                accelerator.load_state(folder)
        with torch.no_grad():
            scores = [accelerator.gather_for_metrics(model(batch["input_ids"]).logits[:, -1, 0]) for batch in held_out]
        logs += [("score", score) for score in torch.cat(scores).tolist()]
        assert topology.get("weights") != "sharded" or not dist.is_initialized() or held_share(model) < 0.3
        return logs, weights_of(model), sum(pairs)


@pytest.mark.parametrize(
    ("topology", "counts_targets"),
    [(CP, False), (DP_CP, True), swept(DP_CP | {"weights": "sharded"}, False), swept(CP | {"tp": 2}, False)],
    ids=str,
)
def test_losses_rates_metrics_and_weights_match_one_process(ranks, tmp_path, topology, counts_targets):
    found = ranks(size_of(topology)).run(script, topology, tmp_path / "ranks", counts_targets=counts_targets)
    expected = script(topology, tmp_path / "one", counts_targets=counts_targets)
    assert_same_run(found, expected, weights_of(tiny()))


def speak_of_replicas():
    with launched():
        set_seed(dist.get_rank())
        accelerator, replica = accelerator_of(DP_CP), dist.get_rank() // 2
        assert (accelerator.num_processes, accelerator.process_index) == (2, replica)
        assert accelerator.is_main_process == (dist.get_rank() == 0)
        assert accelerator.is_last_process == (dist.get_rank() == 3)
        assert torch.initial_seed() == replica
        own = torch.full((1 + replica,), dist.get_rank())
        assert accelerator.gather({"x": own})["x"].tolist() == [0, 2, 2]
        assert accelerator.gather(torch.tensor(bool(replica))).tolist() == [False, True]
        assert accelerator.reduce(torch.tensor(replica + 1), "sum") == 3
        assert accelerator.gather_for_metrics([f"text {replica}"]) == ["text 0", "text 1"]
        with accelerator.split_between_processes(["a", "b", "c"]) as part:
            assert part == [["a", "b"], ["c"]][replica]
        assert accelerator.state.num_processes == 4
        if dist.get_rank() == 1:
            accelerator.set_trigger()
        assert accelerator.check_trigger()
        with pytest.raises(ValueError, match="pad all dims but the first"):
            accelerator.gather(torch.zeros(1, 1 + replica))
        with pytest.raises(ValueError, match="context-parallel already"):
            runtime.apply(plan_of(**DP_CP), accelerator)
        late = Accelerator(cpu=True)
        late.prepare(DataLoader(samples(4, 0)))
        with pytest.raises(ValueError, match="before you call prepare"):
            runtime.apply(plan_of(**DP_CP), late)
        assert late.num_processes == 4


def test_counts_gathers_and_seeds_speak_of_replicas(ranks):
    ranks(4).run(speak_of_replicas)


def five_samples(replicas, own_loss, reads_ahead):
    with launched():
        accelerator, model = accelerator_of({"dp": replicas, "cp": 1}), tiny().double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        loader = DataLoader(samples(5, 0), 3 // accelerator.num_processes)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in list(loader) if reads_ahead else loader:
            loss = model(batch["input_ids"]).logits.square().mean() if own_loss else model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)


@pytest.mark.parametrize("reads_ahead", [False, True])
@pytest.mark.parametrize("own_loss", [False, True])
def test_each_of_five_samples_on_three_replicas_counts_once(ranks, own_loss, reads_ahead):
    for weights in ranks(3).run(five_samples, 3, own_loss, reads_ahead):
        torch.testing.assert_close(weights, five_samples(1, own_loss, reads_ahead), rtol=1e-5, atol=1e-7)
