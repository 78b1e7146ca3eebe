"""With one added line, Lightning's Trainer and Fabric log and step as they do in one process."""

import os
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import runtime
from tests.support.models import assert_close, tiny
from tests.support.spies import computed_pairs
from tests.support.stack import plan_of
from tests.support.trainers import CP, DP_CP, assert_same_run, devices, launched, samples, size_of, weights_of

pytestmark = pytest.mark.imports("lightning")
TOPOLOGIES = [CP, DP_CP, DP_CP | {"weights": "sharded"}]


def module_of(logs):
    import lightning
    import torchmetrics

    class Tuned(lightning.LightningModule):
        """A pretrained model beside a head of its own."""

        def __init__(self):
            super().__init__()
            self.language = tiny()
            self.head = nn.Linear(32, 1)
            self.seen = torchmetrics.SumMetric()

        def loss(self, batch):
            output = self.language(**batch, output_hidden_states=True)
            return output.loss + self.head(output.hidden_states[-1]).square().mean()

        def training_step(self, batch):
            loss = self.loss(batch)
            logs.append(("loss", float(self.all_gather(loss).mean())))
            return loss

        def validation_step(self, batch):
            self.seen(len(batch["labels"]))
            self.log("seen", self.seen)
            self.log("rows", float(len(batch["labels"])), reduce_fx="sum", sync_dist=True)
            self.log("held_out", self.loss(batch), sync_dist=True, batch_size=len(batch["labels"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    return Tuned()


def with_trainer(topology, folder):
    import lightning

    with launched(), computed_pairs() as pairs, patch.dict(os.environ):
        logs = []

        def fit(epochs, resume=None):
            options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
            trainer = lightning.Trainer(max_epochs=epochs, accumulate_grad_batches=2, **options, **devices())
            if dist.is_initialized():
                runtime.apply(plan_of(**topology), trainer)
            module, rows = module_of(logs), 4 // trainer.world_size
            # At dp 2 Lightning would shuffle by a sampler of its own, in another order.
            train = DataLoader(samples(16, 0), rows, shuffle="dp" not in topology)
            trainer.fit(module, train, DataLoader(samples(8, 1), rows), ckpt_path=resume)
            logs.extend((key, float(value)) for key, value in sorted(trainer.callback_metrics.items()))
            return trainer, module

        fit(1)[0].save_checkpoint(folder / "saved.ckpt")
        trainer, module = fit(2, folder / "saved.ckpt")
        weights = weights_of(module)
        logs.append(
            ("again", trainer.validate(module, DataLoader(samples(4, 2), 4 // trainer.world_size))[0]["held_out"])
        )
        return logs, weights, sum(pairs)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_trainer_logs_steps_and_resumes_as_one_process(ranks, tmp_path, topology):
    found = ranks(size_of(topology)).run(with_trainer, topology, tmp_path / "ranks")
    assert_same_run(found, with_trainer(topology, tmp_path / "one"), weights_of(module_of([])))
    ours, theirs = (torch.load(tmp_path / name / "saved.ckpt")["state_dict"] for name in ("ranks", "one"))
    for name, want in theirs.items():
        assert_close(ours[name], want)


def with_fabric(topology, folder):
    import lightning

    with launched(), computed_pairs() as pairs, patch.dict(os.environ):
        fabric, logs = lightning.Fabric(**devices()), []
        if dist.is_initialized():
            runtime.apply(plan_of(**topology), fabric)
            assert pickle.loads(pickle.dumps(fabric.strategy)).distributed_sampler_kwargs == (
                {"num_replicas": 2, "rank": dist.get_rank() // 2} if "dp" in topology else None
            )
        fabric.launch()
        network = tiny()
        model, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5))
        loader = fabric.setup_dataloaders(DataLoader(samples(16, 0), 4 // fabric.world_size))
        for count, batch in enumerate(loader, 1):
            with fabric.no_backward_sync(model, enabled=count % 2 == 1):
                fabric.backward(loss := model(**batch).loss)
            rows = fabric.all_reduce(torch.tensor(len(batch["labels"])), reduce_op="sum")
            logs += [("loss", float(fabric.all_gather(loss).mean())), ("rows", int(rows))]
            if count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                fabric.save(folder / "saved.ckpt", state := {"model": model, "optimizer": optimizer})
                fabric.load(folder / "saved.ckpt", state)
        return logs, weights_of(network), sum(pairs)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_fabric_matches_one_process(ranks, tmp_path, topology):
    found = ranks(size_of(topology)).run(with_fabric, topology, tmp_path / "ranks")
    assert_same_run(found, with_fabric(topology, tmp_path / "one"), weights_of(tiny()))


def test_a_trainer_that_cannot_run_the_plan_is_refused_before_any_rank_starts():
    import lightning

    with pytest.raises(ValueError, match="runs on 3 devices, but the spec's topology needs a multiple of 2"):
        runtime.apply(plan_of(cp=2), lightning.Fabric(accelerator="cpu", devices=3, strategy="ddp"))
    strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda model, mesh: model)
    with pytest.raises(ValueError, match="has a ModelParallelStrategy"):
        runtime.apply(plan_of(cp=2), lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy))
