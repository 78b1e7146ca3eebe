"""The suite's own tools: which cases of a grid CI runs, and the pools of ranks."""

import os
import time
from contextlib import closing
from itertools import combinations, product
from math import prod
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.pool import CAN_PAUSE, Pools
from tests.support.sweeps import CASES, mark_sweeps


class Item:
    """What `mark_sweeps` uses of pytest's items."""

    def __init__(self, values, fixture):
        self.values, self.fixturenames, self.marks = values, [fixture], set()
        self.name = f"test_grid[{values}]"
        self.nodeid, self.callspec = f"tests/test_grid.py::{self.name}", SimpleNamespace(_idlist=list(map(str, values)))

    def get_closest_marker(self, name):
        return name in self.marks

    def add_marker(self, marker):
        self.marks.add(marker.name)


def grid_of(sizes, fixture="ranks"):
    return [Item(values, fixture) for values in product(*map(range, sizes))]


def pairs_in(items):
    return {pair for item in items for pair in combinations(enumerate(item.values), 2)}


def in_ci(items):
    return [item for item in items if "slow" not in item.marks]


@pytest.mark.parametrize("fixture", ["ranks", "own_ranks"])
@pytest.mark.parametrize("sizes", [(9,), (5, 15), (2, 2, 2), (4, 5, 2), (13, 4, 7), (3, 3, 3, 3)], ids=str)
def test_ci_covers_every_pair_of_values_with_few_cases(sizes, fixture):
    mark_sweeps(grid := grid_of(sizes, fixture))
    assert pairs_in(in_ci(grid)) == pairs_in(grid)
    least = prod(sorted(sizes)[-2:])
    assert least <= len(in_ci(grid)) <= 2 * least
    assert sum(not item.marks for item in grid) == CASES


def test_a_case_that_is_marked_slow_is_not_counted_on_for_its_pairs():
    grid = grid_of((3, 4, 5))
    for item in grid[::3]:
        item.add_marker(pytest.mark.slow)
    wanted = pairs_in(in_ci(grid))
    mark_sweeps(grid)
    assert pairs_in(in_ci(grid)) == wanted


def test_a_grid_without_ranks_runs_whole():
    mark_sweeps(grid := grid_of((3, 4, 5), "tmp_path"))
    assert not any(item.marks for item in grid)


def comes_to_a_stop(pid):
    deadline = time.monotonic() + 30
    while Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@pytest.mark.skipif(not CAN_PAUSE, reason="only Linux pauses ranks")
def test_a_paused_rank_goes_on_at_the_next_run_and_ends_with_its_pytest(tmp_path_factory):
    with closing(Pools(tmp_path_factory)) as pools:
        (pid,) = pools(1).run(os.getpid)
        pools(2)
        assert comes_to_a_stop(pid)
        pool = pools(1)
        assert pool.run(os.getpid) == [pid]
        pool.pause()
        assert comes_to_a_stop(pid)
        pool._pipes[0].close()
        pool._processes[0].join(30)
        assert pool._processes[0].exitcode == 0


@pytest.mark.skipif(not CAN_PAUSE, reason="only Linux pauses ranks")
def test_a_rank_that_was_ended_while_paused_is_replaced(tmp_path_factory):
    with closing(Pools(tmp_path_factory)) as pools:
        (pid,) = pools(1).run(os.getpid)
        pools.pause()
        pools(1)._processes[0].kill()
        pools(1)._processes[0].join(30)
        assert pools(1).run(os.getpid) != [pid]
