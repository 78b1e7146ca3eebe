"""Read the config.json of a model that no family describes, by the keys that most models use.

The result guides a layout. Figures are printed from it only for the types in model_types.json.
"""

from collections import ChainMap

from planner.spec.hf_text import FULL, MIXER, WINDOW, Config, Decoder, gemma4_full_layers, head_sizes, latent_sizes

_SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "kv_n_heads"),
    "hidden_size": ("d_model", "n_embd", "n_embed", "emb_dim", "dim"),
    "head_dim": ("d_head", "d_kv", "kv_channels", "attention_head_dim", "dim_head"),
    "layer_types": ("layers_block_type",),
}
_ENCODER_CLASSES = ("ForMaskedLM", "ForPreTraining")


def usual_decoder(given: Config) -> Decoder:
    found = {}
    for key, spellings in _SPELLINGS.items():
        if given.get(key) is None and (own := next((own for own in spellings if given.get(own) is not None), None)):
            found[key] = given[own]
    config = ChainMap(found, dict(given))
    latent = all(config.get(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        found["num_key_value_heads"] = 1
    encoder = any(str(name).endswith(_ENCODER_CLASSES) for name in config.get("architectures") or ())
    encoder = (encoder or config.get("is_causal") is False) and not config.get("is_decoder")
    found["is_causal"] = not encoder
    return Decoder(
        modules=None,
        layer_type=_layer_type,
        sizes=latent_sizes if latent else head_sizes,
        adjusted=lambda _: found,
        of_full_layers=gemma4_full_layers if config.get("per_layer_config") else lambda _: {},
        name="encoder" if encoder else "decoder",
    )


def _layer_type(config: Config, layer: int) -> str:
    if period := config.get("attn_layer_period"):
        return FULL if layer % period == config.get("attn_layer_offset", 0) else MIXER
    if "attn_layer_indices" in config:
        return FULL if layer in (config["attn_layer_indices"] or ()) else MIXER
    if listed := (config.get("linear_attn_config") or {}).get("full_attn_layers"):
        return FULL if layer + 1 in listed else MIXER
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return FULL
    period = config.get("sliding_window_pattern") or config.get("global_attn_every_n_layers")
    return FULL if isinstance(period, int) and (layer + 1) % period == 0 else WINDOW
