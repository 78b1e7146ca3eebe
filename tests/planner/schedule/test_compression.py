"""The steps of compressed attention."""

from unittest.mock import patch

import pytest

import planner
from planner.binding import mixers
from planner.errors import SpecError, VerificationError
from planner.plan import compiled_of
from planner.schedule import compression
from planner.spec.hf_config import describe
from planner.verify.mixers import check_mixer

LAYER = {"kind": "compressed_attention", "heads": 2, "key_dim": 8, "window": 3, "compress_rate": 4, "compress_width": 8}


def bound(documents, layout="contiguous", cp=2, **changes):
    spec = {"topology": {"cp": cp}, "sequences": {"text": {"layout": layout}}, "mixers": {"csa": LAYER | changes}}
    return compiled_of(planner.compile(spec).bind({"text": documents}))


def test_a_rank_fetches_its_window_the_rest_of_its_groups_and_the_earlier_pooled_tokens():
    """Rank 1 has the tokens from 15 on. The second document's groups end at 9, 13, 17, 21, 25 and 29."""
    halo, window, pooled = (step.transfer for step in mixers.mixer_steps(bound([6, 24]), "csa"))
    assert window.target.table().ranges(1) == [(13, 30)]
    assert halo.target.table().ranges(1) == [(10, 30)]
    assert [pooled.source.table().ranges(rank) for rank in (0, 1)] == [[(0, 3)], [(3, 7)]]
    assert [pooled.target.table().ranges(rank) for rank in (0, 1)] == [[(0, 3)], [(1, 7)]]


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "per_document", "balanced"])
@pytest.mark.parametrize("documents", [[3], [1, 2, 70, 5], [257]])
def test_every_layout_verifies(layout, documents):
    plan = bound(documents, layout, cp=5, window=20)
    check_mixer(plan, "csa")
    assert mixers.mixer_steps(plan, "csa")[-1].transfer.source.table().sizes().sum() == sum(n // 4 for n in documents)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("window_step", lambda pieces, window: compression.window_step(pieces, window - 1), "token of its window"),
        ("groups", lambda *given: compression.groups(*given[:3], 7), "token of a group"),
        ("groups", lambda *given: compression.groups(*given[:2], 2, 16), "not pooled by the rank"),
    ],
)
def test_the_verifier_finds_a_step_that_is_wrong(name, wrong, message):
    with patch.object(mixers, name, wrong), pytest.raises(VerificationError, match=message):
        check_mixer(bound([6, 24]), "csa")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compress_width": 6}, "Use a multiple of 4"),
        ({"top_k": 5}, "index_dim is missing"),
        (
            {"compress_rate": None, "compress_width": None, "top_k": 5, "index_heads": 1, "index_dim": 4},
            "compress_rate",
        ),
    ],
)
def test_sizes_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        bound([8], **changes)


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({}, {128: 3, 4: 1}),
        ({"compress_ratios": [0, 0, 4, 128, 0]}, {None: 2, 4: 1, 128: 1}),
        ({"layer_types": ["compressed_sparse_attention"] * 4, "compress_rate_csa": 2}, {2: 4}),
    ],
)
def test_the_layers_of_a_config_are_read(keys, layers):
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 4, "num_attention_heads": 64, "hidden_size": 4096}
    found = describe(config | keys)
    assert {mixer.compress_rate: mixer.layers for mixer in found.mixers.values()} == layers
    assert not found.attention
