"""A kernel that has not passed the hardware tests is compared with plain torch at its first use."""

import warnings
from unittest.mock import patch

import pytest
import torch

import planner
import runtime
from runtime import kernels as registry
from runtime.attn.selection import self_check
from runtime.kernels import base
from runtime.kernels.device.cuda_flash import FlashKernel
from tests.support.attention_cases import Case
from tests.support.interpreter import interpreted, needs_interpreter
from tests.support.oracle import dense_attention
from tests.support.vendors import standing_in

pytestmark = pytest.mark.cuda

CASE = Case(1, rows=((9, 14),))


def first_calls(**options):
    """The kernels that two calls used, and their warnings. Whatever ran gave the right result."""
    plan = planner.compile(CASE.spec())
    q, k, v = (torch.randn(1, heads, CASE.length, 8, dtype=torch.float64) for heads in (4, 2, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            out = runtime.attention(plan, q, k, v, **options)
    if not options:
        torch.testing.assert_close(out, dense_attention(q, k, v, CASE.visible()))
    return list(runtime.kernels_used(plan)["decoder"]), [str(warning.message) for warning in caught]


def on_a_new_device():
    return patch.object(registry, "has_passed_hardware_tests", lambda kernel, traits: False)


def test_a_right_kernel_is_used_without_a_word():
    with standing_in("cuda"), on_a_new_device():
        assert first_calls() == (["cuda-flash"], [])


def slightly_wrong_gradients(*arguments, right=FlashKernel.attend_backward):
    dq, dk, dv = right(*arguments)
    return dq, dk * 1.05, dv


def fails_to_build(*arguments):
    raise RuntimeError("ptxas: out of registers")


@pytest.mark.parametrize(
    ("backward", "reason"), [(slightly_wrong_gradients, "dk differs from plain torch's"), (fails_to_build, "ptxas")]
)
def test_a_faulty_kernel_is_passed_over_with_one_warning(backward, reason):
    with standing_in("cuda"), on_a_new_device(), patch.object(FlashKernel, "attend_backward", backward):
        kernels, (warning,) = first_calls()
    assert kernels == ["cuda-efficient"]
    assert warning.startswith("The cuda-flash kernel is not used")
    assert reason in warning


def test_calls_that_another_flash_implementation_refuses_go_elsewhere():
    with standing_in("cuda"), patch.object(base, "_flash_impl", lambda: "FA4"):
        assert first_calls(dropout=0.1) == (["cuda-efficient"], [])


SMALL_PROBLEMS = {
    "a causal mask": ({"text": {"length": 150}}, {}),
    "packed rows with a window": ({"text": {"documents": [[40, 3, 1, 21], [33, 32]]}}, {"window": 30}),
    "cross-attention": ({"text": {"length": 4}, "memory": {"length": 60}}, {"mask": "full", "kv_sequence": "memory"}),
}


def triton_on_a_new_device():
    with interpreted("FlashAttention 3"), on_a_new_device(), patch.dict(self_check.PROBLEMS, SMALL_PROBLEMS):
        with patch("runtime.kernels.triton.forward.forward_kernel", None):
            broken = first_calls()
        return first_calls(), broken


@pytest.mark.sweep
@needs_interpreter
def test_the_triton_program_passes_its_check_and_a_broken_one_does_not(ranks):
    ((working, broken),) = ranks(1).run(triton_on_a_new_device)
    assert working == (["cuda-flash3"], [])
    assert broken[0] == ["cpu"]
    assert [warning.partition(" (")[0] for warning in broken[1]] == ["The cuda-triton"]
