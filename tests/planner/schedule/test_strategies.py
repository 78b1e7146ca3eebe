"""What the direct strategy and the double ring send, when, and to whom."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from benchmarks.placement import pack
from planner.ir.steps import Attend, Transfer
from planner.plan import compiled_of
from planner.schedule.actions import actions
from planner.verify import verify
from tests.support.oracle import dense_mask
from tests.support.plans import explained, ranges_of, small_spec
from tests.support.random_specs import problems, times_computed


def with_topology(spec, **keys):
    return spec | {"topology": spec["topology"] | keys}


def schedule_of(spec):
    compiled = compiled_of(planner.compile(spec))
    verify(compiled)
    return compiled.schedule("decoder")


def received(plan, rank):
    """For each step that brings a rank keys, their positions."""
    fetches = [step for step in plan.steps if isinstance(step, Transfer) and step.tensors == ("k", "v")]
    tables = [step.messages(rank)[1].tokens for step in fetches]
    return [[p for row in range(table.rows) for p in table.positions(row).tolist()] for table in tables]


def cross_spec(queries, keys, cp=4):
    spec = small_spec(cp, "direct", None, {"sequence": "text", "kv_sequence": "memory"}, documents=queries)
    spec["sequences"]["text"]["layout"] = "per_document"
    spec["sequences"]["memory"] = {"documents": keys, "layout": "per_document"}
    return spec


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "balanced"])
@pytest.mark.parametrize("limit", [None, 1, 7])
@pytest.mark.parametrize("window", [None, 9])
def test_direct_fetches_each_key_that_a_rank_sees_once_and_within_the_limit(layout, limit, window):
    rows = [[40, 3, 27], [70]]
    spec = with_topology(small_spec(5, "direct", None, {"window": window}, documents=rows, layout=layout))
    spec, visible = with_topology(spec, buffer_tokens=limit), dense_mask(rows, 70, window=window).numpy().any((0, 1))
    forward, layouts = schedule_of(spec).forward, ranges_of(spec)
    share = max(sum(b - a for a, b in own) for own in layouts)
    for rank, ranges in enumerate(layouts):
        own, rounds = [p for a, b in ranges for p in range(a, b)], received(forward, rank)
        assert sorted(p for keys in rounds for p in keys) == sorted(set(visible[own].any(0).nonzero()[0]) - set(own))
        assert max(map(len, rounds)) <= (limit or share)


def test_direct_holds_two_rounds_of_keys_at_most_and_computes_behind_every_transfer():
    schedule = schedule_of(small_spec(16, "direct", documents=pack(16, 0), layout="balanced"))
    for plan in (schedule.forward, schedule.backward):
        alive, hidden = set(), {}
        for verb, step, frees in actions(plan):
            if verb == "start":
                hidden[step] = False
                alive |= {value for value in step.writes if value.tensor == "k"}
            elif verb == "wait":
                assert hidden.pop(step), step.name
            elif isinstance(step, Attend):
                hidden = dict.fromkeys(hidden, True)
            assert len(alive) <= 2
            alive -= set(frees)


def finishing_time(plan, ranks):
    """In pairs, if messages took no time, but had to be posted at both ends."""
    clock, posted = np.zeros(ranks), {}
    for verb, step, _ in actions(plan):
        if verb == "start":
            posted[step] = clock.copy()
        elif verb == "wait":
            sends = step.messages()[0]
            np.maximum.at(clock, sends.sender, posted[step][sends.receiver])
            np.maximum.at(clock, sends.receiver, posted[step][sends.sender])
        elif isinstance(step, Attend):
            np.add.at(clock, step.tiles(None).rank, step.tiles(None).pairs())
    return clock.max()


@pytest.mark.parametrize("cp", [8, 64])
def test_ranks_keep_pace_so_that_none_stalls_for_anothers_keys(cp):
    documents = pack(cp, 0)
    schedule = schedule_of(small_spec(cp, "direct", documents=documents, layout="balanced"))
    share = sum(length * (length + 1) // 2 for length in documents) / cp
    assert finishing_time(schedule.forward, cp) <= 1.05 * share
    assert finishing_time(schedule.backward, cp) <= 1.05 * share


@pytest.mark.parametrize(("mask", "layout"), [("causal", "zigzag"), ("full", "contiguous")])
def test_no_owner_serves_everyone_in_one_round(mask, layout):
    steps = schedule_of(small_spec(64, "direct", None, {"mask": mask}, length=4096, layout=layout)).forward.steps
    for sends in (step.messages()[0] for step in steps if isinstance(step, Transfer)):
        assert np.bincount(sends.sender, sends.tokens.sizes()).max() <= 4 * 64


def test_few_queries_travel_to_many_keys():
    stats = explained(cross_spec([8], [4000]))["attention"]["decoder"]
    # To each of 3 ranks: 2 queries, and 2 results with their float32 lse, for 4 heads of 8 in bfloat16.
    assert stats["sent_bytes"] == [3 * 2 * 4 * (8 * 2 + 8 * 2 + 4)] * 4
    assert stats["pairs"] == [8 * 1000 * 4] * 4


def test_each_document_sends_whichever_is_less():
    forward = schedule_of(cross_spec([8, 400], [400, 8])).forward
    assert sorted(p for keys in received(forward, 0) for p in keys) == list(range(402, 408))


def test_queries_stay_where_moving_them_would_pile_the_work_on_one_rank():
    spec = cross_spec([8, 8], [400, 4])
    spec["sequences"]["memory"] = {"documents": [100, 4], "length": 400, "padding": "right", "layout": "contiguous"}
    assert max(explained(spec)["attention"]["decoder"]["pairs"]) <= 1.1 * 8 * 104


@pytest.mark.parametrize("strategy", ["ring", "allgather", "direct"])
def test_backward_ends_on_own_tiles_that_hide_the_last_return(strategy):
    *_, (started, last), (ran, step), (waited, _) = (
        action[:2] for action in actions(schedule_of(small_spec(2, strategy, length=8192, layout="zigzag")).backward)
    )
    assert (started, last.kind, ran, waited, step.keys.remote) == ("start", "reduce", "run", "wait", None)
    assert all(step.tiles(rank).size for rank in range(2))


@pytest.mark.parametrize("keys", [{"inner_ring": 3}, {"ranks_per_node": 3}, {"ranks_per_node": 6, "tp": 2}])
def test_a_double_ring_visits_the_blocks_in_mindspeeds_order(keys):
    spec = with_topology(small_spec(9, "ring", None, {"mask": "full"}, length=9, layout="contiguous"), **keys)
    steps = schedule_of(spec).forward.steps
    for a, b in np.ndindex(3, 3):
        seen = [k for step in steps if isinstance(step, Attend) for k in step.tiles(3 * a + b).k0]
        assert seen == [(a - j) % 3 * 3 + (b - i) % 3 for j in range(3) for i in range(3)]


def test_only_one_hop_a_lap_leaves_the_node_and_it_has_the_lap_to_hide_behind():
    spec = small_spec(16, "hybrid", 2, {"mask": "full"}, length=64, layout="contiguous")
    behind, pending = Counter(), set()
    for verb, step, _ in actions(schedule_of(with_topology(spec, ranks_per_node=8)).forward):
        if verb == "start" and ((sends := step.messages()[0]).sender // 8 != sends.receiver // 8).any():
            pending.add(step)
        elif verb == "wait":
            pending.discard(step)
        elif isinstance(step, Attend) and not step.deferred:
            behind.update(step.name for step in pending)
    assert behind == {"outer ring 1": 4}


def test_nodes_do_not_lengthen_the_way_of_a_windows_halo():
    spec = small_spec(8, "ring", None, {"window": 4}, length=64, layout="contiguous")
    forward = schedule_of(with_topology(spec, ranks_per_node=4)).forward
    assert [step.name for step in forward.steps if isinstance(step, Transfer)] == ["ring 1"]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(problems(), st.data())
def test_any_inner_ring_node_or_buffer_computes_each_pair_once(problem, data):
    spec, visible = problem
    strategy = spec["attention"]["decoder"]["strategy"] = data.draw(st.sampled_from(["ring", "hybrid", "direct"]))
    ring = spec["topology"]["cp"] // (spec["topology"]["ulysses"] or 1)
    inner = data.draw(st.none() | st.sampled_from([d for d in range(1, ring + 1) if ring % d == 0]))
    keys = {"buffer_tokens": data.draw(st.integers(1, 9))} if strategy == "direct" else {"inner_ring": inner}
    compiled = compiled_of(planner.compile(with_topology(spec, ranks_per_node=data.draw(st.integers(1, 6)), **keys)))
    verify(compiled)
    counts = times_computed(compiled, (len(visible), spec["attention"]["decoder"]["heads"], *visible.shape[2:]))
    assert (counts.sum(0) == visible).all()


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ({"inner_ring": 3}, r"inner_ring is 3, which does not divide the ring degree \(8\). Use 1, 2, 4 or 8"),
        ({"strategy": "hybrid", "ulysses": 4, "inner_ring": 4}, r"ring degree \(2\). Use 1 or 2"),
        ({"strategy": "direct", "inner_ring": 2}, "inner_ring has no effect under the direct strategy"),
        ({"strategy": "ring", "buffer_tokens": 64}, "buffer_tokens has no effect under the ring strategy"),
        ({"memory_limit": "20 gigs"}, "memory_limit is 20 gigs, which is not a size. Write it like 20GiB"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(topology, message):
    with pytest.raises(planner.SpecError, match=message):
        planner.compile({"topology": {"cp": 8, **topology}})


def test_a_buffer_that_would_take_endless_rounds_is_refused():
    with pytest.raises(planner.SpecError, match=r"buffer_tokens is 1, .* in 65,536 rounds. Use at least 8"):
        explained(with_topology(small_spec(2, "direct", length=131072, layout="contiguous"), buffer_tokens=1))


@pytest.mark.parametrize(("text", "size"), [("20GiB", 20 << 30), ("1.5 gb", 1_500_000_000), (1 << 30, 1 << 30)])
def test_sizes_are_read_in_either_kind_of_unit(text, size):
    assert (
        compiled_of(planner.compile({"topology": {"cp": 2, "memory_limit": text}})).spec.topology.memory_limit == size
    )


@pytest.mark.parametrize("name", ["adaptive_cp_algo", "hybrid_adaptive_cp_algo"])
def test_mindspeeds_adaptive_names_mean_direct(name):
    assert explained(small_spec(4, name, length=16))["attention"]["decoder"]["strategy"] == "direct"
