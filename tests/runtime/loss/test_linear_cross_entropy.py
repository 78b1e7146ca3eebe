"""The chunked loss holds one float32 gradient of the head, and no more."""

import pytest
import torch
import torch.nn.functional as F

import planner
import runtime
from benchmarks.allocations import peak_bytes


def problem(dtype, vocabulary=40_003):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 128).div(4).to(dtype).requires_grad_() for rows in (3, vocabulary))
    return x, weight, torch.randint(vocabulary, (3,))


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float32, 1.1), (torch.bfloat16, 1.6)])
def test_the_peak_is_one_float32_gradient_and_the_one_that_is_returned(dtype, copies):
    plan, (x, weight, targets) = planner.compile({"topology": {"cp": 1}}), problem(dtype)
    peak = peak_bytes(lambda: runtime.cross_entropy(plan, x, targets, weight=weight).backward())
    assert 1 <= peak / (4 * weight.numel()) <= copies
    exact = weight.detach().double().requires_grad_()
    F.cross_entropy(F.linear(x.double(), exact), targets).backward()
    torch.testing.assert_close(weight.grad, exact.grad.to(dtype))


def test_a_retained_graph_gives_the_same_gradient_again():
    plan, (x, weight, targets) = planner.compile({"topology": {"cp": 1}}), problem(torch.float32, 11)
    loss = 3 * runtime.cross_entropy(plan, x, targets, weight=weight)
    expected = torch.autograd.grad(3 * F.cross_entropy(F.linear(x, weight), targets), (x, weight))
    for retain in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, weight), retain_graph=retain), expected)
