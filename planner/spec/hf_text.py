"""Readers of what a transformers config.json says about a model's sequences, attention and arguments.

hf_families.py says which reader serves which model type.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from planner.spec.hf_mixers import mixer_sizes

Config = Mapping[str, Any]
Entry = dict[str, Any]
Sections = dict[str, dict[str, Entry]]
Reader = Callable[[Config], Sections]

FULL, WINDOW, CHUNK, MIXER = "full_attention", "sliding_attention", "chunked_attention", "linear_attention"
MIXERS = (MIXER, "conv", "mamba", "recurrent")
"""The layer types that mix tokens by a recurrence or a convolution."""
HYBRID = "hybrid"
_NO_MIXING = ("mlp", "moe")


def head_sizes(config: Config) -> Entry:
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
    """A model with one stack of text layers. Its first layer type is `name`, and others add `_window` or `_chunk`.

    modules: its attention modules. shares_names: the modules of its other layers match that pattern too.
    defaults: what transformers assumes for keys that a config.json leaves out.
    names: the family's own spelling of a key.
    layer_type: the type of a layer, where the config has no `layer_types`.
    adjusted: keys that transformers derives from the others. of_full_layers: keys that differ in full attention.
    as_mixers: reads its layers, where all have sparse or compressed attention.
    """

    modules: str | None = "model.layers.*.self_attn"
    shares_names: bool = False
    defaults: Config = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    layer_type: Callable[[Config, int], str] = lambda config, layer: FULL
    sizes: Callable[[Config], Entry] = head_sizes
    adjusted: Callable[[Config], Entry] = lambda config: {}
    of_full_layers: Callable[[Config], Entry] = lambda config: {}
    name: str = "decoder"
    as_mixers: Callable[[Config], dict[str, Entry]] | None = None

    def __call__(self, given: Config) -> Sections:
        renamed = {key: given[own] for key, own in self.names.items() if own in given}
        config = ChainMap(dict(given), renamed, dict(self.defaults))
        config = config.new_child(self.adjusted(config))
        sizes = self.sizes(config)
        full_sizes = self.sizes(config.new_child(self.of_full_layers(config)))
        count, listed = config["num_hidden_layers"], config.get("layer_types")
        types = [listed[layer] if listed else self.layer_type(config, layer) for layer in range(count)]
        causal = config.get("is_causal") in (True, None)
        window = config.get("sliding_window")
        # A two-sided window of transformers leaves the query's own key out of its count.
        limits = {WINDOW: ("window", window + 1 if window and not causal else window)}
        limits[CHUNK] = ("chunk", config.get("attention_chunk_size"))
        groups: dict[tuple[str, int], list[int]] = {}
        for layer, own in enumerate(types):
            if own not in (*MIXERS, *_NO_MIXING):
                key, size = limits.get(own, ("", None))
                groups.setdefault((key, size) if size else ("", 0), []).append(layer)
        attention: dict[str, Entry] = {}
        for (key, size), layers in sorted(groups.items()):
            alone = len(groups) == 1 and not self.shares_names
            entry = (sizes if key else full_sizes) | {"sequence": "text", "mask": "causal" if causal else "full"}
            entry |= {"modules": self.modules if alone else _in_layers(self.modules, layers), "layers": len(layers)}
            attention[f"{self.name}_{key}" if attention else self.name] = entry | ({key: size} if key else {})
        mixer, mixing = mixer_sizes(config), sum(own in MIXERS for own in types)
        # Where no layer is listed as a mixer, each has its Mamba beside its attention.
        is_beside = HYBRID in listed if listed else mixer is not None and mixer["kind"].startswith("mamba")
        mixers = {mixer["kind"]: mixer} if mixer is not None and (mixing or is_beside) else {}
        mixers = {name: entry | {"layers": mixing or count} for name, entry in mixers.items()}
        if self.as_mixers:
            attention, mixers = {}, self.as_mixers(config)
        tensors = _by_token("text", "input_ids", "labels")
        return {"sequences": {"text": {}}, "attention": attention, "mixers": mixers, "tensors": tensors}


def read_without_attention(config: Config) -> Sections:
    mixer = mixer_sizes(config) or {}
    mixers = {mixer["kind"]: mixer | {"layers": config["num_hidden_layers"]}}
    return {"sequences": {"text": {}}, "mixers": mixers, "tensors": _by_token("text", "input_ids", "labels")}


def _in_layers(pattern: str | None, layers: list[int]) -> list[str] | None:
    return None if pattern is None else [pattern.replace("*", str(layer)) for layer in layers]


def qwen_layer(config: Config, layer: int) -> str:
    return WINDOW if config.get("use_sliding_window") and layer >= config["max_window_layers"] else FULL


def full_every(period: int, other: str, key: str = "") -> Callable[[Config, int], str]:
    """The last layer of each period has full attention. key: where a config may give another period."""
    return lambda config, layer: other if (layer + 1) % (config.get(key) or period) else FULL


def lfm2_layer(config: Config, layer: int) -> str:
    return FULL if config.get("full_attn_idxs") is None or layer in config["full_attn_idxs"] else MIXER


def gemma3_two_sided(config: Config) -> Entry:
    if not config.get("use_bidirectional_attention"):
        return {}
    return {"is_causal": False, "sliding_window": config["sliding_window"] // 2}


def gemma4_layers(config: Config) -> Entry:
    """The last always has full attention."""
    usual = map(partial(full_every(6, WINDOW), config), range(config["num_hidden_layers"]))
    found: Entry = {"layer_types": [*list(config.get("layer_types") or usual)[:-1], FULL]}
    if config.get("use_bidirectional_attention") == "all":
        found |= {"is_causal": False, "sliding_window": config["sliding_window"] // 2}
    return found


def gemma4_full_layers(config: Config) -> Entry:
    """A saved config lists them by layer, and a released one under keys of their own."""
    if listed := config.get("per_layer_config"):
        return dict(next(iter(listed.values())))
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return {"head_dim": config.get("global_head_dim", 512)} | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def llama4_layer(config: Config, layer: int) -> str:
    listed = config.get("no_rope_layers")
    has_rope = listed[layer] if listed else (layer + 1) % config.get("no_rope_layer_interval", 4)
    return CHUNK if has_rope else FULL


def smollm3_layer(config: Config, layer: int) -> str:
    return WINDOW if config.get("use_sliding_window") and llama4_layer(config, layer) == FULL else FULL


def nemotron_layers(config: Config) -> Entry:
    letters = {"M": MIXER, "E": "moe", "*": FULL, "-": "mlp"}
    types = config.get("layers_block_type") or [letters[letter] for letter in config["hybrid_override_pattern"]]
    return {"layer_types": types, "num_hidden_layers": len(types)}


def modernbert_layers(config: Config) -> Entry:
    period = config.get("global_attn_every_n_layers", 3)
    types = [WINDOW if layer % period else FULL for layer in range(config["num_hidden_layers"])]
    window = config.get("local_attention", 128) // 2
    return {"is_causal": False, "sliding_window": window, "layer_types": config.get("layer_types") or types}


def latent_sizes(config: Config) -> Entry:
    """Keys and values reach attention expanded to all heads."""
    heads, head_dim = config["num_attention_heads"], config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    return {"heads": heads, "kv_heads": heads, "head_dim": head_dim, "value_dim": config["v_head_dim"]}


def sent_latent_sizes(config: Config) -> Entry:
    """For the families whose latents the runtime sends in place of those."""
    return latent_sizes(config) | {"latent_dim": config["kv_lora_rank"], "rope_dim": config["qk_rope_head_dim"]}


def encoder_layers(modules: str, sequence: str, count: int, heads: int, head_dim: int, **others: str) -> Entry:
    sizes = {"layers": count, "heads": heads, "kv_heads": heads, "head_dim": head_dim}
    return {"modules": modules, "sequence": sequence, "mask": "full", **sizes, **others}


def _encoder_sizes(config: Config) -> tuple[int, int, int]:
    sizes = head_sizes(config)
    return config["num_hidden_layers"], sizes["heads"], sizes["head_dim"]


def read_bert(config: Config) -> Sections:
    name, mask = ("decoder", "causal") if config.get("is_decoder") else ("encoder", "full")
    layers = encoder_layers("bert.encoder.layer.*.attention.self", "text", *_encoder_sizes(config), mask=mask)
    return {"sequences": {"text": {}}, "attention": {name: layers}, "tensors": _by_token("text", "input_ids", "labels")}


def pair_of(size: Any) -> tuple[int, int]:
    """A height and a width, which a config may give as one number."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def read_vit(config: Config) -> Sections:
    image, patch = pair_of(config.get("image_size", 224)), pair_of(config.get("patch_size", 16))
    return {
        "sequences": {"vision": {"length": (image[0] // patch[0]) * (image[1] // patch[1]) + 1}},
        "attention": {"encoder": encoder_layers("vit.layers.*.attention", "vision", *_encoder_sizes(config))},
    }


def read_t5(config: Config) -> Sections:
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


def read_whisper(config: Config) -> Sections:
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
