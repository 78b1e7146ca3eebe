"""Keep `make test` short: of a large grid of cases on real ranks it runs a few, and `make test-sweep` the rest."""

import zlib
from collections import defaultdict

import pytest

CASES = 5
# A case in these folders builds a model and its twin, which takes ten times as long as one of bare attention.
MODEL_FOLDERS, MODEL_CASES = ("tests/runtime/adapters/", "tests/runtime/parallel/", "tests/runtime/wrapper/"), 1


def mark_sweeps(items):
    grids = defaultdict(list)
    for item in items:
        is_marked = item.get_closest_marker("slow") or item.get_closest_marker("sweep")
        if "ranks" in item.fixturenames and hasattr(item, "callspec") and not is_marked:
            grids[item.nodeid.partition("[")[0]].append(item)
    for name, grid in grids.items():
        kept = _most_varied(grid, MODEL_CASES if name.startswith(MODEL_FOLDERS) else CASES)
        for item in set(grid).difference(kept):
            item.add_marker(pytest.mark.sweep)


def _most_varied(grid, count):
    """Up to `count` cases. Each adds as many values of the `parametrize` marks as it can."""
    left, picked, seen = sorted(grid, key=lambda item: zlib.crc32(item.name.encode())), [], set()
    values = {item: set(enumerate(item.callspec._idlist)) for item in grid}
    while left and len(picked) < count:
        picked.append(max(left, key=lambda item: len(values[item] - seen)))
        left.remove(picked[-1])
        seen |= values[picked[-1]]
    return picked
