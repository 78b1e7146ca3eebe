"""Read the config.json of a model that no family describes, by the keys that most models use."""

from collections import ChainMap

from planner.spec.hf_mixers import mixer_sizes
from planner.spec.hf_text import CHUNK, FULL, HYBRID, MIXERS, WINDOW, Config, Decoder, head_sizes, latent_sizes

_SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "kv_n_heads"),
    "hidden_size": ("d_model", "n_embd", "n_embed", "emb_dim", "dim"),
    "head_dim": ("d_head", "d_kv", "kv_channels", "attention_head_dim"),
    "layer_types": ("layers_block_type",),
}
_ENCODER_CLASSES = ("ForMaskedLM", "ForPreTraining")


def assumed_decoder(given: Config) -> tuple[Decoder, list[str]]:
    """A reader for this config, and a sentence for each thing that it assumes."""
    names = {}
    for key, spellings in _SPELLINGS.items():
        if given.get(key) is None and (own := next((own for own in spellings if given.get(own) is not None), None)):
            names[key] = own
    found = {key: given[own] for key, own in names.items()}
    config, notes = ChainMap(found, dict(given)), [f"Read {own} as {key}." for key, own in names.items()]
    latent = all(config.get(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    if latent:
        notes.append("Assumed latent attention, whose keys and values are expanded to all heads.")
    if not latent and not config.get("num_key_value_heads"):
        found["num_key_value_heads"] = 1 if config.get("multi_query") else None
        notes.append(f"Assumed {'one KV head' if config.get('multi_query') else 'a KV head for each query head'}.")
    if not latent and not config.get("head_dim"):
        notes.append("Assumed that the heads divide the hidden size evenly.")
    encoder = any(str(name).endswith(_ENCODER_CLASSES) for name in config.get("architectures") or ())
    encoder = config.get("is_causal") is False or (encoder and not config.get("is_decoder"))
    found["is_causal"] = not encoder
    windowed = bool(config.get("sliding_window")) and config.get("use_sliding_window") is not False
    if listed := config.get("layer_types"):
        others = sorted({str(own) for own in listed} - {FULL, WINDOW, CHUNK, *MIXERS, HYBRID, "mlp", "moe"})
        notes += [f"Counted the layers of type {own} as full attention." for own in others]
        notes += [f"Left out the layers of type {own}." for own in MIXERS if own in listed and not mixer_sizes(config)]
    elif mixer_sizes(config):
        notes.append("Assumed attention and a recurrence or a convolution in every layer.")
    mask = "two-sided" if encoder else "causal"
    every = "" if listed else f", with a window of {config.get('sliding_window')}" * windowed + " in every layer"
    notes.append(f"Assumed {mask} attention{every}. runtime.apply follows what the model really does.")
    decoder = Decoder(
        modules=None,
        layer_type=lambda *_: WINDOW if windowed else FULL,
        sizes=latent_sizes if latent else head_sizes,
        adjusted=lambda _: found,
        name="encoder" if encoder else "decoder",
    )
    return decoder, notes
