"""Keep `make test` short: of a large grid of cases on real ranks it runs a few, and `make test-sweep` the rest."""

import zlib
from collections import defaultdict

import pytest

POOL_FIXTURES = {"ranks", "megatron_ranks"}
SMALL_GRID = 8
# A case in these folders builds a model and its twin, which takes ten times as long as one of bare attention.
MODEL_FOLDERS, MODEL_CASES = ("tests/runtime/adapters/", "tests/runtime/parallel/"), 2


def mark_sweeps(items):
    grids = defaultdict(list)
    for item in items:
        is_marked = item.get_closest_marker("slow") or item.get_closest_marker("sweep")
        if POOL_FIXTURES.intersection(item.fixturenames) and hasattr(item, "callspec") and not is_marked:
            grids[item.nodeid.partition("[")[0]].append(item)
    for name, grid in grids.items():
        if name.startswith(MODEL_FOLDERS):
            kept = _cover(grid)[:MODEL_CASES]
        else:
            kept = _cover(grid) if len(grid) > SMALL_GRID else grid
        for item in set(grid).difference(kept):
            item.add_marker(pytest.mark.sweep)


def _cover(grid):
    """Some cases that hold every value of every `parametrize`. Each adds as many new values as it can."""
    shuffled, picked = sorted(grid, key=lambda item: zlib.crc32(item.name.encode())), []
    values = {item: set(enumerate(item.callspec._idlist)) for item in grid}
    missing = set().union(*values.values())
    while missing:
        picked.append(max(shuffled, key=lambda item: len(values[item] & missing)))
        missing -= values[picked[-1]]
    return picked
