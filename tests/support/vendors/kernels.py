"""Run a test once for each device kernel, on the stand-ins."""

import pytest

from tests.support.vendors import StandIns, without_flash

BACK_ENDS = {"cuda-flash": ("cuda", ()), "cuda-efficient": ("cuda", (without_flash,)), "npu": ("npu", ())}
each_kernel = pytest.mark.parametrize(
    "kernel", [pytest.param(name, marks=getattr(pytest.mark, vendor)) for name, (vendor, _) in BACK_ENDS.items()]
)
each_vendor = pytest.mark.parametrize(
    "vendor", [pytest.param(v, marks=getattr(pytest.mark, v)) for v in ("cuda", "npu")]
)


def on(pool, kernel, *changes):
    vendor, own = BACK_ENDS[kernel]
    return StandIns(pool, vendor, (*own, *changes))
