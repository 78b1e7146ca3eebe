"""Slices, trees, two-sided windows and padded boundaries, as the planner reads and shows them."""

import tracemalloc

import pytest

import planner
from planner.cost.counts import LayerStats, imbalance
from planner.plan import compiled_of
from planner.verify import verify


def plan_of(cp=2, sequence=None, **layer):
    spec = {"topology": {"cp": cp}, "sequences": {"text": sequence}}
    return planner.compile(spec | {"attention": {"decoder": {"heads": 1, "head_dim": 128, **layer}}})


def pairs(plan):
    return int(compiled_of(plan).schedule("decoder").mask.pairs().sum())


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([(0, 2, 0, 5, "full")], 10),
        ([(0, 2, 0, 5, "causal")], 9),
        ([(0, 5, 0, 2, "causal")], 3),
        ([(0, 2, 0, 5, "inverse")], 9),
        ([(0, 2, 0, 5, "band")], 8),
        ([(0, 5, 0, 2, "band")], 0),
        ([(0, 5, 0, 5, "causal"), (0, 5, 0, 5, "inverse"), (1, 3, 1, 3, "Full")], 25),
    ],
)
def test_the_four_kinds_count_each_pair_once(ranges, expected):
    assert pairs(plan_of(mask="general").bind({"text": 5}, masks={"decoder": planner.slices(ranges)})) == expected


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ("causal", "takes a list"),
        ([(0, 4, 0, 4)], r"Slice 1 is \(0, 4, 0, 4\)"),
        ([(0, 4, 0, 4, "full"), (0, 4, 0, 4, "casual")], "In slice 2, kind is casual. Did you mean causal"),
        ([(0, -4, 0, 4, "full")], "q1 is -4"),
        ([(4, 0, 0, 4, "full")], "ends before it starts"),
        ([(0, 4, 0, 9, "full")], "key range that ends at 9, but the sequence has 8"),
    ],
)
def test_bad_slices_are_refused(ranges, message):
    with pytest.raises(planner.SpecError, match=message):
        plan_of().bind({"text": 8}, masks={"decoder": planner.slices(ranges)})


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({"documents": [3, 4], "parents": [-1]}, "parents has 1 entries for 2 documents"),
        ({"documents": [3, 4], "parents": [1, -1]}, "gives document 0 the parent 1"),
        ({"documents": [3, 4], "parents": [-1, -2]}, "is -2"),
        ({"documents": [3, 4], "padded_documents": [4, 3]}, "gives document 1 3 tokens, but it has 4"),
        ({"cu_seqlens": [0, 3, 7], "cu_seqlens_padded": [0, 8]}, "has 2 entries, and cu_seqlens 3"),
    ],
)
def test_bad_trees_and_boundaries_are_refused(lengths, message):
    with pytest.raises(planner.SpecError, match=message):
        plan_of().bind({"text": lengths})


TREE = {"documents": [900, 40, 70], "parents": [-1, 0, 0]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"sequence": {"cp": 1}}, "ranks of its own"), ({"mask": "prefix_lm", "sequence": {"prefix": 2}}, "on a tree")],
)
def test_a_tree_is_refused_where_it_has_no_meaning(keys, message):
    with pytest.raises(planner.SpecError, match=message):
        plan_of(**keys).bind({"text": TREE})


def test_a_window_takes_a_left_and_a_right_reach():
    assert pairs(plan_of(window=[2, 1]).bind({"text": 10})) == 4 * 10 - 3 - 1
    assert pairs(plan_of(window={"left": -1, "right": 1}).bind({"text": 10})) == 55 + 9
    assert pairs(plan_of(window=[2, 0]).bind({"text": 10})) == pairs(plan_of(window=3).bind({"text": 10}))
    with pytest.raises(planner.SpecError, match="reaches to the right"):
        plan_of(window=[2, 1], mask="causal")


def test_megatrons_padded_boundaries_hide_the_padding():
    plan = plan_of().bind({"text": {"cu_seqlens": [0, 3, 3, 8], "cu_seqlens_padded": [0, 4, 6, 14]}})
    (row,) = compiled_of(plan).shape("text").rows
    assert (row.documents, row.padding, pairs(plan)) == ((6, 8), ((3, 6), (11, 14)), 6 + 15)


def test_a_saved_plan_keeps_them_and_explain_names_them(tmp_path):
    plan = plan_of(window=[50, 3]).bind({"text": TREE | {"padded_documents": [900, 48, 72]}})
    plan.save(tmp_path / "plan.json")
    loaded = planner.compile(tmp_path / "plan.json")
    assert compiled_of(loaded).shapes == compiled_of(plan).shapes
    assert pairs(loaded) == pairs(plan)
    assert "3 documents in a tree" in loaded.explain()
    assert "window 50 left and 3 right" in loaded.explain()
    sliced = plan_of(mask="general").bind({"text": 64}, masks={"decoder": planner.slices([(32, 64, 0, 8, "full")])})
    assert "1 layer, slices," in sliced.explain()


@pytest.mark.parametrize("as_slices", [False, True])
def test_a_million_tokens_are_balanced_and_verified_in_little_memory(as_slices):
    """64 prompts of 8,192 tokens, each with 8 answers of 1,024."""
    parents = [-1 if index % 9 == 0 else index - index % 9 for index in range(64 * 9)]
    tree = {"documents": [8192 if parent < 0 else 1024 for parent in parents], "parents": parents}
    plan, ranges = plan_of(8, {"layout": "balanced"}, mask="general" if as_slices else "causal"), []
    for prompt in range(0, 1 << 20, 16384):
        ranges.append((prompt, prompt + 8192, prompt, prompt + 8192, "causal"))
        for a in range(prompt + 8192, prompt + 16384, 1024):
            ranges += [(a, a + 1024, prompt, prompt + 8192, "full"), (a, a + 1024, a, a + 1024, "causal")]
    tracemalloc.start()
    bound = plan.bind({"text": 1 << 20}, masks={"decoder": planner.slices(ranges)}) if as_slices else None
    compiled = compiled_of(bound or plan.bind({"text": tree}))
    verify(compiled)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    work = LayerStats.of(compiled, "decoder").pairs
    assert sum(work) == 64 * (8192 * 8193 // 2 + 8 * (1024 * 8192 + 1024 * 1025 // 2))
    assert imbalance(work) < 1.01
    assert peak < 30e6


@pytest.mark.parametrize("window", [None, 4096])
def test_a_deep_chain_takes_as_little_memory_to_plan_as_a_pack(window):
    def peak(parents):
        spec = {"topology": {"cp": 64}, "attention": {"decoder": {"heads": 8, "head_dim": 64, "window": window}}}
        tracemalloc.start()
        planner.compile(spec).bind({"text": {"documents": [8] * 1000, "parents": parents}}).explain()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(list(range(-1, 999))) < 2 * peak(None)
