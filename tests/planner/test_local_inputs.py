"""`inputs: local` in the planner: the placement, its proof, `explain` and `fit`."""

import json
from collections import Counter
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import planner
from benchmarks.local_inputs.counts import Figures, batches_of, figures
from planner.cost.counts import LayerStats, imbalance
from planner.errors import SpecError, VerificationError
from planner.ir.ranges import RangeTable
from planner.ir.steps import Transfer
from planner.job.estimate import Job
from planner.layouts.near_home import place
from planner.layouts.unplaced import Document
from planner.plan import compiled_of
from planner.spec.hardware import read_preset
from planner.spec.lengths_file import read_document_lengths
from planner.verify import verify, verify_passes
from tests.support.configs import LLAMA_8B
from tests.support.plans import explained

LAYER = {"heads": 32, "kv_heads": 8, "head_dim": 128, "layers": 32}


def local(batches, layer=LAYER, **topology):
    spec = {"inputs": "local", "topology": {"cp": len(batches), **topology}, "attention": {"decoder": layer}}
    return planner.compile(spec).bind({"text": batches})


def moves(plan):
    return explained(plan)["sequences"]["text"]["moves"]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 9) | st.integers(1, 70_000), min_size=1, max_size=6), min_size=2, max_size=9),
    st.sampled_from([{}, {"window": 500}, {"window": 30_000}, {"mask": "full"}, {"latent_dim": 512, "rope_dim": 64}]),
    st.integers(1, 4),
    st.sampled_from([None, 3000]),
)
def test_any_batches_give_a_verified_plan(batches, keys, ranks_per_node, buffer_tokens):
    layer = LAYER | keys | ({"kv_heads": 32} if "latent_dim" in keys else {})
    verify(compiled_of(local(batches, layer, ranks_per_node=ranks_per_node, buffer_tokens=buffer_tokens)))


def test_the_verifier_finds_a_token_that_gets_lost():
    bound = compiled_of(local([[7000], [1000]]))
    lossy = RangeTable.from_lists([[(0, 4000)], [(4001, 8000)]])
    with pytest.raises(VerificationError, match="exactly one owner"):
        verify(bound.with_layouts({"text": lossy}))


def test_64_ranks_get_even_work_and_tokens_and_send_few_keys():
    draws = [figures(compiled_of(local(batches_of(seed)))) for seed in range(10)]
    worst, mean = Figures(*np.max(draws, axis=0)), Figures(*np.mean(draws, axis=0))
    assert worst.work <= 1.05
    assert worst.tokens <= 1.10
    assert worst.busiest_sender <= 2.2
    assert mean.busiest_sender <= 2
    assert mean.keys <= 4.0
    assert mean.between_nodes <= 1.5


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(st.integers(200, 3000) | st.integers(200, 500_000), min_size=1), min_size=2, max_size=24))
@example([[14869], [49932], [2], [1], [52684]])
@example([[23633], [18120], [315672, 15804], [1586, 113921], [1380, 455118]])
def test_any_batches_are_evened_out_and_no_token_is_lost(batches):
    ends = pairwise(accumulate(chain(*batches), initial=0))
    documents = [Document(*next(ends), rank, lambda n: n * n) for rank, own in enumerate(batches) for _ in own]
    placed = place(documents, {rank: rank // 4 for rank in range(len(batches))}, token_work := 50_000)
    pieces = sorted((piece.start, piece.stop) for own in placed.values() for piece in own if piece.tokens)
    assert [start for start, _ in pieces] + [documents[-1].stop] == [0] + [stop for _, stop in pieces]
    costs = [sum(piece.work + token_work * piece.tokens for piece in own) for own in placed.values()]
    assert max(costs) <= 1.12 * sum(costs) / len(batches)


@pytest.mark.parametrize("keys", [{"mask": "full"}, {"mask": "prefix_lm"}, {"window": 20_000}], ids=str)
def test_the_work_is_even_under_other_masks(keys):
    spec = {"inputs": "local", "topology": {"cp": 4}, "attention": {"decoder": LAYER | keys}}
    spec["sequences"] = {"text": {"prefix": 40_000} if "prefix_lm" in keys.values() else {}}
    bound = compiled_of(planner.compile(spec).bind({"text": [[60_000], [9000], [4000, 500], [7000]]}))
    assert imbalance(LayerStats.of(bound, "decoder").pairs) <= 1.05


def transfers(plan):
    return [step for step in compiled_of(plan).schedule("decoder").forward.steps if isinstance(step, Transfer)]


@pytest.mark.parametrize("buffer_tokens", [None, 5000])
def test_a_key_crosses_to_a_node_once_and_no_round_passes_the_buffer(buffer_tokens):
    plan = local([[90_000], *[[1000]] * 11], ranks_per_node=4, buffer_tokens=buffer_tokens)
    verify(compiled_of(plan))
    crossings = Counter()
    for step in transfers(plan):
        assert step.target.table().sizes().max() <= (buffer_tokens or 3 * 1.1 * 101_000 / 12)
        messages = step.messages()[0]
        for row in np.flatnonzero(messages.sender // 4 != messages.receiver // 4):
            crossings.update((messages.receiver[row] // 4 * 200_000 + messages.tokens.positions(row)).tolist())
    assert set(crossings.values()) == {1}
    assert "relay 1" in plan.explain(rank=11)


@pytest.mark.parametrize("keys", [{"ranks_per_node": 12}, {"ranks_per_node": 1}], ids=["one node", "a node each"])
def test_keys_come_straight_from_their_owners_where_a_relay_would_spare_nothing(keys):
    assert {step.source.name for step in transfers(local([[90_000], *[[1000]] * 11], **keys))} == {"keys"}


def test_the_verifier_finds_gradients_that_stay_at_a_relay():
    schedule = compiled_of(local([[90_000], *[[1000]] * 11], ranks_per_node=4)).schedule("decoder")
    steps = tuple(step for step in schedule.backward.steps if step.name != "reduce dkv 1 from relays")
    with pytest.raises(VerificationError, match="dk of relayed keys of round 1"):
        verify_passes([replace(schedule.backward, steps=steps)], schedule.mask, 32, 8)


def test_tokens_stay_at_home_unless_a_move_pays():
    assert moves(local([[8000], [8100], [4000, 4400]]))["sent"] == [0, 0, 0]
    assert moves(local([[14], [2]]))["sent"] == [0, 0]
    # The host would need longer to launch the fetches than the device to compute the tokens.
    assert moves(local([[260], [160]]))["sent"] == [0, 0]
    assert moves(local([[28_000], [4000]]))["sent"] == [12_000, 0]
    # Whole documents leave the fullest rank, and a rank that has its share keeps it.
    found = moves(local([[500] * 28, [500] * 16, [500] * 4]))
    assert (found["sent"], found["received"]) == ([6000, 0, 0], [0, 0, 6000])


def test_behind_slow_links_each_node_evens_out_its_own_ranks():
    hardware = read_preset("h100").model_dump(exclude_none=True)
    hardware["between_nodes"] |= {"gb_per_s": 0.01}
    bound = compiled_of(local([[30_000], [1000], [2000], [2000]], hardware=hardware, ranks_per_node=2))
    assert bound.layout("text").sizes().tolist() == pytest.approx([15_500, 15_500, 2000, 2000], rel=0.1)


@pytest.mark.parametrize("hardware", ["h100", "rtx4090"])
@pytest.mark.parametrize("cp", [4, 16])
@pytest.mark.parametrize("seed", range(6))
def test_by_the_full_cost_model_no_step_is_slower_than_at_home(seed, cp, hardware):
    lengths = np.random.default_rng(seed).lognormal(6 + seed / 2, 0.2 + seed % 3 / 2, (cp, 2)).astype(int) + 1
    spec = {"inputs": "local", "config": LLAMA_8B, "topology": {"cp": cp, "hardware": hardware, "ranks_per_node": 4}}
    bound = compiled_of(planner.compile(spec).bind({"text": lengths}))
    homes = np.cumsum([0, *lengths.sum(1)])
    at_home = bound.with_layouts({"text": RangeTable.of(cp, np.arange(cp), homes[:-1], homes[1:])})
    assert Job.of(bound).seconds <= Job.of(at_home).seconds


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"topology": {"cp": 2, "strategy": "ulysses"}}, "topology.strategy has no effect"),
        ({"sequences": {"text": {"layout": "zigzag"}}}, "layout has no effect"),
        ({"sequences": {"text": {"share_prefixes": True}}}, "needs `inputs: shared`"),
        ({"sequences": {"text": {"documents": [[1], [2], [3]]}}}, "each of the 2 CP ranks brings one"),
    ],
)
def test_a_key_that_contradicts_it_is_refused(keys, words):
    with pytest.raises(SpecError, match=words):
        planner.compile({"inputs": "local", "topology": {"cp": 2}} | keys)


def test_a_saved_plan_makes_the_same_moves(tmp_path):
    (plan := local([[7000, 20], [1000]])).save(tmp_path / "plan.json")
    assert explained(planner.compile(tmp_path / "plan.json")) == explained(plan)


@pytest.mark.parametrize(
    "text",
    [
        b"12345\n8192\n7\n",
        b"\xef\xbb\xbf# tokens\r\n12,345\r\n\r\n8k \r\n0\r\n7.0",
        b"[12345,8192,7]",
        b"[\n  12345,\n  8192,\n  7\n]",
        b"12345, 8192, 7",
        b'"12,345"\n"8,192"\n7\n',
        "12345\n8192\n7\n".encode("utf-16"),
    ],
)
def test_a_file_of_lengths_reads_as_people_write_it(tmp_path, text):
    (path := tmp_path / "lengths.txt").write_bytes(text)
    assert read_document_lengths(path) == [12345, 8192, 7]


@pytest.mark.parametrize(
    ("text", "words"),
    [("5\nlong\n", "lengths.txt:2: A length is long"), ("", "has no lengths"), ("5", "cp x batch is 2")],
)
def test_a_bad_file_of_lengths_is_named(run, text, words):
    Path("lengths.txt").write_text(text)
    status, _, errors = run("explain", "small.yaml", "--lengths", "lengths.txt")
    assert status == 2
    assert words in errors


def test_explain_shows_the_moves_of_a_file_of_lengths(run):
    Path("local.yaml").write_text(yaml.safe_dump({"inputs": "local", "config": LLAMA_8B, "topology": {"cp": 2}}))
    Path("lengths.txt").write_text("28000\n4000\n99\n")
    status, out, _ = run("explain", "local.yaml", "--lengths", "lengths.txt", "--html", "p.html", "--dot", "p.dot")
    assert status == 0
    for text in (out, Path("p.html").read_text()):
        assert "The ranks bring 4,000 to 28,000 tokens" in text
        assert "Documents on several ranks: 1. On several nodes: 0." in text
    assert "move text back" in Path("p.dot").read_text()
    assert "  to rank 1: tokens" in run("explain", "local.yaml", "--lengths", "lengths.txt", "--rank", "0")[1]


@pytest.mark.parametrize(
    ("lengths", "options", "kinds"),
    [
        ([2000, 2000, 30_000], (), {"shared", "local"}),
        ([2000, 2000, 30_000], ("--set", "inputs=local"), {"local"}),
        ([200_000], (), {"shared"}),
    ],
)
def test_fit_lists_the_inputs_that_suit_a_file_of_lengths(run, lengths, options, kinds):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(LLAMA_8B))
    Path("lengths.txt").write_text(str(lengths * 16))
    options += ("--devices", "8", "--lengths", "lengths.txt", "--json", "-o", "s.yaml")
    status, out, errors = run("fit", "model", *options)
    assert status == 0, errors
    plans = json.loads(out)["plans"]
    assert {plan["spec"]["inputs"] for plan in plans} == kinds
    assert plans[0]["step_seconds"] == min(plan["step_seconds"] for plan in plans)
    assert all(plan["fits"] for plan in plans)
    assert run("explain", "s.yaml", "--lengths", "lengths.txt")[0] == 0
