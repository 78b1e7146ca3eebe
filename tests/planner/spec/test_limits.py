"""Past a limit the refusal comes before the memory is used."""

import gc
import json
import random
import tracemalloc
from itertools import pairwise

import pytest

import planner
from planner.spec.yaml_reader import MAX_BYTES
from tests.support.configs import LLAMA
from tests.support.plans import small_spec


def large_file(folder):
    with (folder / "large.yaml").open("wb") as file:
        file.truncate(64 * MAX_BYTES)
    return folder / "large.yaml"


def many_layers(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 10**9}))
    return {"model": str(folder), "topology": {"cp": 2}}


PAST = {
    "larger than 16 MiB": large_file,
    "layers": many_layers,
    "from 1 to 4,096": lambda _: small_spec(10**6, length=8),
    "from 1 to 268,435,456": lambda _: small_spec(length="1000000M"),
    "The limit is 268,435,456": lambda _: small_spec(documents=["200M", "200M"]),
    "The limit is 1,048,576": lambda _: small_spec(documents=[1] * (1 + 2**20)),
    "ranges or tiles": lambda _: small_spec(4096, documents=[5000] * 50_000, layout="zigzag"),
    "fewer documents, chunks": lambda _: small_spec(length="256M", layout="zigzag", attention={"chunk": 1}),
    "into 13,421,772 chunks": lambda _: small_spec(length="256M", attention={"chunk": 20}),
}


@pytest.mark.parametrize("message", PAST)
def test_a_spec_past_a_limit_is_refused_in_little_memory(tmp_path, message):
    spec = PAST[message](tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(planner.SpecError, match=message):
            planner.compile(spec).explain()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["auto", "zigzag"])
def test_planning_grows_no_faster_than_the_rows(layout):
    def peak(rows):
        draw = random.Random(0)
        ends = ([0, *sorted(draw.sample(range(1, 1 << 15), 9)), 1 << 15] for _ in range(rows))
        documents = [[stop - start for start, stop in pairwise(row)] for row in ends]
        # A collection that falls into only one of the runs would lower that peak alone.
        gc.disable()
        tracemalloc.start()
        try:
            planner.compile(small_spec(4, "auto", documents=documents, layout=layout)).explain()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    peak(1)
    assert peak(128) < 5 * peak(32)
