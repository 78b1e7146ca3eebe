"""Tiny multimodal models, and batches like those of their processors. Nothing here uses seqplan."""

import inspect

import torch
import transformers

from tests.support.models import SIZES, VOCABULARY, token_ids

QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
OMNI = "qwen2_5_omni_thinker"
MULTIMODAL = (*QWENS, "llava", "gemma3", "idefics3", "smolvlm", "qwen2_audio", OMNI)
IMAGE, VIDEO, AUDIO, VISION_START, AUDIO_START = range(VOCABULARY, VOCABULARY + 5)

_TEXT = SIZES | {"vocab_size": VOCABULARY + 5, "hidden_size": 64}
_ROPE = "rope_parameters" if hasattr(transformers, "PreTrainedConfig") else "rope_scaling"
_MROPE = _TEXT | {_ROPE: {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 16, "intermediate_size": 24}
_PATCHES |= {"out_hidden_size": 64}
_WINDOWS = _PATCHES | {"window_size": 8, "fullatt_block_indexes": [1]}
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": 8, "patch_size": 2}
_SOUND = {"num_mel_bins": 5, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "d_model": 16}
_SOUND |= {"max_source_positions": 15}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": VISION_START}
_IDEFICS = {"text_config": _TEXT, "vision_config": _VIT, "image_token_id": IMAGE, "pad_token_id": None}
CONFIGS = {
    "qwen2_vl": _IDS | {"text_config": _MROPE, "vision_config": _PATCHES | {"embed_dim": 16, "hidden_size": 64}},
    "qwen2_5_vl": _IDS | {"text_config": _MROPE, "vision_config": _WINDOWS},
    "qwen3_vl": _IDS
    | {"text_config": _MROPE}
    | {"vision_config": _PATCHES | {"num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1]}},
    "llava": {"text_config": _TEXT, "vision_config": _VIT | {"num_hidden_layers": 3}, "image_token_index": IMAGE},
    # As in the released models, the placeholder is not in the vocabulary.
    "gemma3": {"text_config": _TEXT | {"vocab_size": VOCABULARY, "sliding_window": 3, "sliding_window_pattern": 2}}
    | {"vision_config": _VIT, "mm_tokens_per_image": 4, "image_token_index": IMAGE},
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_audio": {"text_config": _TEXT, "audio_config": _SOUND, "audio_token_index": AUDIO},
    OMNI: {"text_config": _MROPE, "vision_config": _WINDOWS, "audio_config": _SOUND | {"n_window": 4, "output_dim": 64}}
    | {"image_token_index": IMAGE, "video_token_index": VIDEO, "audio_token_index": AUDIO}
    | {"vision_start_token_id": VISION_START, "audio_start_token_id": AUDIO_START},
}
_CLASSES = {"qwen2_audio": "Qwen2AudioForConditionalGeneration", OMNI: "Qwen2_5OmniThinkerForConditionalGeneration"}

_READS_TOKEN_TYPES = "mm_token_type_ids" in inspect.signature(transformers.Qwen2VLModel.forward).parameters


def tiny_multimodal(family, **changes):
    """The weights are large enough for attention to be sharp, and none is 0, as Gemma's projector would be."""
    given = {key: dict(value) if isinstance(value, dict) else value for key, value in CONFIGS[family].items()}
    for key, value in changes.items():
        given[key] = given[key] | value if isinstance(value, dict) else value
    config = transformers.AutoConfig.for_model(family, **given)
    auto = getattr(transformers, _CLASSES.get(family, "AutoModelForImageTextToText"))
    torch.manual_seed(0)
    model = getattr(auto, "from_config", None) or auto._from_config
    model = model(config, attn_implementation="eager").train()
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    return model


def usual_rows(family):
    """Rows of text lengths and of (kind, size): a grid, the frames of a clip, or an image's real width in pixels."""
    if family in QWENS:
        return [[2, ("image", (1, 6, 10)), 3, ("video", (2, 2, 4)), 2], [5, ("image", (1, 4, 2)), 4]]
    if family == OMNI:
        first = [2, ("image", (1, 6, 10)), 1, ("audio", 29), 3]
        return [first, [1, ("audio", 10), 2, ("video", (2, 2, 4)), 1, ("image", (1, 4, 2)), 4]]
    if family == "qwen2_audio":
        return [[2, ("audio", 30), 3, ("audio", 9), 2], [5, ("audio", 22), 4]]
    return [[3, ("image", 8), 1, ("image", 5), 4], [5, ("image", 8), 2]]


def one_large(family):
    size = ("audio", 29) if family == "qwen2_audio" else ("image", (1, 6, 10) if family in (*QWENS, OMNI) else 8)
    return [[4, size, 5]]


def batch_of_rows(family, rows, seed=0, only=None):
    """Padded on the right. only: the rows to keep, which then have the values that they have among the others."""
    texts, media = [], []
    for index, row in enumerate(rows):
        if only is None or index in only:
            generator = torch.Generator().manual_seed(seed + index)
            texts.append(torch.cat([_tokens(family, item, seed + 10 * index + n) for n, item in enumerate(row)]))
            media.append([(*item, _data(*item, generator)) for item in row if not isinstance(item, int)])
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    batch["labels"] = ids.masked_fill((ids == 0) | (ids >= VOCABULARY), -100)
    if family in QWENS and _READS_TOKEN_TYPES:
        batch["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    if family == "gemma3":
        batch["token_type_ids"] = (ids == IMAGE).long()
    return batch | _media_arguments(family, media)


def _tokens(family, item, seed):
    if isinstance(item, int):
        return token_ids(1, item, seed)[0]
    kind, size = item
    if kind == "audio":
        return torch.tensor([AUDIO_START] + [AUDIO] * ((size + 1) // 4) + [3])
    if isinstance(size, int):
        return torch.tensor([IMAGE] * (16 if family == "llava" else 4))
    frame = [IMAGE if kind == "image" else VIDEO] * (size[1] * size[2] // 4)
    # Qwen3-VL's processor puts text between the frames.
    frames = [VISION_START, *frame, 3] * size[0] if family == "qwen3_vl" else [VISION_START, *frame * size[0], 3]
    return torch.tensor(frames)


def _data(kind, size, generator):
    shape = (5, 30) if kind == "audio" else (3, 8, 8) if isinstance(size, int) else (size[0] * size[1] * size[2], 24)
    return torch.randn(shape, generator=generator)


def _media_arguments(family, media):
    found = {}
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos"), ("audio", "input_features")):
        if not (items := [(size, data) for row in media for own, size, data in row if own == kind]):
            continue
        sizes, data = zip(*items, strict=True)
        if kind == "audio":
            found |= {
                name: torch.stack(data),
                "feature_attention_mask": (torch.arange(30) < torch.tensor(sizes)[:, None]).long(),
            }
        elif family in (*QWENS, OMNI):
            found |= {name: torch.cat(data), f"{kind}_grid_thw": torch.tensor(sizes)}
        elif family in ("idefics3", "smolvlm"):
            pixels = torch.zeros(len(media), max(map(len, media)), 3, 8, 8)
            found |= {name: pixels, "pixel_attention_mask": torch.zeros(*pixels.shape[:2], 8, 8, dtype=torch.bool)}
            for row, own in enumerate(media):
                for index, (_, width, image) in enumerate(own):
                    pixels[row, index], found["pixel_attention_mask"][row, index, :, :width] = image, True
        else:
            found[name] = torch.stack(data)
    if family == OMNI and "video_grid_thw" in found:
        found["video_second_per_grid"] = torch.full((len(found["video_grid_thw"]),), 0.2)
    return found
