"""How each multimodal family is split. planner/spec/hf_multimodal.py reads the attention from its config."""

from dataclasses import replace
from functools import partial

from runtime.adapters.common.batch_metadata import PACKING_KWARGS
from runtime.adapters.hf.family_schema import Backbone, Family
from runtime.adapters.hf.heads import TokenHead, projection
from runtime.adapters.hf.multimodal.audio import blank_clip, pack_chunks, pack_clips
from runtime.adapters.hf.multimodal.fixed_vit import blank_image, pack_gemma3, pack_idefics3, pack_llava
from runtime.adapters.hf.multimodal.qwen_vit import GRIDS, PLACEHOLDERS, blank_patches, pack_patches
from runtime.adapters.hf.multimodal.tower_schema import Media, Tower


def _family(media: Media, decoder: str = "language_model", *, skips_padding: bool = False) -> Family:
    arguments = ("input_ids", "inputs_embeds", "position_ids", *PACKING_KWARGS)
    head = TokenHead(shifts=True, vocabulary=projection, skips_padding=skips_padding)
    stack = Backbone(module=decoder, splits=("inputs",), arguments=arguments)
    return Family({"ForConditionalGeneration": head}, (stack,), media=media)


_PATCHES = Tower("vision", "visual", "blocks.*", PLACEHOLDERS, tuple(GRIDS.values()), pack_patches, blank_patches)
_GEMMA3 = Tower(
    "vision", "vision_tower", "encoder.layers.*", {"image_token_id": "pixel_values"}, (), pack_gemma3, blank_image
)
_LLAVA = replace(_GEMMA3, others=("vision_feature_layer", "vision_feature_select_strategy"), pack=pack_llava)
_IDEFICS3 = replace(
    _GEMMA3,
    module="vision_model",
    others=("pixel_attention_mask",),
    pack=pack_idefics3,
    blank=partial(blank_image, rows=(1, 1)),
)
_CLIPS = Tower(
    "audio",
    "audio_tower",
    "layers.*",
    {"audio_token_id": "input_features"},
    ("feature_attention_mask",),
    pack_clips,
    blank_clip,
)

MULTIMODAL: dict[str, Family] = {
    **dict.fromkeys(("qwen2_vl", "qwen3_vl"), _family(Media((_PATCHES,), rotary=("mm_token_type_ids",)))),
    "qwen2_5_vl": _family(Media((_PATCHES,), rotary=("mm_token_type_ids", "second_per_grid_ts"))),
    "llava": _family(Media((_LLAVA,))),
    "gemma3": _family(Media((_GEMMA3,), blocks="token_type_ids")),
    **dict.fromkeys(("idefics3", "smolvlm"), _family(Media((_IDEFICS3,)), "text_model")),
    "qwen2_audio": _family(Media((_CLIPS,)), skips_padding=True),
    "qwen2_5_omni_thinker": _family(
        Media((replace(_CLIPS, pack=pack_chunks), _PATCHES), rotary=("use_audio_in_video", "video_second_per_grid"))
    ),
}
