"""Gradients are right after every backward, in any order of forwards and backwards."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import planner
import runtime
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids
from tests.support.spies import computed_pairs, sent_bytes
from tests.support.training_steps import compare_step, pair


def loss_of(model, length):
    ids = token_ids(1, length, seed=length)
    return model(input_ids=ids, labels=ids).loss


def two_forwards_one_backward(model):
    (loss_of(model, 16) + 2 * loss_of(model, 11)).backward()


def two_forwards_two_backwards(model):
    for loss in [loss_of(model, 16), loss_of(model, 11)]:
        loss.backward()


def second_backward(model):
    loss = loss_of(model, 16)
    loss.backward(retain_graph=True)
    loss.backward()


def parameter_unfrozen_later(model):
    model.model.layers[0].requires_grad_(False)
    loss_of(model, 16).backward()
    model.model.layers[0].mlp.requires_grad_(True)
    loss_of(model, 11).backward()


def backward_after_one_that_failed(model):
    def fail(gradient):
        raise ZeroDivisionError

    hook = model.model.embed_tokens.weight.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        loss_of(model, 16).backward()
    hook.remove()
    model.zero_grad()
    loss_of(model, 11).backward()


def run_history(history, reentrant, keep=False):
    model, reference = pair(topology={"keep_attention": keep})
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    history(model)
    history(reference)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("reentrant", "keep"), [(None, False), (False, False), (True, False), (False, True), (True, True)]
)
@pytest.mark.parametrize(
    "history",
    [
        two_forwards_one_backward,
        two_forwards_two_backwards,
        second_backward,
        parameter_unfrozen_later,
        backward_after_one_that_failed,
    ],
)
def test_any_history_with_any_checkpointing(ranks, history, reentrant, keep):
    ranks(3).run(run_history, history, reentrant, keep)


def work_in_backward(checkpointing):
    model, _ = pair(topology={"strategy": "ring", "keep_attention": checkpointing == "kept"})
    if checkpointing:
        model.gradient_checkpointing_enable()
    loss = loss_of(model, 24)
    with computed_pairs() as forward_calls, sent_bytes() as sizes:
        loss.backward()
    return len(forward_calls), sum(sizes)


def test_kept_attention_repeats_no_kernel_and_no_ring(ranks):
    plain, recomputed, kept = (ranks(3).run(work_in_backward, mode)[0] for mode in (None, "recomputed", "kept"))
    assert kept == plain == (0, plain[1])
    assert recomputed[0] > 0
    assert recomputed[1] > plain[1]


def accumulate(use_no_sync, as_tensor):
    model, reference = pair()
    count = torch.tensor(24) if as_tensor else 24
    totals = []
    for each in (model, reference):
        totals.append(0)
        for length in (3, 16, 8):
            ids = token_ids(1, length, seed=length)
            with model.no_sync() if each is model and use_no_sync and length != 8 else nullcontext():
                loss = each(input_ids=ids, labels=ids, num_items_in_batch=count).loss
                loss.backward()
            totals[-1] += loss.detach()
    assert_close(*totals)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("use_no_sync", [False, True])
def test_accumulation_equals_one_batch(ranks, use_no_sync):
    ranks(2).run(accumulate, use_no_sync, as_tensor=use_no_sync)


class Experts(nn.Module):
    """Tokens in the first half go to expert 0, the others to expert 1, and none to expert 2."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(4, 5) for _ in range(3))

    def forward(self, x, positions):
        return torch.stack([self.experts[int(position) // 4](row) for row, position in zip(x, positions, strict=True)])


def unused_experts(installed_first):
    plan = planner.compile({"topology": {"cp": 2}, "sequences": {"text": {"length": 8, "layout": "contiguous"}}})
    model, reference = Experts(), Experts()
    x, targets = torch.randn(8, 4), torch.arange(8) % 5
    if installed_first:
        assert runtime.average_gradients(plan, model) is model
    logits = model(runtime.shard(plan, x, 0), runtime.positions(plan))
    runtime.cross_entropy(plan, logits, runtime.shard(plan, targets, 0)).backward()
    if not installed_first:
        runtime.average_gradients(plan, model)
    nn.functional.cross_entropy(reference(x, range(8)), targets).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("installed_first", [True, False])
def test_an_expert_that_one_rank_never_uses(ranks, installed_first):
    ranks(2).run(unused_experts, installed_first)


def under_callers_ddp():
    plan = planner.compile({"topology": {"cp": 2, "timeout": 120}})
    model, reference = runtime.apply(plan, tiny()), tiny()
    wrapper = DistributedDataParallel(model, process_group=runtime.mesh(plan)["dp"].get_group())
    ids = token_ids(2, 16)
    own = ids[dist.get_rank() // 2][None]
    for _ in range(2):
        wrapper(input_ids=own, labels=own).loss.backward()
        reference(input_ids=ids, labels=ids).loss.backward()
        assert_same_gradients(model, reference)


def test_callers_ddp_over_the_dp_group_alone_changes_nothing(ranks):
    ranks(4).run(under_callers_ddp)


def autograd_grad():
    model, reference = pair()
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad gives only this rank's part"):
        torch.autograd.grad(loss_of(model, 16), list(model.parameters()))
    for each in (model, reference):
        loss_of(each, 16).backward()
    assert_same_gradients(model, reference)


def test_autograd_grad_on_weights_is_refused_and_not_wrong(ranks):
    ranks(2).run(autograd_grad)


def deep_copy():
    original, reference = pair()
    loss_of(original, 16).backward()
    model = copy.deepcopy(original)
    for each in (model, reference):
        each.zero_grad()
        with torch.no_grad():
            each.model.norm.weight.mul_(0.5)
    ids = token_ids(1, 16)
    compare_step(model, reference, input_ids=ids, labels=ids)


def test_a_deep_copy_is_a_model_of_its_own(ranks):
    ranks(2).run(deep_copy)


def lora(wrap_first, targets):
    from peft import LoraConfig, get_peft_model

    def adapted(model, seed):
        torch.manual_seed(seed)
        return get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    plan, rank = planner.compile({"topology": {"cp": 2, "timeout": 120}}), dist.get_rank()
    model = adapted(runtime.apply(plan, tiny()), rank) if wrap_first else runtime.apply(plan, adapted(tiny(), rank))
    reference = adapted(tiny(), 0)
    assert list(model.state_dict()) == list(reference.state_dict())
    ids = token_ids(1, 16)
    compare_step(model, reference, input_ids=ids, labels=ids)


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_lora_before_or_after_wrapping_with_unequal_seeds(ranks, wrap_first, targets):
    ranks(2).run(lora, wrap_first, targets)
