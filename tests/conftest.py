import gc
import os

import pytest
import torch

from tests.support.mindspeed_patches import patch_if_asked
from tests.support.pool import Pool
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
def shared_pools():
    pools = {}
    yield pools
    for each in pools.values():
        each.close()


@pytest.fixture(scope="session")
def ranks(shared_pools, tmp_path_factory):
    """`ranks(n)` is the pool of n gloo ranks."""

    def pool(size):
        if size not in shared_pools:
            shared_pools[size] = Pool(size, tmp_path_factory.mktemp(f"ranks{size}"))
        return shared_pools[size]

    return pool


@pytest.fixture(autouse=True, scope="module")
def _close_crowded_pools(shared_pools):
    yield
    for each in shared_pools.values():
        each.close_if_crowded()
