"""With labels, a language model's logits are built only for code that reads them."""

import pickle
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from runtime.adapters.hf import lazy_logits
from tests.support.families import plan_of, twins
from tests.support.models import assert_close, assert_same_gradients, token_ids

IDS = token_ids(2, 21)


def built():
    return patch.object(lazy_logits, "_log_cost", wraps=lazy_logits._log_cost)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def trained_through_the_logits(family, topology, with_hook):
    models = twins(family, plan=plan_of(cp=2, topology=topology))
    found = []
    for model in models:
        if with_hook:
            model.lm_head.register_forward_hook(lambda _, args, out: out.cumsum(1) / 21)
        with built() as builds:
            out = model(input_ids=IDS, labels=IDS)
            logits = out.logits.double()
            assert (logits.shape, logits.detach().dtype, builds.called) == ((2, 21, 61), torch.float64, False)
        (Doubled.apply(logits).square().mean() + out.loss).backward()
        found.append(logits.detach().clone())
    assert_close(*found)
    assert_same_gradients(*models)


@pytest.mark.parametrize(
    ("family", "topology", "with_hook"),
    [("llama", {}, False), ("gemma2", {}, False), ("llama", {}, True), ("llama", {"weights": "sharded"}, False)],
)
def test_they_have_one_devices_values_and_gradients(ranks, family, topology, with_hook):
    ranks(2).run(trained_through_the_logits, family, topology, with_hook)


@pytest.mark.sweep
def test_so_have_they_under_tensor_parallelism(ranks):
    ranks(4).run(trained_through_the_logits, "llama", {"tp": 2}, False)


def evaluated(mode):
    model, reference = (each.eval() for each in twins("llama"))
    with built() as builds, mode():
        ours, theirs = (each(input_ids=IDS, labels=IDS) for each in (model, reference))
        assert_close(ours.loss, theirs.loss)
        assert not builds.called
        if dist.get_rank() == 1:
            ours.logits[0] += 1
            theirs.logits[0] += 1
            assert_close(pickle.loads(pickle.dumps(ours.logits)), theirs.logits)
            assert_close(torch.from_numpy(ours.logits.numpy()), theirs.logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_in_evaluation_one_rank_may_read_them_alone(ranks, mode):
    ranks(2).run(evaluated, mode)


def read_too_late():
    model, _ = twins("llama")
    out = model(input_ids=IDS, labels=IDS)
    out.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(ValueError, match="weights have changed since their forward"):
        out.logits.argmax()


def test_they_are_never_built_from_newer_weights(ranks):
    ranks(2).run(read_too_late)
