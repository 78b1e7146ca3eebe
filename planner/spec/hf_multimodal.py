"""What the config.json of a multimodal model says: a decoder, and towers that feed it."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from planner.errors import either
from planner.spec.hf_text import FAMILIES, Config, Decoder, Entry, Sections, encoder_layers

# From the whole config and the decoder's width to a tower's sections.
TowerReader = Callable[[Config, int], Sections]


class UnsplittableError(Exception):
    """Its text continues a sentence that begins with the key `model`."""


@dataclass(frozen=True)
class Multimodal:
    """decoder: the family of `text_config`. open: that config may name another.

    module: the decoder's name in the base model. defaults: for a `text_config` of the usual family.
    """

    decoder: str
    towers: tuple[TowerReader, ...]
    module: str = "language_model"
    open: bool = False
    defaults: Config = field(default_factory=dict)

    def __call__(self, config: Config) -> Sections:
        # Early Qwen configs keep the decoder's keys at the top.
        text = config.get("text_config") or config
        name = _part_type(config, "text_config", self.decoder, _decoders()) if self.open else self.decoder
        decoder = _decoders()[name]
        text = {**(self.defaults if name == self.decoder else {}), **text}
        inside = f"model.{self.module}."
        mixers = decoder.mixers and decoder.mixers.replace("model.", inside)
        sections = replace(decoder, modules=decoder.modules.replace("model.", inside), mixers=mixers)(text)
        for tower in self.towers:
            for section, entries in tower(config, text["hidden_size"]).items():
                sections[section] |= entries
        return sections


def _decoders() -> dict[str, Decoder]:
    return {name: each for name, each in FAMILIES.items() if isinstance(each, Decoder) and name != "gpt2"}


def _part_type(config: Config, key: str, default: str, known: Config) -> str:
    name = str((config.get(key) or {}).get("model_type") or default)
    if name not in known:
        text = f"has a {key} of type {name}, which seqplan cannot split there. It can split {either(sorted(known))}."
        raise UnsplittableError(text)
    return name


def _part(config: Config, key: str, **defaults: object) -> Config:
    return ChainMap({name: value for name, value in (config.get(key) or {}).items() if value is not None}, defaults)


def _tower(sequence: str, kinds: dict[str, Entry], *, width: int, merge: int, levels: int = 1) -> Sections:
    feeds = {"sequence": "text", "merge": merge, "width": width, "levels": levels}
    return {"sequences": {sequence: {"feeds": feeds}}, "attention": kinds}


def _image_tower(module: str, vision: Config, *, width: int, merge: int) -> Sections:
    count, heads = vision["num_hidden_layers"], vision["num_attention_heads"]
    modules = f"model.{module}.encoder.layers.*.self_attn"
    kind = encoder_layers(modules, "vision", count, heads, vision["hidden_size"] // heads)
    return _tower("vision", {"vision": kind}, width=width, merge=merge)


_BASE_VIT = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768}


def _llava(config: Config, width: int) -> Sections:
    _part_type(
        config, "vision_config", "clip_vision_model", dict.fromkeys(("clip_vision_model", "siglip_vision_model"))
    )
    return _image_tower("vision_tower", _part(config, "vision_config", **_BASE_VIT), width=width, merge=1)


def _gemma3(config: Config, width: int) -> Sections:
    _part_type(config, "vision_config", "siglip_vision_model", {"siglip_vision_model": None})
    if _part(config, "text_config").get("use_bidirectional_attention"):
        text = "has both a vision tower and use_bidirectional_attention, which seqplan cannot split. Turn that off."
        raise UnsplittableError(text)
    vision = _part(config, "vision_config", **_BASE_VIT, image_size=224, patch_size=16)
    side = vision["image_size"] // vision["patch_size"] // int((config.get("mm_tokens_per_image") or 256) ** 0.5)
    return _image_tower("vision_tower", vision, width=width, merge=side**2)


def _idefics3(config: Config, width: int) -> Sections:
    vision = _part(config, "vision_config", num_hidden_layers=12, num_attention_heads=16, hidden_size=1152)
    return _image_tower("vision_model", vision, width=width, merge=config.get("scale_factor", 2) ** 2)


def _qwen_vision(**defaults: object) -> TowerReader:
    """Its layers are `vision`, and `vision_window` where they see one window of an image."""

    def read(config: Config, width: int) -> Sections:
        vision = _part(config, "vision_config", num_heads=16, spatial_merge_size=2, **defaults)
        heads, side, blocks = vision["num_heads"], vision["spatial_merge_size"], range(vision["depth"])
        head_dim = vision["embed_dim" if "embed_dim" in defaults else "hidden_size"] // heads
        whole = vision["fullatt_block_indexes"] if "window_size" in defaults else blocks
        kinds = {}
        for name, windowed in (("vision", False), ("vision_window", True)):
            own = [f"model.visual.blocks.{block}.attn" for block in blocks if (block not in whole) == windowed]
            if own:
                kinds[name] = encoder_layers("model.visual.blocks.*.attn", "vision", len(own), heads, head_dim)
                kinds[name] |= {"modules": own} if len(own) < len(blocks) else {}
            if own and windowed:
                kinds[name]["chunk"] = (vision["window_size"] // side // vision["patch_size"] * side) ** 2
        levels = 1 + len(vision.get("deepstack_visual_indexes", ()))
        tensors = {"pixel_values": {"dims": ["vision", "channel"]}}
        return _tower("vision", kinds, width=width, merge=side**2, levels=levels) | {"tensors": tensors}

    return read


def _qwen_audio(**defaults: object) -> TowerReader:
    def read(config: Config, width: int) -> Sections:
        audio = _part(config, "audio_config", encoder_layers=32, encoder_attention_heads=20, d_model=1280, **defaults)
        heads, modules = audio["encoder_attention_heads"], "model.audio_tower.layers.*.self_attn"
        kind = encoder_layers(modules, "audio", audio["encoder_layers"], heads, audio["d_model"] // heads)
        kind["chunk"] = audio["n_window"] if "n_window" in defaults else None
        return _tower("audio", {"audio": kind}, width=width, merge=2)

    return read


_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_GEMMA3_TEXT = {"num_hidden_layers": 26, "num_attention_heads": 8, "hidden_size": 2304}
_WINDOWED = _qwen_vision(
    depth=32, hidden_size=3584, patch_size=14, window_size=112, fullatt_block_indexes=(7, 15, 23, 31)
)
_DEEPSTACK = _qwen_vision(depth=27, hidden_size=1152, deepstack_visual_indexes=(8, 16, 24))
_THINKER = Multimodal("qwen2", (_WINDOWED, _qwen_audio(n_window=100)))
_IDEFICS3 = Multimodal("llama", (_idefics3,), "text_model", open=True, defaults=_7B)

MULTIMODAL: dict[str, Callable[[Config], Sections]] = {
    "qwen2_vl": Multimodal("qwen2", (_qwen_vision(depth=32, embed_dim=1280),)),
    "qwen2_5_vl": Multimodal("qwen2", (_WINDOWED,)),
    "qwen3_vl": Multimodal("qwen3", (_DEEPSTACK,)),
    "llava": Multimodal("llama", (_llava,), open=True, defaults=_7B),
    "gemma3": Multimodal("gemma3_text", (_gemma3,), defaults=_GEMMA3_TEXT),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen2_audio": Multimodal("qwen2", (_qwen_audio(),), open=True, defaults=_7B),
    "qwen2_5_omni_thinker": _THINKER,
    "qwen2_5_omni": lambda config: _THINKER(config["thinker_config"]),
}
