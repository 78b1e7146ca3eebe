"""Sequences with their own cp, the balance of a tower, and the steps from a tower to its decoder."""

import json

import numpy as np
import pytest

import planner
from benchmarks import towers
from planner.binding.feature_routing import FeatureRouting, Features
from planner.explain.export import as_dot, as_json
from planner.explain.html import as_html
from planner.plan import compiled_of
from planner.verify import verify

IMAGES = [40, 8, 12, 4, 20, 8]


def spec_of(cp=4, strategy="auto", text=None, **vision):
    feeds = {"sequence": "text", "merge": 4, "width": 10}
    return {
        "dtype": "float32",
        "topology": {"cp": cp},
        "sequences": {"text": text or {"length": 64}, "vision": {"documents": IMAGES, "feeds": feeds, **vision}},
        "attention": {
            "decoder": {"sequence": "text", "heads": 4, "head_dim": 8},
            "vision": {"sequence": "vision", "mask": "full", "heads": 3, "head_dim": 2, "strategy": strategy},
        },
    }


@pytest.mark.parametrize("strategy", ["auto", "ring", "ulysses", "hybrid", "allgather", "direct"])
def test_team_keeps_its_documents_and_its_traffic(strategy):
    for size, layout in ((1, "auto"), (2, "zigzag"), (4, "contiguous"), (4, "per_document"), (4, "balanced")):
        spec = spec_of(8, strategy, layout=layout)
        spec["sequences"]["vision"]["cp"] = size
        compiled = compiled_of(planner.compile(spec))
        verify(compiled)
        image = np.repeat(np.arange(len(IMAGES)), IMAGES)
        teams = {(own, rank // size) for rank in range(8) for own in image[compiled.layout("vision").positions(rank)]}
        assert len(teams) == len(IMAGES)
        for step in compiled.schedule("vision").backward.steps:
            if hasattr(step, "messages"):
                sends = step.messages()[0]
                assert (sends.sender // size == sends.receiver // size).all()


def test_auto_searches_within_a_team():
    spec = spec_of(8, text={"length": 8192}, documents=[4096, 4096, 1024, 1024])
    spec["sequences"]["vision"]["cp"], spec["topology"]["ulysses"] = 2, 4
    plan = planner.compile(spec)
    verify(compiled_of(plan))
    assert "in each of 4 teams of 2 ranks" in plan.explain()


def test_balanced_splits_only_the_large_image():
    sizes = towers.images(0)
    found = {name: towers.figures(sizes, layout) for name, layout in towers.layouts(sizes).items()}
    assert max(found["balanced"][key] for key in ("work", "attention pairs", "tokens")) <= 1.05
    assert found["balanced"]["images split"] == 1
    assert found["whole images by count"]["work"] > 3


def test_feature_is_merged_with_its_first_token_and_goes_to_its_placeholder():
    spec = spec_of(2, text={"length": 8, "layout": "contiguous"}, documents=[12], layout="contiguous")
    # The second feature straddles the tower's ranks, and the last stands in the batch's second row.
    routing = FeatureRouting.of(
        compiled_of(planner.compile(spec)), "vision", Features(np.array([0, 4, 8]), 4, np.array([3, 4, 9]))
    )

    def messages(step):
        sends = step.messages()[0]
        ends = zip(sends.sender.tolist(), sends.receiver.tolist(), strict=True)
        return {pair: sends.tokens.ranges(index) for index, pair in enumerate(ends)}

    assert messages(routing.collect) == {(0, 0): [(0, 6)], (1, 0): [(6, 8)], (1, 1): [(8, 12)]}
    assert messages(routing.deliver) == {(0, 0): [(3, 4)], (0, 1): [(4, 5)], (1, 0): [(9, 10)]}


def test_explain_shows_the_steps_with_their_sizes():
    plan = planner.compile(spec_of(2, text={"length": 4, "layout": "contiguous"}, documents=[12], layout="contiguous"))
    collect, deliver = as_json(compiled_of(plan))["sequences"]["vision"]["feeds"]["steps"]
    assert (collect["rows"], collect["sent_bytes"]) == ([8, 4], [0, 2 * 6 * 4])
    assert (deliver["rows"], deliver["sent_bytes"]) == ([2, 1], [0, 0])
    assert "Features of vision into text: 3 rows of 4 tokens each" in plan.explain()
    assert "to rank 0: tokens 6:8, 48 B" in plan.explain(rank=1)
    for text in (plan.explain(), as_dot(compiled_of(plan)), as_html(compiled_of(plan))):
        assert "collect vision" in text
        assert "deliver vision" in text


def test_shipped_video_spec_verifies_and_is_saved(tmp_path):
    plan = planner.compile("specs/qwen2.5-omni-video.yaml")
    verify(compiled_of(plan))
    plan.save(tmp_path / "plan.json")
    again = compiled_of(planner.compile(tmp_path / "plan.json"))
    assert again.spec.sequences == compiled_of(plan).spec.sequences
    assert again.layout("audio").sizes().tolist() == [1500] * 8


def test_sparse_and_flat_configs_are_read(tmp_path):
    flat = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 28}
    configs = {
        "qwen2_vl": (flat | {"vision_config": {"hidden_size": 1536}}, (12, 80, 4, 1536)),
        "llava": ({"text_config": {"model_type": "llama"}, "vision_config": {}}, (32, 64, 1, 4096)),
    }
    for family, (config, wanted) in configs.items():
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **config}))
        spec = compiled_of(planner.compile({"model": str(tmp_path), "topology": {"cp": 2}})).spec
        feeds = spec.sequences["vision"].feeds
        assert (spec.attention["decoder"].heads, spec.attention["vision"].head_dim, feeds.merge, feeds.width) == wanted
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llava", "vision_config": {"model_type": "pixtral"}})
    )
    # A tower of another type runs whole, and so has no sequence.
    spec = compiled_of(planner.compile({"model": str(tmp_path), "topology": {"cp": 2}})).spec
    assert (list(spec.sequences), list(spec.attention)) == (["text"], ["decoder"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cp": 3}, r"sequences.vision.cp is 3, which does not divide topology.cp \(4\). Use 1, 2 or 4"),
        ({"cp": 2, "ulysses": 4}, r"ulysses is 4, which does not divide sequences.vision.cp \(2\)"),
        ({"feeds": {"sequence": "vision", "width": 1}}, "is vision, which is not a decoder's sequence. Use text"),
        ({"documents": [[4], [4]]}, "a tower packs all rows into one"),
        ({"documents": [400]}, "has 64 tokens, too few for the placeholders of 100 features"),
    ],
)
def test_contradictions_are_named(keys, message):
    spec = spec_of()
    spec["sequences"]["vision"] |= keys
    with pytest.raises(planner.SpecError, match=message):
        planner.compile(spec).explain()


def test_cross_attention_needs_all_ranks():
    spec = spec_of(text={"documents": [4] * len(IMAGES)})
    spec["sequences"]["vision"] = {"documents": IMAGES, "cp": 2}
    spec["attention"]["cross"] = {"sequence": "text", "kv_sequence": "vision"}
    with pytest.raises(planner.SpecError, match=r"attention\.cross joins two sequences over all ranks"):
        planner.compile(spec)
