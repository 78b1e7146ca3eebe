"""The balanced layout, measured against a dense mask or a closed form that shares no code with it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from benchmarks.placement import KEY_BYTES, SHARE, pack, spec
from planner.plan import compiled_of
from planner.verify import verify
from tests.support.oracle import dense_mask
from tests.support.plans import explained, ranges_of, small_spec


def spread(amounts):
    return max(amounts) / np.mean(amounts)


def totals(plan, amounts, sequence="text"):
    """For each rank, the sum of an amount over its tokens."""
    return [sum(int(amounts[a:b].sum()) for a, b in own) for own in ranges_of(plan, sequence)]


def places(documents):
    """The position of each token in its document."""
    return np.concatenate([np.arange(length) for length in documents])


@pytest.mark.parametrize(("cp", "most_traffic"), [(8, 0.25), (64, 0.15), (256, 0.09)])
def test_packs_are_even_and_send_a_fraction_of_a_ring(cp, most_traffic):
    shares = []
    for seed in range(3):
        documents = pack(cp, seed)
        plan = planner.compile(spec(cp, documents))
        assert spread(totals(plan, places(documents) + 1)) <= 1.02
        assert spread(totals(plan, np.ones(cp * SHARE))) <= 1.02
        assert sum(map(len, ranges_of(plan))) <= 4 * cp
        shares.append(sum(explained(plan)["attention"]["decoder"]["sent_bytes"]) / (cp * (cp - 1) * SHARE * KEY_BYTES))
    assert np.mean(shares) <= most_traffic


MASKS = {
    "one document": ([[3001]], {}),
    "full": ([[1900, 40, 700, 361]], {"mask": "full"}),
    "window": ([[1900, 40, 700, 361]], {"window": 300}),
    "two-sided window": ([[1900, 40, 700, 361]], {"mask": "full", "window": 200}),
    "chunks": ([[1900, 40, 700, 361]], {"chunk": 512}),
    "prefix": ([[1900, 40, 700, 361]], {"mask": "prefix_lm", "prefix": 300}),
    "left padding": ([[3001], [500, 400]], {"padding": "left"}),
    "right padding": ([[3001], [900]], {"padding": "right", "mask": "full"}),
    "unlike rows": ([[1900, 1101], [300, 2000, 701]], {}),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("cp", [3, 8])
def test_work_and_tokens_are_even_under_any_band_mask(cp, name):
    rows, options = MASKS[name]
    layer = {key: value for key, value in options.items() if key not in ("padding", "prefix")}
    text = {key: options.get(key) for key in ("padding", "prefix")}
    plan = planner.compile(small_spec(cp, "direct", None, layer, documents=rows, layout="balanced", **text))
    verify(compiled_of(plan))
    assert spread(totals(plan, dense_mask(rows, 3001, **options).numpy().sum((0, 1, 3)))) <= 1.02
    assert spread(totals(plan, np.ones(3001))) <= 1.02


@pytest.mark.parametrize("local", [{"window": 4096}, {"chunk": 8192, "layers": 3}])
def test_each_kind_of_layer_is_even_on_its_own(local):
    documents = pack(16, 1)
    source = spec(16, documents)
    source["attention"] = {"full": source["attention"]["decoder"], "local": source["attention"]["decoder"] | local}
    plan, place = planner.compile(source), places(documents)
    assert spread(totals(plan, place + 1)) <= 1.02
    assert spread(totals(plan, np.minimum(place + 1, 4096) if "window" in local else place % 8192 + 1)) <= 1.02


def test_cross_attention_is_even_and_its_keys_lie_near_their_queries():
    queries, keys = [3000, 500, 2000, 2500], [400, 6000, 900, 700]
    source = small_spec(4, "direct", None, {"sequence": "text", "kv_sequence": "memory"}, documents=queries)
    source["sequences"]["text"]["layout"] = "balanced"
    sent = {}
    for layout in ("contiguous", "balanced"):
        source["sequences"]["memory"] = {"documents": keys, "layout": layout}
        plan = planner.compile(source)
        sent[layout] = sum(explained(plan)["attention"]["decoder"]["sent_bytes"])
    assert spread(totals(plan, np.repeat(keys, queries))) <= 1.02
    assert spread(totals(plan, np.ones(8000), "memory")) <= 1.02
    assert sent["balanced"] < sent["contiguous"]


@pytest.mark.parametrize("strategy", ["hybrid", "direct", "ring"])
def test_a_ring_inside_an_exchange_is_even_and_so_is_a_plain_ring_on_its_layout(strategy):
    plan = planner.compile(small_spec(8, strategy, 2, documents=pack(2, 0), layout="balanced"))
    assert spread(explained(plan)["attention"]["decoder"]["pairs"]) <= 1.02
    assert spread(totals(plan, np.ones(2 * SHARE))) <= 1.02


def test_documents_that_fit_a_rank_stay_whole_and_send_nothing():
    plan = planner.compile(small_spec(4, "direct", documents=[1000] * 16, layout="balanced"))
    assert explained(plan)["attention"]["decoder"]["sent_bytes"] == [0] * 4


def test_blocks_that_see_each_other_are_brought_together():
    group = np.arange(4096) // 128 % 4
    source = small_spec(4, "direct", None, {"mask": "general"}, length=4096, layout="balanced")
    plan = planner.compile(source).bind({}, masks={"decoder": group[:, None] == group})
    verify(compiled_of(plan))
    stats = explained(plan)["attention"]["decoder"]
    assert (stats["sent_bytes"], stats["pairs"]) == ([0] * 4, [4 * 1024 * 1024] * 4)


def test_a_general_mask_is_balanced_by_the_blocks_that_it_shows():
    blocks = np.random.default_rng(0).random((32, 32)) < np.linspace(0.05, 0.9, 32)[:, None]
    visible = np.kron(blocks, np.ones((128, 128), dtype=bool))
    source = small_spec(4, "direct", None, {"mask": "general"}, length=4096, layout="balanced")
    plan = planner.compile(source).bind({}, masks={"decoder": visible})
    assert spread(totals(plan, visible.sum(1))) <= 1.02


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 12), st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_short_sequences_have_tokens_as_even_as_they_can_be(cp, documents):
    plan = planner.compile(small_spec(cp, documents=documents, layout="balanced"))
    sizes = totals(plan, np.ones(sum(documents)))
    assert (sum(sizes), max(sizes)) == (sum(documents), -(-sum(documents) // cp))


def test_the_longest_sequence_does_not_overflow():
    plan = planner.compile(small_spec(16, "direct", None, {"layers": 1000}, length=1 << 28, layout="balanced"))
    assert spread(explained(plan)["attention"]["decoder"]["pairs"]) <= 1.02


def test_another_process_reaches_the_same_layout():
    code = (
        "import planner; from benchmarks.placement import pack, spec; from planner.plan import compiled_of;"
        "layout = compiled_of(planner.compile(spec(16, pack(16, 3)))).layout('text');"
        "print([[list(pair) for pair in layout.ranges(rank)] for rank in range(16)])"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    found = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert found.stdout.strip() == str(ranges_of(spec(16, pack(16, 3))))


def test_equal_shards_hold_exactly_a_share_and_stay_balanced():
    spec = small_spec(8, "direct", documents=[30011, 977, 12000, 5, 22543], layout="balanced")
    assert len({sum(stop - start for start, stop in ranges) for ranges in ranges_of(spec)}) > 1
    spec["sequences"]["text"]["equal_shards"] = True
    held = [[token for start, stop in ranges for token in range(start, stop)] for ranges in ranges_of(spec)]
    assert [len(tokens) for tokens in held] == [8192] * 8
    assert sorted(token for tokens in held for token in tokens) == list(range(65536))
    pairs = explained(spec)["attention"]["decoder"]["pairs"]
    assert max(pairs) <= 1.02 * sum(pairs) / 8
