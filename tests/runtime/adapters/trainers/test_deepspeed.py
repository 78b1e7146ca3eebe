"""DeepSpeed's ZeRO gives the update of one process. An engine that would be wrong is refused."""

import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState

import runtime
from benchmarks.deepspeed_setup import start_deepspeed
from tests.support.models import tiny, token_ids
from tests.support.spies import computed_pairs
from tests.support.stack import own_rows, plan_of
from tests.support.trainers import CP, DP_CP, assert_same_run, launched, samples, size_of, weights_of

# DeepSpeed keeps its groups for the whole process, so these tests take `own_ranks`.
pytestmark = pytest.mark.imports("deepspeed")


def zero(stage):
    """The model is many times larger than a bucket, so that gradients leave during backward."""
    sizes = {"reduce_bucket_size": 2000} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    return {"zero_optimization": {"stage": stage, **sizes}, "zero_allow_untested_optimizer": True}


def whole_weights(model):
    if not dist.is_initialized():
        return weights_of(model)
    with start_deepspeed().zero.GatheredParameters(list(model.parameters())):
        return weights_of(model)


def own_loop(topology, stage):
    with launched(), computed_pairs() as pairs:
        model, logs, dp = tiny(), [], topology.get("dp", 1) if dist.is_initialized() else 1
        engine, optimizer = None, torch.optim.SGD(model.parameters(), lr=0.2)
        if dist.is_initialized():
            runtime.apply(plan_of(**topology), model)
            config = zero(stage) | {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
            engine = start_deepspeed().initialize(
                model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0}
            )[0]
        for count in range(1, 7):
            ids = token_ids(2, 37, count)
            if engine is not None:
                engine.backward(loss := engine(input_ids=own_rows(ids, dp), labels=own_rows(ids, dp)).loss)
                engine.step()
            else:
                ((loss := model(input_ids=ids, labels=ids).loss) / 2).backward()
                if count % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            logs.append(("loss", loss.item()))
        return logs, whole_weights(model), sum(pairs)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("topology", [CP, DP_CP], ids=str)
def test_zero_gives_the_update_of_one_process(own_ranks, topology, stage):
    found = own_ranks(size_of(topology)).run(own_loop, topology, stage)
    assert_same_run(found, own_loop(topology, stage), weights_of(tiny()))


def test_external_weights_may_be_deepspeeds(own_ranks):
    topology = CP | {"weights": "external"}
    assert_same_run(own_ranks(2).run(own_loop, topology, 2), own_loop(topology, 2))


def with_trainer(stage, folder):
    with launched(), computed_pairs() as pairs, patch.dict(os.environ), ExitStack() as stack:
        options = {"per_device_train_batch_size": 4, "use_cpu": True}
        if dist.is_initialized():
            start_deepspeed()
            # With DeepSpeed, accelerate looks for ranks only on accelerators.
            on_cpus = ("gloo", DistributedType.MULTI_CPU)
            stack.enter_context(patch.object(PartialState, "_prepare_backend", lambda *_: on_cpus))
            auto = (
                "train_batch_size",
                "train_micro_batch_size_per_gpu",
                "gradient_accumulation_steps",
                "gradient_clipping",
            )
            options = {"per_device_train_batch_size": 2, "deepspeed": zero(stage) | dict.fromkeys(auto, "auto")}
        options |= {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.3, "num_train_epochs": 1}
        options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        # Under ZeRO 3, a model that is loaded after the arguments have been made is cut as it loads.
        arguments = transformers.TrainingArguments(folder, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder.parent / "model")
        trainer = transformers.Trainer(model, arguments, None, samples(13, 0))
        if dist.is_initialized():
            runtime.apply(plan_of(**DP_CP), trainer)
        trainer.train()
        assert trainer.is_deepspeed_enabled == dist.is_initialized()
        logs = [
            (key, entry[key]) for entry in trainer.state.log_history for key in ("loss", "grad_norm") if key in entry
        ]
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        return logs, whole_weights(model), sum(pairs)


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_deepspeed_matches_one_process(own_ranks, tmp_path, stage):
    tiny().save_pretrained(tmp_path / "model")
    found = own_ranks(4).run(with_trainer, stage, tmp_path / "ranks")
    assert_same_run(found, with_trainer(stage, tmp_path / "one"), weights_of(tiny()))


def use_other_parameters():
    with launched():
        experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        model = runtime.average_gradients(plan_of(cp=2), experts)
        config = zero(2) | {"train_micro_batch_size_per_gpu": 1}
        engine = start_deepspeed().initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters()), config=config
        )[0]
        with pytest.raises(RuntimeError, match=r"Only some ranks used 0\.bias in this step"):
            engine.backward(experts[dist.get_rank()](torch.ones(4)).sum())


def test_ranks_that_fill_zeros_buckets_differently_are_refused(own_ranks):
    own_ranks(2).run(use_other_parameters)
