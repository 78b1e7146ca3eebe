"""`planner explain` reads each family from a config.json as the hub holds it, with the keys that it leaves out."""

import json

import pytest

import planner
from planner.plan import compiled_of


def sizes(layers, heads, hidden, kv_heads=None, **others):
    config = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return config | ({"num_key_value_heads": kv_heads} if kv_heads else {}) | others


QWEN3_5 = sizes(32, 16, 4096, 4, full_attention_interval=4)
WHISPER = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 2}
WHISPER |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6}
# For each layer type: layers, heads, KV heads, head dim, value dim, mask and window.
CASES = {
    "mixtral": (sizes(32, 32, 4096, 8, sliding_window=None), {"decoder": (32, 32, 8, 128, None, "causal", None)}),
    "gemma2": (
        sizes(26, 8, 2304),
        {"decoder": (13, 8, 4, 256, None, "causal", None), "decoder_window": (13, 8, 4, 256, None, "causal", 4096)},
    ),
    "gemma3_text": (
        sizes(26, 4, 1152, 1, sliding_window=512),
        {"decoder": (4, 4, 1, 256, None, "causal", None), "decoder_window": (22, 4, 1, 256, None, "causal", 512)},
    ),
    "gpt_oss": (
        sizes(24, 64, 2880),
        {"decoder": (12, 64, 8, 64, None, "causal", None), "decoder_window": (12, 64, 8, 64, None, "causal", 128)},
    ),
    "deepseek_v3": (sizes(61, 128, 7168, 128), {"decoder": (61, 128, 128, 192, 128, "causal", None)}),
    "qwen3_next": (sizes(48, 16, 2048), {"decoder": (12, 16, 2, 256, None, "causal", None)}),
    "qwen3_5_text": (QWEN3_5, {"decoder": (8, 16, 4, 256, None, "causal", None)}),
    "qwen3_5": ({"text_config": QWEN3_5}, {"decoder": (8, 16, 4, 256, None, "causal", None)}),
    "qwen3_5_moe": ({"text_config": sizes(40, 16, 2048)}, {"decoder": (10, 16, 2, 256, None, "causal", None)}),
    "lfm2": (sizes(16, 32, 2048, full_attn_idxs=[2, 5, 8]), {"decoder": (3, 32, 8, 64, None, "causal", None)}),
    "bert": (sizes(12, 12, 768), {"encoder": (12, 12, 12, 64, None, "full", None)}),
    "vit": (sizes(12, 12, 768, image_size=224, patch_size=16), {"encoder": (12, 12, 12, 64, None, "full", None)}),
    "t5": (
        {"num_layers": 6, "num_heads": 8, "d_kv": 64},
        {
            name: (6, 8, 8, 64, None, mask, None)
            for name, mask in [("encoder", "full"), ("decoder", "causal"), ("cross", "full")]
        },
    ),
    "whisper": (
        WHISPER,
        {
            "encoder": (4, 6, 6, 64, None, "full", None),
            "decoder": (2, 6, 6, 64, None, "causal", None),
            "cross": (2, 6, 6, 64, None, "full", None),
        },
    ),
}
LENGTHS = {"vit": {"vision": 197}, "t5": {"encoder": 512, "text": 512}, "whisper": {"audio": 1500, "text": 512}}
MIXERS = dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5", "qwen3_5_moe"), "delta_rule") | {"lfm2": "convolution"}


@pytest.mark.parametrize("family", CASES)
def test_a_raw_config_is_planned_and_explained(run, tmp_path, family):
    config, expected = CASES[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **config}))
    status, starter, _ = run("init", "config.json", "--length", "512")
    assert status == 0
    (tmp_path / "a.yaml").write_text(starter)
    compiled = compiled_of(planner.compile(tmp_path / "a.yaml"))
    assert {
        name: (a.layers, a.heads, a.kv_heads, a.head_dim, a.value_dim, a.mask, a.window)
        for name, a in compiled.spec.attention.items()
    } == expected
    assert {name: shape.length for name, shape in compiled.shapes.items()} == LENGTHS.get(family, {"text": 512})
    status, out, _ = run("explain", "a.yaml")
    assert status == 0
    assert all(name in out for name in expected)
    assert (f"Mixer {MIXERS.get(family, '')}" in out) == (family in MIXERS)


def test_a_typed_gather_and_the_models_mixers_survive_a_saved_plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "lfm2", **CASES["lfm2"][0]}))
    sequences = {"text": {"length": 64, "gather": "model.layers.0.mine"}}
    planner.compile({"model": str(tmp_path), "topology": {"cp": 2}, "sequences": sequences}).save(
        tmp_path / "plan.json"
    )
    loaded = compiled_of(planner.compile(tmp_path / "plan.json"))
    assert loaded.spec.sequences["text"].gather == ("model.layers.0.mine",)
    assert (loaded.spec.mixers["convolution"].layers, loaded.spec.mixers["convolution"].conv_channels) == (13, 2048)
