"""The diffusion example runs under torchrun, and matches one process."""

import re

import pytest

from tests.support.launch import forked_run


@pytest.mark.sweep
def test_flux_prints_a_difference_within_the_tolerance():
    [difference] = re.findall(r"difference from one process.*: (\S+)", forked_run("examples/flux.py"))
    assert float(difference) <= 1e-4
