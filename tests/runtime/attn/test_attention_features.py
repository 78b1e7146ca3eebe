"""Each feature of attention, in any combination with the others and under every strategy."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings

from tests.support.attention_cases import Case, check
from tests.support.features import FEATURES, cases
from tests.support.grids import STRATEGIES, degree
from tests.support.sweeps import more_when_slow

NEED_THE_FALLBACK = ("dense bias", "bias module", "softcap and scale")


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_feature_matches_one_process_on_the_best_kernel(ranks, strategy, feature):
    case = Case(4, strategy, ulysses=degree(strategy, 4), rows=((14, 9), (23,)), heads=6, kv_heads=3)
    results = check(ranks(4), replace(case, **FEATURES[feature]))
    kernels = {kernel for result in results for kernel in result["kernels"]}
    assert kernels == {"blockwise" if feature in NEED_THE_FALLBACK else "cpu"}


@pytest.mark.sweep
@more_when_slow("count", 100, 300)
def test_any_combination_matches_one_process(ranks, count):
    @settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases())
    def matches(case):
        check(ranks(case.cp), case)

    matches()
