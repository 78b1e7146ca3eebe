"""What a transformers config.json says about a model's sequences, attention and arguments.

A family is one entry of FAMILIES: a function from the config to those sections of a spec.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]
Entry = dict[str, Any]
Sections = dict[str, dict[str, Entry]]

FULL, WINDOW, MIXER = "full_attention", "sliding_attention", "linear_attention"


def _head_sizes(config: Config) -> Entry:
    heads = config["num_attention_heads"]
    return {
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
    }


def _by_token(sequence: str, *names: str) -> dict[str, Entry]:
    return {name: {"dims": ["batch", sequence]} for name in names}


@dataclass(frozen=True)
class Decoder:
    """A decoder-only text model. Its layers are `decoder`, or `decoder` and `decoder_window` where both occur.

    mixers: the modules that mix tokens in the layers that have no attention.
    defaults: what transformers assumes for keys that a config.json leaves out.
    names: the family's own spelling of a key.
    layer_type: FULL, WINDOW or MIXER for a layer, where the config has no `layer_types`.
    adjusted: keys that transformers derives from the others.
    """

    modules: str = "model.layers.*.self_attn"
    mixers: str | None = None
    defaults: Config = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    layer_type: Callable[[Config, int], str] = lambda config, layer: FULL
    sizes: Callable[[Config], Entry] = _head_sizes
    adjusted: Callable[[Config], Entry] = lambda config: {}

    def __call__(self, given: Config) -> Sections:
        renamed = {key: given[own] for key, own in self.names.items() if own in given}
        config = ChainMap(dict(given), renamed, dict(self.defaults))
        config = config.new_child(self.adjusted(config))
        causal = config.get("is_causal") in (True, None)
        shapes = self.sizes(config) | {"sequence": "text", "mask": "causal" if causal else "full"}
        count, listed = config["num_hidden_layers"], config.get("layer_types")
        types = [listed[layer] if listed else self.layer_type(config, layer) for layer in range(count)]
        size = config.get("sliding_window")
        # A two-sided window of transformers leaves the query's own key out of its count.
        size = size + 1 if size and not causal else size
        windows = {
            str(layer): size if own == WINDOW else None
            for layer, own in enumerate(types)
            if own in (FULL, WINDOW) or not self.mixers
        }
        kinds = sorted(set(windows.values()), key=lambda window: window or 0)
        attention = {}
        for name, window in zip(("decoder", "decoder_window"), kinds, strict=False):
            layers = [layer for layer, own in windows.items() if own == window]
            modules = [self.modules.replace("*", layer) for layer in layers] if kinds[1:] else self.modules
            attention[name] = shapes | {"modules": modules, "layers": len(layers), "window": window}
        text = {"gather": self.mixers if len(windows) < count else None}
        tensors = _by_token("text", "input_ids", "labels")
        return {"sequences": {"text": text}, "attention": attention, "tensors": tensors}


def _qwen_layer(config: Config, layer: int) -> str:
    return WINDOW if config.get("use_sliding_window") and layer >= config["max_window_layers"] else FULL


def _full_every(period: int, other: str, key: str = "") -> Callable[[Config, int], str]:
    """The last layer of each period has full attention. key: where a config may give another period."""
    return lambda config, layer: other if (layer + 1) % (config.get(key) or period) else FULL


def _lfm2_layer(config: Config, layer: int) -> str:
    return FULL if config.get("full_attn_idxs") is None or layer in config["full_attn_idxs"] else MIXER


def _gemma3_two_sided(config: Config) -> Entry:
    if not config.get("use_bidirectional_attention"):
        return {}
    return {"is_causal": False, "sliding_window": config["sliding_window"] // 2}


def _latent_sizes(config: Config) -> Entry:
    """Keys and values reach attention expanded to all heads."""
    heads, head_dim = config["num_attention_heads"], config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    return {"heads": heads, "kv_heads": heads, "head_dim": head_dim, "value_dim": config["v_head_dim"]}


def encoder_layers(modules: str, sequence: str, count: int, heads: int, head_dim: int, **others: str) -> Entry:
    sizes = {"layers": count, "heads": heads, "kv_heads": heads, "head_dim": head_dim}
    return {"modules": modules, "sequence": sequence, "mask": "full", **sizes, **others}


def _encoder_sizes(config: Config) -> tuple[int, int, int]:
    sizes = _head_sizes(config)
    return config["num_hidden_layers"], sizes["heads"], sizes["head_dim"]


def _bert(config: Config) -> Sections:
    name, mask = ("decoder", "causal") if config.get("is_decoder") else ("encoder", "full")
    layers = encoder_layers("bert.encoder.layer.*.attention.self", "text", *_encoder_sizes(config), mask=mask)
    return {"sequences": {"text": {}}, "attention": {name: layers}, "tensors": _by_token("text", "input_ids", "labels")}


def pair_of(size: Any) -> tuple[int, int]:
    """A height and a width, which a config may give as one number."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _vit(config: Config) -> Sections:
    image, patch = pair_of(config.get("image_size", 224)), pair_of(config.get("patch_size", 16))
    return {
        "sequences": {"vision": {"length": (image[0] // patch[0]) * (image[1] // patch[1]) + 1}},
        "attention": {"encoder": encoder_layers("vit.layers.*.attention", "vision", *_encoder_sizes(config))},
    }


def _t5(config: Config) -> Sections:
    sizes = config["num_heads"], config["d_kv"]
    encoder = encoder_layers("encoder.block.*.layer.0.SelfAttention", "encoder", config["num_layers"], *sizes)
    tensors = _by_token("encoder", "input_ids")
    if not config.get("is_encoder_decoder", True):
        return {"sequences": {"encoder": {}}, "attention": {"encoder": encoder}, "tensors": tensors}
    decoder = ("text", config.get("num_decoder_layers") or config["num_layers"], *sizes)
    return {
        "sequences": {"encoder": {}, "text": {}},
        "attention": {
            "encoder": encoder,
            "decoder": encoder_layers("decoder.block.*.layer.0.SelfAttention", *decoder, mask="causal"),
            "cross": encoder_layers("decoder.block.*.layer.1.EncDecAttention", *decoder, kv_sequence="encoder"),
        },
        "tensors": tensors | _by_token("text", "decoder_input_ids", "labels"),
    }


def _whisper(config: Config) -> Sections:
    def sizes(part: str) -> tuple[int, int, int]:
        heads = config[f"{part}_attention_heads"]
        return config[f"{part}_layers"], heads, config["d_model"] // heads

    return {
        "sequences": {"audio": {"length": config.get("max_source_positions", 1500)}, "text": {}},
        "attention": {
            "encoder": encoder_layers("model.encoder.layers.*.self_attn", "audio", *sizes("encoder")),
            "decoder": encoder_layers("model.decoder.layers.*.self_attn", "text", *sizes("decoder"), mask="causal"),
            "cross": encoder_layers(
                "model.decoder.layers.*.encoder_attn", "text", *sizes("decoder"), kv_sequence="audio"
            ),
        },
        "tensors": _by_token("text", "decoder_input_ids", "labels"),
    }


def _gated_delta(kv_heads: int) -> Decoder:
    return Decoder(
        mixers="model.layers.*.linear_attn",
        defaults={"num_key_value_heads": kv_heads, "head_dim": 256},
        layer_type=_full_every(4, MIXER, "full_attention_interval"),
    )


_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_GLM = Decoder(defaults={"num_key_value_heads": 2, "head_dim": 128})

FAMILIES: dict[str, Callable[[Config], Sections]] = {
    "llama": Decoder(),
    "mistral": Decoder(defaults={"num_key_value_heads": 8, "sliding_window": 4096}, layer_type=lambda *_: WINDOW),
    "mixtral": Decoder(defaults={"num_key_value_heads": 8}, layer_type=lambda *_: WINDOW),
    "qwen2": Decoder(defaults=_QWEN, layer_type=_qwen_layer),
    "qwen3": Decoder(defaults=_QWEN | {"head_dim": 128}, layer_type=_qwen_layer),
    "glm": _GLM,
    "glm4": _GLM,
    "gpt2": Decoder(
        "transformer.h.*.attn",
        names={"num_attention_heads": "n_head", "hidden_size": "n_embd", "num_hidden_layers": "n_layer"},
    ),
    "gemma2": Decoder(defaults=_GEMMA, layer_type=_full_every(2, WINDOW)),
    "gemma3_text": Decoder(
        defaults=_GEMMA, layer_type=_full_every(6, WINDOW, "sliding_window_pattern"), adjusted=_gemma3_two_sided
    ),
    "gpt_oss": Decoder(
        defaults={"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}, layer_type=_full_every(2, WINDOW)
    ),
    "deepseek_v3": Decoder(
        defaults={"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, sizes=_latent_sizes
    ),
    "qwen3_next": _gated_delta(kv_heads=2),
    "qwen3_5_text": _gated_delta(kv_heads=4),
    "qwen3_5_moe_text": _gated_delta(kv_heads=2),
    "qwen3_5": lambda config: FAMILIES["qwen3_5_text"](config["text_config"]),
    "qwen3_5_moe": lambda config: FAMILIES["qwen3_5_moe_text"](config["text_config"]),
    "lfm2": Decoder(mixers="model.layers.*.conv", defaults={"num_key_value_heads": 8}, layer_type=_lfm2_layer),
    "bert": _bert,
    "vit": _vit,
    "t5": _t5,
    "whisper": _whisper,
}
