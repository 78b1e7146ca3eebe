"""The code behind the names that the table of families, planner/spec/hf_families.py, gives to towers."""

from dataclasses import replace
from functools import partial

from runtime.adapters.hf.multimodal.audio import blank_clip, pack_chunks, pack_clips
from runtime.adapters.hf.multimodal.fixed_vit import blank_image, pack_gemma3, pack_idefics3, pack_llava
from runtime.adapters.hf.multimodal.qwen_vit import GRIDS, PLACEHOLDERS, blank_patches, pack_patches
from runtime.adapters.hf.multimodal.towers import Tower

_GEMMA3 = Tower(
    "vision", "vision_tower", "encoder.layers.*", {"image_token_id": "pixel_values"}, (), pack_gemma3, blank_image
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
TOWERS = {
    "clips": _CLIPS,
    "chunks": replace(_CLIPS, pack=pack_chunks),
    "patches": Tower("vision", "visual", "blocks.*", PLACEHOLDERS, tuple(GRIDS.values()), pack_patches, blank_patches),
    "gemma3": _GEMMA3,
    "llava": replace(_GEMMA3, others=("vision_feature_layer", "vision_feature_select_strategy"), pack=pack_llava),
    "idefics3": replace(
        _GEMMA3,
        module="vision_model",
        others=("pixel_attention_mask",),
        pack=pack_idefics3,
        blank=partial(blank_image, rows=(1, 1)),
    ),
}
