"""Gradients leave while backward runs, and are right whatever that backward does differently from the last."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from runtime.comm.transport import Group
from runtime.parallel import buckets
from tests.support.launch_order import disorder
from tests.support.models import assert_same_gradients, token_ids
from tests.support.plans import small_spec
from tests.support.training_steps import pair


class Chain(nn.ModuleList):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x, route=range(5), reentrant=False):
        for index in route:
            x = (checkpoint(self[index], x, use_reentrant=True) if reentrant else self[index](x)).tanh()
        return x


def plan():
    return planner.compile({"topology": {"cp": dist.get_world_size(), "timeout": 120}})


def data(rank):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(rank)).requires_grad_()


def backward_both(model, reference, routes, **options):
    """Rank r runs routes[r]. The reference runs them all, and takes the mean."""
    model(data(dist.get_rank()), routes[dist.get_rank()], **options).square().sum().backward()
    (sum(reference(data(r), route).square().sum() for r, route in enumerate(routes)) / len(routes)).backward()


@contextmanager
def small_buckets(elements=20):
    """Gives a list that gets the number of elements of each bucket that is sent in the background."""
    sent, add = [], buckets.BackgroundAverage.add

    def spy(self, tensors):
        sent.append(sum(x.numel() for x in tensors))
        add(self, tensors)

    with patch.object(buckets, "BUCKET_ELEMENTS", elements), patch.object(buckets.BackgroundAverage, "add", spy):
        yield sent


def share_sent_before_the_last_layer(reentrant):
    model, reference = pair(num_hidden_layers=4)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    shares, total = [], sum(p.numel() for p in model.parameters())
    for step in range(2):
        with small_buckets(3000) as sent:
            ids = token_ids(1, 19, seed=step)
            hook = model.model.embed_tokens.weight.register_hook(lambda _, sent=sent: shares.append(sum(sent) / total))
            for each in (model, reference):
                each(input_ids=ids, labels=ids).loss.backward()
            hook.remove()
        assert_same_gradients(model, reference)
    return shares


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_from_the_second_step_on_gradients_leave_while_backward_runs(ranks, reentrant):
    for first, second in ranks(2).run(share_sent_before_the_last_layer, reentrant):
        assert first == 0
        assert second > 0.85


USUAL = [0, 1, 2, 3, 4]


def surprise(routes, reentrant, clear):
    model, reference = runtime.average_gradients(plan(), Chain()), Chain()
    with small_buckets() as sent:
        for each in ([USUAL] * 3, routes, routes, [USUAL] * 3):
            backward_both(model, reference, each, reentrant=reentrant)
            assert_same_gradients(model, reference)
            for module in (model, reference) if clear else ():
                module.zero_grad()
    assert sent


@pytest.mark.parametrize("clear", [True, False])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "routes",
    [
        [USUAL, [0, 1, 2, 4], USUAL],
        [[0, 1, 2], USUAL, [0, 2, 4]],
        [[0, 1, 2, 4]] * 3,
        [USUAL, USUAL[::-1], [2, 0, 4, 1, 3]],
        [[4, 3, *USUAL], USUAL, [4, 0, 1]],
        [[4, 4, *USUAL]] * 3,
    ],
    ids=["one skips", "two skip", "all skip", "other orders", "some use twice", "all use thrice"],
)
def test_a_backward_unlike_the_last_one_is_right(ranks, routes, reentrant, clear):
    ranks(3).run(surprise, routes, reentrant, clear)


def fail(gradient):
    raise ZeroDivisionError


def failure_with_buckets_under_way():
    model, reference = runtime.average_gradients(plan(), Chain()), Chain()
    with small_buckets() as sent:
        backward_both(model, reference, [USUAL] * 2)
        hook = model[0].weight.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            model(data(0)).sum().backward()
        assert sent
        hook.remove()
        for each in (model, reference):
            each.zero_grad(set_to_none=False)
        backward_both(model, reference, [USUAL] * 2)
    assert_same_gradients(model, reference)


def test_buckets_of_a_failed_backward_do_not_land_in_the_next(ranks):
    ranks(2).run(failure_with_buckets_under_way)


def accumulation():
    model, reference = runtime.average_gradients(plan(), Chain()), Chain()
    with small_buckets() as sent:
        for paused in (False, True, True, False):
            sent.clear()
            with model.no_sync() if paused else nullcontext():
                backward_both(model, reference, [USUAL] * 2)
            assert not (paused and sent)
    assert sent
    assert_same_gradients(model, reference)


def test_nothing_is_sent_under_no_sync(ranks):
    ranks(2).run(accumulation)


def meddling(from_the_start):
    model, reference = runtime.average_gradients(plan(), Chain()), Chain()
    with small_buckets():
        if not from_the_start:
            backward_both(model, reference, [USUAL] * 2)
        for each in (model, reference):
            each[0].weight.register_post_accumulate_grad_hook(lambda _, each=each: halve(each[4].weight))
            each[3].weight.register_post_accumulate_grad_hook(halve)
        with nullcontext() if from_the_start else pytest.raises(RuntimeError, match=r"4\.weight was changed by a hook"):
            backward_both(model, reference, [USUAL] * 2)
        for each in (model, reference):
            each.zero_grad()
        backward_both(model, reference, [USUAL] * 2)
    assert_same_gradients(model, reference)


def halve(parameter):
    parameter.grad.mul_(0.5)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_hook_that_changes_a_gradient_is_right_or_refused(ranks, from_the_start):
    ranks(2).run(meddling, from_the_start)


def after_the_container_is_gone(container):
    parts, reference = list(Chain()), Chain()
    parts[1].requires_grad_(False)
    containers = {
        "list": lambda: nn.ModuleList(parts),
        "nested": lambda: nn.ModuleDict({"a": nn.ModuleList(parts[:2]), "b": nn.ModuleList(parts[2:])}),
        "sequential": lambda: nn.Sequential(*parts),
        "parameters": lambda: nn.ParameterList(p for part in parts for p in part.parameters()),
    }
    runtime.average_gradients(plan(), containers[container]())
    gc.collect()
    parts[1].requires_grad_(True)
    with small_buckets():
        for _ in range(2):
            backward_both(lambda *arguments: Chain.forward(parts, *arguments), reference, [USUAL] * 2)
            assert_same_gradients(nn.ModuleList(parts), reference)


@pytest.mark.parametrize("container", ["list", "nested", "sequential", "parameters"])
def test_averaging_outlives_the_container_that_it_was_asked_for(ranks, container):
    ranks(2).run(after_the_container_is_gone, container)


def copy_of_a_part():
    part, reference = Chain(), Chain()
    runtime.average_gradients(plan(), nn.ModuleList([part]))
    twin = copy.deepcopy(part)
    backward_both(twin, reference, [USUAL] * 2)
    assert_same_gradients(twin, reference)
    weights = [weakref.ref(each[0].weight) for each in (part, twin)]
    del part, twin
    gc.collect()
    assert [weight() for weight in weights] == [None, None]


def test_a_copied_part_is_averaged_too_and_both_can_be_freed(ranks):
    ranks(2).run(copy_of_a_part)


def two_models_in_one_backward():
    plan, rank = planner.compile({"topology": {"cp": 2}}), dist.get_rank()
    torch.manual_seed(0)
    references = [nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))) for depth in (5, 3)]
    models = [runtime.average_gradients(plan, copy.deepcopy(each)) for each in references]
    with patch.object(buckets, "BUCKET_ELEMENTS", 80):
        for _ in range(5):
            x = torch.randn(2, 8)
            models[1](models[0](x[rank])).square().mean().backward()
            references[1](references[0](x)).square().mean().backward()
            for model, reference in zip(models, references, strict=True):
                assert_same_gradients(model, reference)
                model.zero_grad()
                reference.zero_grad()


def test_the_buckets_of_two_models_do_not_mix(ranks):
    ranks(2).run(two_models_in_one_backward)


def take_gradients_in_backward():
    model = runtime.average_gradients(planner.compile({"topology": {"cp": 2}}), nn.Linear(4, 4))
    model.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    with pytest.raises(RuntimeError, match=r"The gradient of weight was taken from \.grad during backward"):
        model(torch.ones(4)).sum().backward()


def test_an_engine_that_takes_a_gradient_before_it_is_averaged_is_refused(ranks):
    ranks(2).run(take_gradients_in_backward)


class Scale(torch.autograd.Function):
    """x * weight. It returns no gradient for the weight where x is empty, as a kernel on a rank without tokens does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return None, (gradient * x).sum(0) if len(x) else None


def gradients_with_an_empty_rank():
    norm, found = runtime.average_gradients(plan(), nn.RMSNorm(4)), []
    for rows in ([3, 0], [3, 1], [0, 1]):
        norm.zero_grad()
        Scale.apply(torch.ones(rows[dist.get_rank()], 4), norm.weight).sum().backward()
        found.append(norm.weight.grad.tolist())
    return found


def test_a_backward_that_returns_none_on_one_rank_counts_as_zero(ranks):
    assert ranks(2).run(gradients_with_an_empty_rank) == [[[1.5] * 4, [2.0] * 4, [0.5] * 4]] * 2


def expert_that_one_rank_skips(late):
    """Layers with split attention between them. In the third step, the last rank skips one or runs it out of turn."""
    spec = small_spec(dist.get_world_size(), "ring", length=12, layout="zigzag")
    plan, rank = planner.compile(spec), dist.get_rank()
    torch.manual_seed(0)
    reference = nn.ModuleList(nn.Linear(8, 8) for _ in range(4)).double()
    model = runtime.average_gradients(plan, copy.deepcopy(reference))
    x, own = torch.randn(1, 4, 12, 8, dtype=torch.float64), runtime.positions(plan)
    owners = runtime.gather(plan, torch.full((1, len(own)), rank), 1)[0]

    def loss(layers, x, is_odd, attend):
        for index, layer in enumerate(layers):
            if index == 2 and is_odd.any():
                x = x if is_odd.all() else torch.where(is_odd[:, None], x, layer(x))
            else:
                x = layer(x)
            if index == 0 and late and is_odd.any():
                x = torch.where(is_odd[:, None], layers[2](x), x)
            x = x + attend(x, x[:, :2], x[:, :2])
        return x.square().sum()

    with small_buckets(72) as sent:
        for step in range(4):
            sent.clear()
            is_odd = (owners == dist.get_world_size() - 1) & (step == 2)
            loss(model, x[:, :, own], is_odd[own], partial(runtime.attention, plan)).backward()
            whole = partial(nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
            (loss(reference, x, is_odd, whole) / dist.get_world_size()).backward()
            assert_same_gradients(model, reference)
            assert len(sent) == [0, 4, 4, 4 if late else 3][step]
            model.zero_grad()
            reference.zero_grad()


@pytest.mark.parametrize("late", [False, True])
def test_a_rank_that_lacks_a_gradient_launches_in_the_order_of_the_others(ranks, late):
    ranks(3).run(expert_that_one_rank_skips, late)


def test_the_pools_notice_two_orders():
    attention, gradients = ("a", 0, 1), ("b", 0, 1)
    assert disorder([[gradients, attention, gradients], [gradients, attention, gradients]]) is None
    assert disorder([[gradients, attention, gradients], [attention, gradients, gradients]])


def test_every_backward_takes_the_same_side_stream():
    device, group = torch.device("xpu", 3), Group((0,), 0)
    with patch.object(torch, "Stream", side_effect=lambda device: object()):
        assert len({buckets.BackgroundAverage(group, device)._stream for _ in range(3)}) == 1
