"""Any valid spec gives a plan that the verifier and a brute-force count accept."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

import planner
from planner.compiled import CACHED_BINDINGS
from planner.explain.graph import plan_graph
from planner.ir.steps import Attend, Transfer
from planner.plan import compiled_of
from planner.verify import verify
from tests.support.grids import STRATEGIES
from tests.support.plans import explained, ranges_of, small_spec
from tests.support.random_specs import problems, times_computed


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(problems())
def test_each_visible_pair_is_computed_exactly_once(problem):
    spec, visible = problem
    plan = planner.compile(spec)
    verify(compiled_of(plan))
    counts = times_computed(
        compiled_of(plan), (len(visible), spec["attention"]["decoder"]["heads"], *visible.shape[2:])
    )
    assert (counts.sum(0) == visible).all()
    assert explained(plan)["attention"]["decoder"]["pairs"] == counts.sum((1, 2, 3, 4)).tolist()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_ranks_own_rows_are_its_rows_of_the_whole_table(strategy):
    def listed(messages):
        ends = zip(messages.sender.tolist(), messages.receiver.tolist(), messages.heads.tolist(), strict=True)
        return sorted((*end, messages.tokens.ranges(index)) for index, end in enumerate(ends))

    compiled = compiled_of(planner.compile(small_spec(18, strategy, 3, documents=[90, 7, 55], layout="zigzag")))
    verify(compiled)
    schedule = compiled.schedule("decoder")
    for step in (*schedule.forward.steps, *schedule.backward.steps):
        if isinstance(step, Transfer):
            for side in (0, 1):
                own = [row for rank in range(18) for row in listed(step.messages(rank)[side])]
                assert sorted(own) == listed(step.messages()[side])
        elif isinstance(step, Attend):
            own = [tile for rank in range(18) for tile in zip(*step.tiles(rank), strict=True)]
            assert sorted(own) == sorted(zip(*step.tiles(None), strict=True))


def test_the_graph_grows_with_the_rounds_and_not_with_the_ranks():
    graph = plan_graph(compiled_of(planner.compile(small_spec(64, "hybrid", 16, length=4096, layout="zigzag"))))
    kinds = sorted(node.kind for node in graph)
    assert kinds == sorted(["split", *["all-to-all"] * 3, *["ring"] * 3, *["attend"] * 5, "merge", "gather", "reduce"])


def test_a_general_mask_counts_only_its_visible_pairs():
    mask = np.random.default_rng(0).random((2, 1, 50, 50)) < 0.3
    plan = planner.compile(small_spec(3)).bind({"text": 50}, masks={"decoder": mask})
    verify(compiled_of(plan))
    assert sum(explained(plan)["attention"]["decoder"]["pairs"]) == 4 * np.tril(mask).sum()


def test_bind_takes_each_form_of_lengths():
    plan = planner.compile(small_spec(layout="zigzag"))
    forms = [(8, 4), np.array([8, 4]), ["8", "4"], [[8, 4]], {"documents": [8, 4]}, {"cu_seqlens": [0, 8, 8, 12]}]
    for form in forms:
        assert ranges_of(plan.bind({"text": form})) == [[[0, 2], [6, 9], [11, 12]], [[2, 6], [9, 11]]]
    assert ranges_of(plan.bind({"text": np.int64(8)})) == [[[0, 2], [6, 8]], [[2, 6]]]


def test_bind_is_cached_within_a_bound_and_leaves_the_plan_as_it_was():
    plan = planner.compile(small_spec(length=8))
    before = explained(plan)
    assert plan.bind({"text": [3, 9]}) is plan.bind({"text": (3, 9)})
    for length in range(1, 100):
        plan.bind({"text": length})
    assert len(compiled_of(plan).source.bindings) == CACHED_BINDINGS
    assert explained(plan) == before


def test_a_mask_changed_after_bind_changes_no_plan():
    plan, mask = planner.compile(small_spec()), np.ones((8, 8), dtype=bool)
    first = plan.bind({"text": 8}, masks={"decoder": mask})
    mask[:] = False
    second = plan.bind({"text": 8}, masks={"decoder": mask})
    assert [sum(explained(each)["attention"]["decoder"]["pairs"]) for each in (first, second)] == [4 * 36, 0]


@pytest.mark.parametrize(
    ("lengths", "masks", "message"),
    [
        (8, None, "bind takes a mapping"),
        ({"txt": 8}, None, "no sequence named 'txt'. Did you mean text?"),
        ({"text": 0}, None, "sequences.text.length is 0"),
        ({"text": True}, None, "not a number"),
        ({"text": []}, None, "is empty"),
        ({"text": [4, -1]}, None, r"entry \(number 2\) that is -1"),
        ({"text": [[16], [11]]}, None, "add up to 11 in row 1, but the length is 16.*padding: left"),
        ({"text": {"cu_seqlens": [4, 8]}}, None, "must begin with 0"),
        ({"text": {"layout": "zigzag"}}, None, "layout is not a key"),
        ({"text": 8}, {"decoder": np.ones((8, 8))}, "Pass a bool tensor"),
        ({"text": 8}, {"decoder": np.ones((1, 8, 8), bool)}, "has 3 dims"),
        ({"text": 8}, {"decoder": np.ones((4, 8), bool)}, "not of a shard"),
        ({"text": 8}, {"encoder": np.ones((8, 8), bool)}, "no layer type named 'encoder'"),
        ({"text": [[8], [8]]}, {"decoder": np.ones((3, 1, 8, 8), bool)}, "disagree on the rows"),
    ],
)
def test_a_bad_binding_is_refused_by_name(lengths, masks, message):
    with pytest.raises(planner.SpecError, match=message):
        planner.compile(small_spec()).bind(lengths, masks=masks)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))])
def test_a_plan_can_be_copied_and_sent_to_another_process(clone):
    plan = planner.compile(small_spec(3)).bind({"text": [5, 9]})
    assert explained(plan) == explained(clone(plan))


def test_the_planner_imports_neither_torch_nor_the_runtime():
    program = (
        "import sys, planner, planner.cli.main; planner.compile('llama3-8b-128k').explain();"
        "print(sorted({'torch', 'runtime', 'transformers'} & sys.modules.keys()))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=120)
    assert result.stdout == "[]\n"
