"""Towers over images of one size: LLaVA's, Gemma 3's and Idefics3's."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from planner.backend import Row
from runtime.adapters.hf.inputs import checked
from runtime.adapters.hf.internals import Config, image_encoder
from runtime.adapters.hf.multimodal.towers import Embed, LayerCall, PackedMedia, call_with_mask
from runtime.base.patching import Kwargs
from runtime.wrapper.batch_metadata import check_shape, runs_of


def pack_llava(base: Any, arguments: Kwargs) -> PackedMedia:
    tower, config = image_encoder(base.vision_tower), base.config
    images, side = _fixed_size(tower.config, arguments)
    size, depth = side**2 + hasattr(tower.embeddings, "class_embedding"), len(tower.encoder.layers)
    chosen = arguments.get("vision_feature_layer", config.vision_feature_layer)
    taps = [chosen] if isinstance(chosen, int) else list(chosen)
    if not all(-depth - 1 <= tap <= depth for tap in taps):
        raise ValueError(f"vision_feature_layer is {chosen}, but the tower has {depth} layers.")
    skip = arguments.get("vision_feature_select_strategy", config.vision_feature_select_strategy) == "default"
    starts = np.arange(images * size).reshape(images, size)[:, int(skip) :].ravel()

    def embed(arguments: Kwargs, which: Tensor) -> Tensor:
        x: Tensor = tower.embeddings(arguments["pixel_values"][which])
        return tower.pre_layrnorm(x) if hasattr(tower, "pre_layrnorm") else x

    return PackedMedia(
        Row((size,) * images),
        starts,
        1,
        {"image_token_id": len(starts)},
        _by_image(embed, torch.arange(size)),
        tuple(tap % (depth + 1) for tap in taps),
        lambda taps: [base.multi_modal_projector(torch.cat(taps, dim=-1))[:, 0]],
    )


def pack_gemma3(base: Any, arguments: Kwargs) -> PackedMedia:
    tower = image_encoder(base.vision_tower)
    images, side = _fixed_size(tower.config, arguments)
    across = isqrt(base.config.mm_tokens_per_image)
    order, kernel = _by_square(side, side // across), side // across

    def project(taps: list[Tensor]) -> list[Tensor]:
        # The projector takes only whole images, so the squares are laid out as such, whichever image they are of.
        x = tower.post_layernorm(taps[0])
        squares = F.pad(x, (0, 0, 0, 0, 0, -len(x) % (side // kernel) ** 2)).view(-1, side**2, x.shape[-1])
        return [base.multi_modal_projector(squares[:, order.argsort()]).flatten(0, 1)[: len(x)]]

    embed = _by_image(lambda arguments, which: tower.embeddings(arguments["pixel_values"][which]), order)
    starts, counts = np.arange(0, images * side**2, kernel**2), {"image_token_id": images * (side // kernel) ** 2}
    return PackedMedia(
        Row((side**2,) * images), starts, kernel**2, counts, embed, (len(tower.encoder.layers),), project
    )


def pack_idefics3(base: Any, arguments: Kwargs) -> PackedMedia | None:
    tower, kernel = base.vision_model, base.config.scale_factor
    pixels, patch = checked("pixel_values", arguments["pixel_values"], 5), tower.config.patch_size
    if pixels.shape[3] // patch != (side := pixels.shape[4] // patch) or pixels.shape[2] != tower.config.num_channels:
        raise ValueError(f"pixel_values is {list(pixels.shape)}. Pass [rows, images, channels, side, side].")
    # Images of zeros fill up the rows that have fewer.
    real = pixels.flatten(0, 1).flatten(1).any(dim=1).nonzero()[:, 0]
    if not len(real):
        return None
    seen = pixels.new_ones(len(real), side, side, dtype=torch.bool)
    if (mask := arguments.get("pixel_attention_mask")) is not None:
        check_shape("pixel_attention_mask", mask, (*pixels.shape[:2], *pixels.shape[3:]))
        seen = mask.flatten(0, 1)[real].unfold(1, patch, patch).unfold(2, patch, patch).sum(dim=(-1, -2)) > 0
    order = _by_square(side, kernel)

    def embed(arguments: Kwargs, which: Tensor) -> Tensor:
        own = arguments["pixel_values"].flatten(0, 1)[real[which]].to(base.dtype)
        x: Tensor = tower.embeddings(pixel_values=own, patch_attention_mask=seen[which])
        return x

    starts = np.arange(0, len(real) * side**2, kernel**2)
    return PackedMedia(
        Row((side**2,) * len(real), unseen=runs_of(~seen.flatten(1).cpu()[:, order].numpy().ravel())),
        starts,
        kernel**2,
        {"image_token_id": len(starts)},
        _by_image(embed, order),
        (len(tower.encoder.layers),),
        # To the connector, each square is an image that makes one feature.
        lambda taps: [base.connector(tower.post_layernorm(taps[0]))[:, 0]],
    )


def blank_image(base: PreTrainedModel, rows: tuple[int, ...] = (1,)) -> Kwargs:
    vision = base.config.vision_config
    size = (*rows, vision.num_channels, vision.image_size, vision.image_size)
    return {"pixel_values": torch.ones(size, device=base.device)}


def _fixed_size(vision: Config, arguments: Kwargs) -> tuple[int, int]:
    """The number of images, and of patches along a side."""
    pixels, size = checked("pixel_values", arguments["pixel_values"], 4), vision.image_size
    if pixels.shape[1:] != (vision.num_channels, size, size):
        raise ValueError(f"pixel_values is {list(pixels.shape)}. Pass [images, {vision.num_channels}, {size}, {size}].")
    return len(pixels), size // vision.patch_size


def _by_square(side: int, kernel: int) -> Tensor:
    """The patches of an image, square after square of those that are merged."""
    if side % kernel:
        raise ValueError(f"An image has {side} patches a side, which cannot be merged in squares of {kernel}.")
    return torch.arange(side**2, device="cpu").view(side // kernel, kernel, -1, kernel).transpose(1, 2).flatten()


def _by_image(embed: Callable[[Kwargs, Tensor], Tensor], order: Tensor) -> Embed:
    """A rank embeds the images of which it holds a token. order: the model's number for each token of an image."""

    def own(arguments: Kwargs, tokens: Tensor) -> tuple[Tensor, LayerCall]:
        which, image = (tokens // len(order)).unique(return_inverse=True)
        return embed(arguments, which)[image, order.to(tokens.device)[tokens % len(order)]], call_with_mask

    return own
