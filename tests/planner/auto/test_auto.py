import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from planner.auto.search import Search
from planner.cost.prediction import predict
from planner.plan import compiled_of
from planner.verify import verify
from tests.support.machines import machine
from tests.support.plans import explained

LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
PACK = [9000, 300, 15000, 2200, 4100, 40, 2128]


def spec(cp=4, text=None, layer=None, **topology):
    return {
        "topology": {"cp": cp, **topology},
        "sequences": {"text": text or {}},
        "attention": {"decoder": LLAMA if layer is None else layer},
    }


def chosen(plan):
    settled = compiled_of(plan if isinstance(plan, planner.Plan) else planner.compile(plan)).spec
    text = settled.sequences["text"]
    return text.layout, text.ulysses, *(layer.strategy for layer in settled.attention.values())


def imbalance(amounts):
    return max(amounts) / np.mean(amounts)


@pytest.mark.parametrize("hardware", ["h100", "ascend-910b", "cpu"])
@pytest.mark.parametrize(
    ("text", "layer"),
    [
        ({"length": 32768}, LLAMA),
        ({"documents": PACK}, LLAMA),
        ({"documents": PACK}, {"heads": 9, "kv_heads": 3, "head_dim": 64}),
        ({"length": 32768}, LLAMA | {"window": 512}),
    ],
)
def test_auto_is_predicted_to_match_the_best_of_all_forced_plans(hardware, text, layer):
    def seconds(strategy, degree=None, layout="auto"):
        plan = planner.compile(
            spec(4, text | {"layout": layout}, layer, hardware=hardware, strategy=strategy, ulysses=degree)
        )
        return predict(compiled_of(plan), "decoder").seconds

    ways = [("ulysses", 4), ("ring", 1), ("hybrid", 2), ("direct", 1), ("direct", 2), ("allgather", 1)]
    best = min(seconds(*way, layout) for way in ways for layout in ("contiguous", "zigzag", "balanced"))
    assert seconds("auto") <= 1.03 * best


def test_the_hardware_changes_the_choice():
    def degree(between):
        links = {"between_nodes": {"gb_per_s": between, "latency_us": 0}}
        hardware = machine(300, 300, step_us=300, ranks_per_node=4, **links)
        return compiled_of(planner.compile(spec(16, {"length": 65536}, hardware=hardware))).degree("decoder")

    assert degree(5) <= 4 < degree(300)


def test_each_kind_of_layer_gets_its_own_strategy():
    kinds = {"wide": LLAMA | {"kv_heads": 32}, "narrow": LLAMA | {"window": 128}}
    plan = planner.compile(spec(8, {"length": 16384}, hardware=machine(300, 20)) | {"attention": kinds})
    verify(compiled_of(plan))
    assert compiled_of(plan).degree("wide") > compiled_of(plan).degree("narrow") == 1


@pytest.mark.parametrize(
    ("topology", "text", "allowed"),
    [
        ({"strategy": "allgather"}, {}, lambda layout, degree, strategy: (degree, strategy) == (1, "allgather")),
        ({"strategy": "hybrid"}, {}, lambda layout, degree, strategy: degree in (2, 4) and strategy == "hybrid"),
        ({"ulysses": 2}, {}, lambda layout, degree, strategy: degree == 2 and strategy not in ("ring", "ulysses")),
        ({"inner_ring": 4}, {}, lambda layout, degree, strategy: degree <= 2 and strategy in ("ring", "hybrid")),
        ({"buffer_tokens": 4096}, {}, lambda layout, degree, strategy: strategy == "direct"),
        ({}, {"layout": "per_document"}, lambda layout, degree, strategy: layout == "per_document"),
    ],
)
def test_what_the_spec_fixes_stays(topology, text, allowed):
    assert allowed(*chosen(spec(8, {"documents": PACK} | text, **topology)))


def test_lengths_in_the_spec_settle_auto_and_bind_redoes_only_the_placement(monkeypatch):
    plan = planner.compile(spec(4, {"documents": PACK}))
    monkeypatch.setattr(Search, "run", None)
    for lengths in (40, 1 << 20, [5000, 7]):
        assert chosen(plan.bind({"text": lengths})) == chosen(plan)


def test_a_batch_gets_the_same_plan_whatever_was_bound_before():
    batches = [12, 3000, 4096, PACK, PACK[::-1], [500] * 60, [30000, 100], 1 << 18]
    one, other = planner.compile(spec()), planner.compile(spec())
    forwards = [explained(one.bind({"text": batch})) for batch in batches]
    assert forwards == [explained(other.bind({"text": batch})) for batch in batches[::-1]][::-1]
    assert len({chosen(one.bind({"text": batch})) for batch in batches}) > 1


def test_a_size_class_is_searched_once(monkeypatch):
    plan, runs, original = planner.compile(spec()), [], Search.run
    monkeypatch.setattr(Search, "run", lambda self: runs.append(1) or original(self))
    for shift in range(20):
        plan.bind({"text": [PACK[0] - 100 * shift, *PACK[1:]]})
    assert len(runs) == 1


@pytest.mark.parametrize("text", [{}, {"documents": [8192] * 4}], ids=["open", "even by luck"])
def test_later_packs_stay_balanced(text):
    plan = planner.compile(spec(4, text, {"heads": 3, "head_dim": 64}))
    assert imbalance(explained(plan.bind({"text": PACK}))["attention"]["decoder"]["pairs"]) < 1.05


@pytest.mark.parametrize("lengths", [24, 61, 600, 2000, [40, 21], [2] * 50, [700, 90, 410]])
def test_short_sequences_are_still_split_evenly(lengths):
    found = explained(planner.compile(spec(3, layer={"heads": 4, "head_dim": 16})).bind({"text": lengths}))
    tokens = [sum(b - a for a, b in own) for own in found["sequences"]["text"]["ranges"]]
    assert max(tokens) <= 1.05 * np.mean(tokens) + 2
    assert imbalance(found["attention"]["decoder"]["pairs"]) < 1.15


def test_open_heads_get_no_exchange_that_might_leave_a_rank_idle():
    layout, degree, strategy = chosen(spec(8, {"length": 65536}, {}))
    assert (layout, degree) == ("zigzag", 1)
    assert strategy != "ulysses"


def test_a_general_mask_is_balanced():
    mask = np.tri(1024, dtype=bool) & (np.arange(1024)[:, None] > 600) | np.eye(1024, dtype=bool)
    plan = planner.compile(spec(4, layer={"heads": 3, "head_dim": 64, "mask": "general"}))
    bound = plan.bind({"text": 1024}, masks={"decoder": mask})
    verify(compiled_of(bound))
    assert imbalance(explained(bound)["attention"]["decoder"]["pairs"]) < 1.2


@pytest.mark.sweep
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    cp=st.sampled_from([2, 3, 4, 6]),
    documents=st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=5),
    mask=st.sampled_from(["causal", "full", "prefix_lm"]),
    spare=st.sampled_from([0, 500]),
    hardware=st.sampled_from([None, "cpu"]),
    both_ways=st.booleans(),
)
def test_any_encoder_and_decoder_get_a_plan_that_verifies(cp, documents, mask, spare, hardware, both_ways):
    sizes, (text, source) = {"heads": 6, "kv_heads": 2, "head_dim": 32}, map(list, zip(*documents, strict=True))
    attention = {
        "decoder": sizes | {"sequence": "text", "mask": mask},
        "cross": sizes | {"sequence": "text", "kv_sequence": "source"},
        "encoder": sizes | {"sequence": "source", "kv_sequence": "text" if both_ways else None, "mask": "full"},
    }
    sequences = {"text": {"prefix": 9} if mask == "prefix_lm" else {}, "source": {}}
    plan = planner.compile(spec(cp, hardware=hardware) | {"sequences": sequences, "attention": attention})
    padded = {"documents": source, "length": sum(source) + spare, "padding": "right"}
    verify(compiled_of(plan.bind({"text": text, "source": padded})))


def test_a_memory_limit_buys_memory_with_time():
    def found(**limit):
        layer = {"heads": 7, "kv_heads": 1, "head_dim": 128}
        plan = planner.compile(spec(8, {"length": 65536}, layer, hardware="h100", **limit))
        return predict(compiled_of(plan), "decoder"), plan.explain()

    roomy, _ = found(memory_limit="60GiB")
    tight, text = found(memory_limit=int(0.9 * roomy.memory.max()))
    assert tight.memory.max() <= 0.9 * roomy.memory.max()
    assert tight.seconds > roomy.seconds
    assert "set aside: over the memory limit" in text


@pytest.mark.parametrize("strategy", ["auto", "ring"])
@pytest.mark.parametrize("length", [64, 65536])
def test_a_limit_that_nothing_meets_is_an_error_with_its_line(tmp_path, strategy, length):
    path = tmp_path / "spec.yaml"
    path.write_text(
        f"topology:\n  cp: 4\n  memory_limit: 1KiB\n  strategy: {strategy}\n"
        f"sequences: {{text: {{length: {length}, layout: zigzag}}}}\nattention: {{decoder: {LLAMA}}}"
    )
    with pytest.raises(
        planner.SpecError, match=r"spec.yaml:3: topology.memory_limit is 1,024 bytes.*predicted to need"
    ):
        planner.compile(path)


def test_the_limit_holds_for_later_batches_and_is_exact_at_its_edge():
    forced = {"text": {"length": 4096, "layout": "zigzag"}, "strategy": "ring"}
    need = predict(compiled_of(planner.compile(spec(**forced)).bind({"text": 9000})), "decoder").memory.max()
    plan = planner.compile(spec(**forced, memory_limit=int(need)))
    plan.bind({"text": 9000})
    with pytest.raises(planner.SpecError, match="9,100 tokens of text"):
        plan.bind({"text": 9100})


def test_explain_lists_the_alternatives_and_says_why_the_winner_won():
    plan = planner.compile(spec(4, {"documents": PACK}))
    found, text = explained(plan), plan.explain()
    winner, *others = found["sequences"]["text"]["alternatives"]
    assert (winner["layout"], winner["ulysses"], winner["strategies"]["decoder"]) == chosen(plan)
    assert winner["predicted"]["seconds"] == pytest.approx(found["predicted"]["step_seconds"])
    assert winner["predicted"]["memory_bytes"] == max(found["attention"]["decoder"]["predicted"]["memory_bytes"])
    assert {each["strategies"]["decoder"] for each in [winner, *others]} == {
        "ring",
        "ulysses",
        "hybrid",
        "direct",
        "allgather",
    }
    assert "Predicted on h100 (the default)" in text
    assert found["sequences"]["text"]["why"].split(". ")[0] in text
    assert len(text.splitlines()) <= 60
