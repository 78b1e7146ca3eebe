"""Read the sizes of a model's convolutions, recurrences and sparse or compressed attention from its config.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]
Entry = dict[str, Any]

_WINDOWED, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"


def mixer_sizes(config: Config) -> Entry | None:
    """The spec's entry for the layers that mix tokens without attention, or None where the keys are not known."""
    if heads := config.get("linear_num_value_heads"):
        key_dim, value_dim = config["linear_key_head_dim"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * key_dim + heads * value_dim
        return _entry("delta_rule", config["linear_conv_kernel_dim"], channels, heads, key_dim, value_dim)
    kimi = config.get("linear_attn_config") or {}
    if heads := config.get("linear_num_heads") or kimi.get("num_heads"):
        dim = config.get("linear_head_dim") or kimi["head_dim"]
        width = config.get("linear_conv_kernel_dim") or kimi["short_conv_kernel_size"]
        return _entry("delta_rule", width, 3 * heads * dim, heads, dim, dim)
    if state := _first(config, "ssm_state_size", "mamba_d_state", "state_size"):
        return _state_space(config, state)
    if width := config.get("conv_L_cache"):
        return _entry("convolution", width, config["hidden_size"])
    return None


def _state_space(config: Config, state: int) -> Entry:
    width = _first(config, "conv_kernel", "mamba_d_conv") or 4
    inner = config.get("mamba_d_ssm") or (_first(config, "mamba_expand", "expand") or 2) * config["hidden_size"]
    if not (heads := _first(config, "mamba_num_heads", "mamba_n_heads", "num_heads")):
        inner = config.get("intermediate_size", inner) if "state_size" in config else inner
        return _entry("mamba", width, inner, inner, state)
    dim = config.get("mamba_head_dim") or inner // heads
    groups = _first(config, "n_groups", "mamba_n_groups") or 1
    return _entry("mamba2", width, heads * dim + 2 * groups * state, heads, state, dim)


def sparse_sizes(config: Config) -> dict[str, Entry]:
    """The entries for sparse attention: the layers with an indexer, and those that take an earlier layer's choice."""
    sizes = {"kind": "sparse_attention", "heads": config["num_attention_heads"], "top_k": config["index_topk"]}
    sizes |= {"latent_dim": config["kv_lora_rank"], "rope_dim": config["qk_rope_head_dim"], "sequence": "text"}
    indexer = {"index_heads": config["index_n_heads"], "index_dim": config["index_head_dim"]}
    shared = list(config.get("indexer_types") or ()).count("shared")
    entries = {"sparse": sizes | indexer | {"layers": config["num_hidden_layers"] - shared}}
    return entries | ({"sparse_shared": sizes | {"layers": shared}} if shared else {})


def compressed_sizes(config: Config) -> dict[str, Entry]:
    """The entries for DeepSeek-V4's three kinds of layer. Released configs list them by their rates."""
    count, by_rate = config["num_hidden_layers"], {0: _WINDOWED, 4: _SPARSE, 128: _HEAVY}
    usual = [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in range(count)]
    types = config.get("layer_types") or [by_rate[rate] for rate in config.get("compress_ratios") or ()] or usual
    rates = {_SPARSE: 4, _HEAVY: 128, **(config.get("compress_rates") or {})}
    light, heavy = config.get("compress_rate_csa") or rates[_SPARSE], config.get("compress_rate_hca") or rates[_HEAVY]
    indexer = {"top_k": config["index_topk"], "index_heads": config["index_n_heads"]}
    indexer["index_dim"] = config["index_head_dim"]
    kinds = {
        _WINDOWED: ("window", {}),
        _SPARSE: ("compressed_sparse", {"compress_rate": light, "compress_width": 2 * light, **indexer}),
        _HEAVY: ("heavily_compressed", {"compress_rate": heavy, "compress_width": heavy}),
    }
    shared = {"kind": "compressed_attention", "sequence": "text", "window": config["sliding_window"]}
    shared |= {"heads": config["num_attention_heads"], "key_dim": config["head_dim"]}
    layers = Counter(types[:count])
    return {kinds[kind][0]: shared | kinds[kind][1] | {"layers": layers[kind]} for kind in layers}


def _entry(kind: str, width: int, channels: int, *state: int) -> Entry:
    sizes = dict(zip(("heads", "key_dim", "value_dim"), state, strict=False))
    return {"kind": kind, "sequence": "text", "conv_width": width, "conv_channels": channels, **sizes}


def _first(config: Config, *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)
