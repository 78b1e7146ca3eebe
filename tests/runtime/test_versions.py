"""A short set for each lane of versions. `make test-mindspeed test-lanes` runs it on the older ones."""

import copy
import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import runtime
from benchmarks.model_sweep.compare import BATCHES, TOLERANCE, batch_of, difference, step
from benchmarks.model_sweep.tiny import tiny_model
from runtime.wrapper.forward import Wrapper
from tests.support.families import assert_same_step, plan_of, twins
from tests.support.models import assert_same_gradients, tiny, token_ids
from tests.support.multimodal import MULTIMODAL, OMNI, QWENS, batch_of_rows, tiny_multimodal, usual_rows
from tests.support.spies import computed_pairs
from tests.support.vendors import standing_in

BATCH = {"input_ids": token_ids(2, 37), "labels": token_ids(2, 37)}
RELEASE = transformers.__version__.rpartition(".")[0]
# As in the table of docs/devices.md.
WHOLE_TOWERS = {
    "4.57": (*QWENS, "llava", "gemma3", "qwen2_audio"),
    "5.2": ("gemma3", "qwen2_audio"),
    "5.6": ("gemma3", "qwen2_audio", OMNI),
    "5.16": (OMNI,),
    "5.19": (OMNI,),
}


def test_installing_seqplan_replaced_neither_torch_nor_transformers():
    assert os.environ.get("LANE", "5.27") == RELEASE
    assert torch.__version__.partition("+")[0] == ("2.7.1" if RELEASE in ("4.57", "5.2") else "2.13.0")


def family_steps(name, spec):
    reference = tiny_model(name, "causal")
    model = runtime.apply(plan_of(**spec), copy.deepcopy(reference))
    with computed_pairs() as pairs:
        for kind in BATCHES:
            batch, weighted = batch_of(kind)
            assert difference(step(model, [(1, batch)]), step(reference, weighted)) < TOLERANCE, kind
    return sum(pairs), model.get_decoder().layers[-1] in Wrapper.within(model)[0].state.modes.regions


@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "qwen3_next"])
def test_dense_windowed_expert_and_hybrid_models_are_split_and_right(ranks, name):
    spec = {"memory": {"checkpoint": "layers", "offload": True, "mlp_tiles": 2, "head_rounds": 2}}
    for pairs, is_region in (*ranks(2).run(family_steps, name, {}), *ranks(2).run(family_steps, name, spec)):
        assert pairs
        assert is_region


def on_the_npu_stand_ins():
    with standing_in("npu") as calls:
        models = twins("llama", plan=plan_of(topology={"weights": "sharded"}))
        for model in models:
            model.gradient_checkpointing_enable()
        assert_same_step(*models, BATCH)
    return len(calls)


def test_a_model_with_sharded_weights_trains_on_the_npu_stand_ins(ranks):
    assert all(ranks(2).run(on_the_npu_stand_ins))


class ParallelEngine(nn.Module):
    """Wraps a model as MindSpeed's FSDP2 back ends do: a checkpoint around each layer's forward, then `fully_shard`."""

    def __init__(self, model, reentrant):
        super().__init__()
        self.model, mesh = model, init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.model.layers:
            if reentrant is not None:
                layer.forward = partial(recomputed, layer.forward, reentrant)
            fully_shard(layer, mesh=mesh)
        for module in (model.model.embed_tokens, model.lm_head, model):
            fully_shard(module, mesh=mesh)

    def forward(self, **batch):
        return self.model(**batch, use_cache=False)


def recomputed(forward, reentrant, *args, **kwargs):
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=reentrant)


def in_an_fsdp2_back_end(reentrant):
    """With the changes of docs/migration.md."""
    memory = {"checkpoint": "layers"} if reentrant is None else {}
    plan = plan_of(topology={"cp": 2, "weights": "external"}, memory=memory)
    model, reference = twins("llama", plan=plan)
    engine, (index,) = ParallelEngine(model, reentrant), runtime.sampler(plan, range(2), shuffle=False)
    batch = {name: x[index : index + 1] for name, x in BATCH.items()}
    dist.all_reduce(count := batch["labels"][:, 1:].ne(-100).sum())
    with computed_pairs() as pairs:
        (loss := engine(**batch, num_items_in_batch=int(count) // 2).loss).backward()
    (expected := reference(**BATCH).loss).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, reference)
    return sum(pairs)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_stand_in_of_mindspeeds_fsdp2_back_end_trains_like_one_process(ranks, reentrant):
    pairs = ranks(4).run(in_an_fsdp2_back_end, reentrant)
    assert max(pairs) < 0.3 * sum(pairs)


def with_shared_keys():
    reference = tiny_model("gemma3n_text")
    try:
        model = runtime.apply(plan_of(), copy.deepcopy(reference))
    except ValueError as error:
        return "needs transformers 5.6" in str(error) and RELEASE in ("4.57", "5.2")
    batch, weighted = batch_of("plain")
    return difference(step(model, [(1, batch)]), step(reference, weighted)) < TOLERANCE


def test_a_model_that_shares_keys_through_its_cache_is_refused(ranks):
    assert all(ranks(2).run(with_shared_keys))


def multimodal_step(family):
    reference = tiny_multimodal(family)
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    with computed_pairs() as pairs:
        assert_same_step(model, reference, batch_of_rows(family, usual_rows(family)))
    return sum(pairs), Wrapper.within(model)[0].fusion is not None


@pytest.mark.parametrize("family", [family for family in MULTIMODAL if family in transformers.CONFIG_MAPPING])
def test_multimodal_models_are_split_and_right(ranks, family):
    for pairs, splits_towers in ranks(2).run(multimodal_step, family):
        assert pairs
        assert splits_towers == (family not in WHOLE_TOWERS.get(RELEASE, ()))


def collected(name):
    reference = tiny_model(name)
    model, (batch, _) = runtime.apply(plan_of(), copy.deepcopy(reference)), batch_of("padded")
    options = {"output_hidden_states": True, "output_router_logits": True}
    for _ in range(2):
        assert difference(*(step(each, [(1, batch | options)]) for each in (model, reference))) < TOLERANCE
    ours, theirs = (each(**batch_of("plain")[0], **options) for each in (model, reference))
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, atol=1e-5, rtol=1e-5)
    assert type(ours.hidden_states) is tuple
    return model.model.layers[-1] in Wrapper.within(model)[0].state.modes.regions


def test_hidden_states_and_the_routers_loss_are_those_of_one_process(ranks):
    assert all(ranks(2).run(collected, "mixtral"))


def generated(name):
    reference = tiny_model(name).eval()
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    ours, theirs = (each.generate(BATCH["input_ids"], max_new_tokens=5, do_sample=False) for each in (model, reference))
    return torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_next"])
def test_generation(ranks, name):
    assert all(ranks(2).run(generated, name))


def on_a_release_that_ci_has_not_seen():
    with patch("runtime.adapters.hf.internals.TESTED_RELEASES", {}):
        with pytest.warns(match="has not been tested with this transformers"):
            model = runtime.apply(plan_of(), tiny())
        assert_same_step(model, tiny(), BATCH)
    return model.model.layers[0] in Wrapper.within(model)[0].state.modes.regions


def test_an_unknown_release_runs_on_shards(ranks):
    assert ranks(2).run(on_a_release_that_ci_has_not_seen) == [False, False]
