"""The CUDA and NPU back ends on real ranks, over CPU stand-ins for the vendors' ops."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, given, settings

import planner
import runtime
from runtime.kernels.device import launches as packing
from runtime.kernels.device import npu
from runtime.kernels.device.dense_mask import DenseMask
from runtime.kernels.device.windows import Window
from tests.support import device_problems as problems
from tests.support.attention_cases import Case, check, differences
from tests.support.device_problems import PLACEMENTS, PROBLEMS, TOLERANCES, kernels_of, needs_the_fallback, problem
from tests.support.features import cases
from tests.support.vendors import StandIns, standing_in
from tests.support.vendors.kernels import BACK_ENDS, each_kernel, each_vendor, on


@each_kernel
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_output_and_gradients_match_one_process(ranks, kernel, placement, name):
    case = problem(name, placement, cp=3)
    results = check(on(ranks(3), kernel), case)
    if needs_the_fallback(BACK_ENDS[kernel][0], case):
        assert kernels_of(results) == {"blockwise"}
    elif case.general or case.bias:
        assert kernels_of(results) <= {kernel, "cuda-efficient"}
    else:
        assert kernels_of(results) == {kernel}
        assert max(result["pairs"] for result in results) < results[0]["visible"]


@pytest.mark.sweep
@each_kernel
@settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(case=cases())
def test_any_combination_matches_one_process(ranks, kernel, case):
    plain = replace(case, bias=None, general=None) if case.seed % 3 else case
    check(on(ranks(case.cp), kernel), replace(plain, softcap=None))


@each_vendor
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["many documents in a window", "odd head dim", "fixed bias", "planned mask"])
def test_the_vendors_own_dtypes_pass_their_checks(ranks, vendor, dtype, name):
    results = check(StandIns(ranks(2), vendor, float64=False), problem(name, dtype=dtype), TOLERANCES[dtype])
    assert "blockwise" not in kernels_of(results)


@each_kernel
@pytest.mark.parametrize("name", problems.DROPOUT_PROBLEMS)
def test_backward_drops_what_forward_dropped(ranks, kernel, name):
    problems.check_dropout(on(ranks(2), kernel), Case(**problems.DROPOUT_PROBLEMS[name]))


@each_kernel
def test_ranks_with_one_seed_drop_different_weights(ranks, kernel):
    kept = problems.check_dropout(on(ranks(2), kernel), Case(rows=((24, 24),), layout="contiguous"))
    assert (kept[..., :24, :24] != kept[..., 24:, 24:]).any()


@each_vendor
def test_a_float32_bias_is_not_rounded_to_the_queries(ranks, vendor):
    results = StandIns(ranks(2), vendor, float64=False).run(problems.padding_bias_differences, 2, "float16", "cpu")
    assert results[0]["error"] <= TOLERANCES["float16"]


@contextmanager
def tight_limits():
    def limits(*args, **keywords):
        return launches(*args[:2], replace(args[2], sequences=min(args[2].sequences, 5), tokens=9), **keywords)

    launches = packing.launches
    with patch("runtime.kernels.device.base.launches", limits), patch.multiple(packing, _MASKED_BLOCK=(3, 4)):
        yield


@each_kernel
@pytest.mark.parametrize("name", ["many documents in a window", "causal", "fixed bias"])
def test_what_outgrows_a_call_is_split(ranks, kernel, name):
    roomy, tight = (check(on(ranks(2), kernel, *changes), problem(name)) for changes in ((), (tight_limits,)))
    assert len(tight[0]["calls"]) > len(roomy[0]["calls"])


def shifted_window(shift):
    @property
    def window(self):
        left, right = vars(self)["window"]
        # Ascend's op would refuse a band of one key, where this fault is to give wrong numbers.
        return Window(None if left is None else max(left + shift, min(left, 1)), right)

    return patch.object(packing.Pack, "window", window.setter(lambda s, w: vars(s).update(window=w)), create=True)


def window_too_wide():
    return shifted_window(1)


def window_too_narrow():
    return shifted_window(-1)


def inverted_mask():
    original = DenseMask.of
    return patch.object(DenseMask, "of", lambda *args: (right := original(*args))._replace(hidden=~right.hidden))


def token_major_statistics():
    def order(pack, heads, device):
        return [torch.arange(pack.queries.cu_seqlens[-1] * heads).view(-1, heads)] * 2

    return patch.object(npu, "_statistics_order", order)


def worst_error(pool, case):
    errors = [error for result in pool.run(differences, case) for error in result["errors"].values()]
    return float(torch.tensor(errors).nan_to_num(torch.inf).max())


@each_kernel
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (window_too_wide, "many documents in a window"),
        (window_too_narrow, "many documents in a window"),
        (inverted_mask, "unplanned mask"),
    ],
)
def test_the_suite_notices_a_planted_fault(ranks, kernel, fault, name):
    assert worst_error(on(ranks(2), kernel), problem(name)) <= 1e-9
    assert worst_error(on(ranks(2), kernel, fault), problem(name)) > 0.1


@pytest.mark.npu
def test_the_suite_notices_statistics_read_by_their_shape(ranks):
    assert worst_error(on(ranks(2), "npu", token_major_statistics), problem("many documents")) > 0.1


@pytest.mark.npu
@pytest.mark.parametrize(
    ("options", "layout", "mode"),
    [
        ({"mask": "full"}, "BSND", 0),
        ({}, "BSND", 3),
        ({"window": 3}, "BSND", 4),
        ({"general": "attention"}, "BSND", 1),
        ({"rows": ((7, 9),), "mask": "full"}, "TND", 0),
        ({"rows": ((7, 9),)}, "TND", 3),
        ({"rows": ((7, 9),), "window": 3}, "TND", 4),
    ],
)
def test_each_mask_gets_its_sparse_mode(ranks, options, layout, mode):
    for result in check(on(ranks(2), "npu"), Case(strategy="ulysses", **options)):
        assert result["calls"] == [("npu_fusion_attention", layout, mode), ("npu_fusion_attention_grad", layout, mode)]


def attend_alone(dtype=torch.float16, head_dim=8, kernel="auto", **options):
    case = Case(cp=1, head_dim=head_dim, value_dim=head_dim, topology={"kernel": kernel})
    plan, (q, k, v) = planner.compile(case.spec()), (torch.randn(1, n, 16, head_dim, dtype=dtype) for n in (4, 2, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            runtime.attention(plan, q, k, v, **options)
    return list(runtime.kernels_used(plan)["decoder"]), [str(warning.message) for warning in caught]


@each_vendor
@pytest.mark.parametrize(("options", "reason"), [({"softcap": 3.0}, "softcap"), ({"dtype": torch.float64}, "float64")])
def test_a_refused_tile_falls_back_with_one_warning(vendor, options, reason):
    with standing_in(vendor, float64=False) as calls:
        kernels, (warning,) = attend_alone(**options)
    assert (kernels, calls) == (["blockwise"], [])
    assert reason in warning


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("capability", "options", "kernel"),
    [
        ((9, 0), {"head_dim": 256}, "cuda-flash"),
        ((9, 0), {"head_dim": 264}, "cuda-efficient"),
        ((8, 6), {"head_dim": 200}, "cuda-efficient"),
        ((7, 5), {}, "cuda-efficient"),
        ((7, 5), {"dtype": torch.bfloat16}, "blockwise"),
    ],
)
def test_the_gpus_generation_limits_its_kernels(capability, options, kernel):
    with standing_in("cuda", float64=False, capability=capability):
        assert attend_alone(**options)[0] == [kernel]


@each_vendor
def test_a_forced_kernel_refuses_tensors_on_another_device(vendor):
    with standing_in(vendor), pytest.raises(ValueError, match=f"kernel is {vendor}, but the tensors are on cpu"):
        attend_alone(kernel=vendor)


@each_vendor
def test_views_that_are_not_aligned_are_copied(vendor):
    plan, fused = planner.compile(Case(cp=1).spec()), torch.randn(1, 16, 8, 9, dtype=torch.float64)
    q, k, v = fused[..., 1:].split((4, 2, 2), dim=2)
    expected = runtime.attention(plan, q, k, v, order="bshd")
    with standing_in(vendor) as calls:
        out = runtime.attention(planner.compile(Case(cp=1).spec()), q, k, v, order="bshd")
    assert len(calls) == 1
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-9)
