import gc
import os
from contextlib import closing

import pytest
import torch

from tests.support.mindspeed_patches import patch_if_asked
from tests.support.pool import Pools
from tests.support.rates import use_nominal_rates
from tests.support.sweeps import mark_sweeps

# Some tests take their packs from the benchmarks, and state their figures for the nominal sizes.
os.environ["BENCHMARK_SIZES"] = "round"
# TRL would report each trainer that is made.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cpu")
# There are more processes than cores, so a thread would spin while it waits for one that is not running.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    present = getattr(torch.accelerator.current_accelerator(check_available=True), "type", "none")
    absent = {item for item in items if item.get_closest_marker("hardware") and not item.get_closest_marker(present)}
    config.hook.pytest_deselected(items=list(absent))
    items[:] = [item for item in items if item not in absent]
    mark_sweeps(items)


def pytest_sessionstart():
    patch_if_asked()
    use_nominal_rates()


def pytest_collection_finish(session):
    libraries = {name for item in session.items for mark in item.iter_markers("imports") for name in mark.args}
    os.environ["SEQPLAN_TEST_IMPORTS"] = " ".join(sorted(libraries))
    # What has been imported by now stays, so no collection need look at it again.
    gc.freeze()


@pytest.fixture(scope="session")
def shared_pools(tmp_path_factory):
    with closing(Pools(tmp_path_factory)) as pools:
        yield pools


@pytest.fixture(scope="session")
def ranks(shared_pools):
    """`ranks(n)` is the pool of n gloo ranks."""
    return shared_pools


@pytest.fixture(scope="module")
def own_ranks(tmp_path_factory):
    """As `ranks`, but no other file uses them. For a library that changes the whole process."""
    with closing(Pools(tmp_path_factory)) as pools:
        yield pools


@pytest.fixture(autouse=True, scope="module")
def _rest_the_pools(shared_pools):
    yield
    shared_pools.close_if_crowded()
    shared_pools.pause()
