"""Readers of what the config.json of a multimodal model says about the towers that feed its decoder."""

from collections import ChainMap
from collections.abc import Callable

from planner.spec.hf_text import Config, Entry, Sections, encoder_layers

# From the whole config and the decoder's width to a tower's sections. A tower that has none runs whole.
TowerReader = Callable[[Config, int], Sections]


def _part(config: Config, key: str, **defaults: object) -> Config:
    return ChainMap({name: value for name, value in (config.get(key) or {}).items() if value is not None}, defaults)


def _tower(sequence: str, layer_types: dict[str, Entry], *, width: int, merge: int, levels: int = 1) -> Sections:
    feeds = {"sequence": "text", "merge": merge, "width": width, "levels": levels}
    return {"sequences": {sequence: {"feeds": feeds}}, "attention": layer_types}


def _image_tower(module: str, vision: Config, *, width: int, merge: int) -> Sections:
    count, heads = vision["num_hidden_layers"], vision["num_attention_heads"]
    modules = f"model.{module}.encoder.layers.*.self_attn"
    layer_type = encoder_layers(modules, "vision", count, heads, vision["hidden_size"] // heads)
    return _tower("vision", {"vision": layer_type}, width=width, merge=merge)


_BASE_VIT = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768}


def read_llava(config: Config, width: int) -> Sections:
    if _part(config, "vision_config").get("model_type") not in (None, "clip_vision_model", "siglip_vision_model"):
        return {}
    return _image_tower("vision_tower", _part(config, "vision_config", **_BASE_VIT), width=width, merge=1)


def read_gemma3(config: Config, width: int) -> Sections:
    other_tower = _part(config, "vision_config").get("model_type") not in (None, "siglip_vision_model")
    if other_tower or _part(config, "text_config").get("use_bidirectional_attention"):
        return {}
    vision = _part(config, "vision_config", **_BASE_VIT, image_size=224, patch_size=16)
    side = vision["image_size"] // vision["patch_size"] // int((config.get("mm_tokens_per_image") or 256) ** 0.5)
    return _image_tower("vision_tower", vision, width=width, merge=max(side, 1) ** 2)


def read_idefics3(config: Config, width: int) -> Sections:
    vision = _part(config, "vision_config", num_hidden_layers=12, num_attention_heads=16, hidden_size=1152)
    return _image_tower("vision_model", vision, width=width, merge=config.get("scale_factor", 2) ** 2)


def read_qwen_vision(**defaults: object) -> TowerReader:
    """Its layers are `vision`, and `vision_window` where they see one window of an image."""

    def read(config: Config, width: int) -> Sections:
        vision = _part(config, "vision_config", num_heads=16, spatial_merge_size=2, **defaults)
        heads, side, blocks = vision["num_heads"], vision["spatial_merge_size"], range(vision["depth"])
        head_dim = vision["embed_dim" if "embed_dim" in defaults else "hidden_size"] // heads
        whole = vision["fullatt_block_indexes"] if "window_size" in defaults else blocks
        layer_types = {}
        for name, windowed in (("vision", False), ("vision_window", True)):
            own = [f"model.visual.blocks.{block}.attn" for block in blocks if (block not in whole) == windowed]
            if own:
                layer_types[name] = encoder_layers("model.visual.blocks.*.attn", "vision", len(own), heads, head_dim)
                layer_types[name] |= {"modules": own} if len(own) < len(blocks) else {}
            if own and windowed:
                layer_types[name]["chunk"] = (vision["window_size"] // side // vision["patch_size"] * side) ** 2
        levels = 1 + len(vision.get("deepstack_visual_indexes", ()))
        tensors = {"pixel_values": {"dims": ["vision", "channel"]}}
        return _tower("vision", layer_types, width=width, merge=side**2, levels=levels) | {"tensors": tensors}

    return read


def read_qwen_audio(**defaults: object) -> TowerReader:
    def read(config: Config, width: int) -> Sections:
        audio = _part(config, "audio_config", encoder_layers=32, encoder_attention_heads=20, d_model=1280, **defaults)
        heads, modules = audio["encoder_attention_heads"], "model.audio_tower.layers.*.self_attn"
        layer_type = encoder_layers(modules, "audio", audio["encoder_layers"], heads, audio["d_model"] // heads)
        layer_type["chunk"] = audio["n_window"] if "n_window" in defaults else None
        return _tower("audio", {"audio": layer_type}, width=width, merge=2)

    return read
