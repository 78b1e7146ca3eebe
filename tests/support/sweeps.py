"""Keep the suite short. Of a grid of cases on real ranks, `make test` runs a few, and `make test-sweep` enough more
to cover every pair of values. `make test-slow` runs the rest.
"""

import zlib
from collections import defaultdict
from itertools import combinations

import pytest

CASES = 5
# A case in these folders builds a model and its twin, which takes ten times as long as one of bare attention.
MODEL_FOLDERS, MODEL_CASES = ("tests/runtime/adapters/", "tests/runtime/parallel/", "tests/runtime/wrapper/"), 1


def slow(*values):
    """A case that CI leaves to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def more_when_slow(name, usual, more):
    """For a test of random draws: the argument `name` says how many CI takes, and how many `make test-slow`."""
    return pytest.mark.parametrize(name, [usual, slow(more)], ids=str)


def mark_sweeps(items):
    grids = defaultdict(list)
    for item in items:
        if {"ranks", "own_ranks"} & {*item.fixturenames} and hasattr(item, "callspec"):
            grids[item.nodeid.partition("[")[0]].append(item)
    for name, grid in grids.items():
        grid = sorted((x for x in grid if not x.get_closest_marker("slow")), key=lambda x: zlib.crc32(x.name.encode()))
        unmarked = [item for item in grid if not item.get_closest_marker("sweep")]
        quick = _most_varied(unmarked, MODEL_CASES if name.startswith(MODEL_FOLDERS) else CASES)
        swept = _covering_all_pairs(grid, quick)
        for item in set(grid).difference(quick):
            item.add_marker(pytest.mark.sweep if item in swept else pytest.mark.slow)


def _values(item):
    """One for each `parametrize` mark."""
    return set(enumerate(item.callspec._idlist))


def _most_varied(grid, count):
    left, picked, seen = list(grid), [], set()
    while left and len(picked) < count:
        picked.append(max(left, key=lambda item: len(_values(item) - seen)))
        left.remove(picked[-1])
        seen |= _values(picked[-1])
    return picked


def _covering_all_pairs(grid, picked):
    if not grid or len(_values(grid[0])) < 3:
        return set(grid)
    pairs = {item: set(combinations(sorted(_values(item)), 2)) for item in grid}
    picked, missing = set(picked), set().union(*pairs.values()).difference(*map(pairs.get, picked))
    while missing:
        picked.add(best := max(grid, key=lambda item: len(pairs[item] & missing)))
        missing -= pairs[best]
    return picked
