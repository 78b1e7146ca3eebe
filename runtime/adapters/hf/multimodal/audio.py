"""Qwen's towers over spectrograms. Two convolutions halve the frames, and two tokens then make a feature."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from planner.backend import Ints, Row, expand, ints
from runtime.adapters.hf.inputs import checked, tokens_of_audio
from runtime.adapters.hf.multimodal.towers import Embed, LayerCall, PackedMedia, call_packed, call_with_mask
from runtime.base.patching import Forward, Kwargs
from runtime.wrapper.batch_metadata import check_shape


def pack_clips(base: Any, arguments: Kwargs) -> PackedMedia:
    """Qwen2-Audio pads each clip to one length. No feature depends on the padding's tokens, so they are left out."""
    tower = base.audio_tower
    tokens_of_audio(tower.config, arguments)
    sizes = (_frames(tower, arguments) + 1) // 2

    def embed(arguments: Kwargs, tokens: Tensor) -> tuple[Tensor, LayerCall]:
        clip, place = _located(sizes, tokens)
        which, clip = clip.unique(return_inverse=True)
        x = F.gelu(tower.conv2(F.gelu(tower.conv1(arguments["input_features"][which].to(tower.dtype)))))
        x = x[clip, :, place] + tower.embed_positions(place)
        return F.dropout(x, tower.dropout, tower.training), call_with_mask

    def project(pairs: Tensor) -> object:
        return base.multi_modal_projector(tower.layer_norm(pairs))

    return _in_pairs(len(tower.layers), sizes, embed, project, tower.layerdrop if tower.training else 0.0)


def pack_chunks(base: Any, arguments: Kwargs) -> PackedMedia:
    """Qwen2.5-Omni cuts each clip into chunks, which neither its convolutions nor its attention see beyond."""
    tower, size = base.audio_tower, base.audio_tower.n_window
    frames = _frames(tower, arguments)
    sizes = (frames + 1) // 2

    def embed(arguments: Kwargs, tokens: Tensor) -> tuple[Tensor, LayerCall]:
        clip, place = _located(sizes, tokens)
        chunks, chunk = torch.stack([clip, place // size]).unique(dim=1, return_inverse=True)
        clips, wanted = chunks[0, :, None], chunks[1, :, None] * 2 * size + torch.arange(2 * size, device=clip.device)
        real = (wanted < torch.from_numpy(frames).to(clip.device)[clips])[:, None]
        x = arguments["input_features"][clips, :, wanted * real[:, 0]].transpose(1, 2).to(tower.dtype)
        x = F.gelu(tower.conv2(F.gelu(tower.conv1(x.masked_fill(~real, 0))) * real))[chunk, :, place % size]
        return x + tower.positional_embedding.positional_embedding[place % size].to(x.dtype), call_packed

    return _in_pairs(len(tower.layers), sizes, embed, lambda pairs: tower.proj(tower.ln_post(pairs)))


def blank_clip(base: PreTrainedModel) -> Kwargs:
    audio = base.config.audio_config
    features = torch.ones(1, audio.num_mel_bins, 2 * audio.max_source_positions, device=base.device)
    mask = torch.arange(features.shape[2], device=base.device)[None] < 4
    return {"input_features": features, "feature_attention_mask": mask}


def _in_pairs(layers: int, sizes: Ints, embed: Embed, project: Forward, layerdrop: float = 0.0) -> PackedMedia:
    clip, pair = expand(np.zeros_like(sizes), sizes // 2)
    return PackedMedia(
        Row(tuple(sizes.tolist())),
        (sizes.cumsum() - sizes)[clip] + 2 * pair,
        2,
        {"audio_token_id": len(pair)},
        embed,
        (layers,),
        lambda taps: [project(taps[0].mean(dim=1))],
        layerdrop=layerdrop,
    )


def _frames(tower: PreTrainedModel, arguments: Kwargs) -> Ints:
    """The real frames of each clip."""
    features, mask = checked("input_features", arguments["input_features"], 3), arguments.get("feature_attention_mask")
    if features.shape[1] != tower.config.num_mel_bins:
        raise ValueError(
            f"input_features is {list(features.shape)}. Pass [clips, {tower.config.num_mel_bins}, frames]."
        )
    check_shape("feature_attention_mask", mask, (len(features), features.shape[2]))
    real = np.asarray(arguments["feature_attention_mask"].bool().cpu())
    if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
        raise ValueError("Each row of feature_attention_mask must be 1 for at least one frame, and then 0 to its end.")
    return ints(real.sum(axis=1))


def _located(sizes: Ints, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The clip of each token, and its place there."""
    starts = torch.from_numpy(sizes.cumsum() - sizes).to(tokens.device)
    clip = torch.searchsorted(starts, tokens, right=True) - 1
    return clip, tokens - starts[clip]
