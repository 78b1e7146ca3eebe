"""Qwen's towers over images and videos of any size, which come as one row for each patch."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from planner.backend import Row
from runtime.adapters.hf.inputs import checked
from runtime.adapters.hf.internals import patch_positions, patch_rotary_tables, patch_windows
from runtime.adapters.hf.multimodal.towers import LayerCall, PackedMedia, call_packed
from runtime.base.patching import Kwargs

PLACEHOLDERS = {"image_token_id": "pixel_values", "video_token_id": "pixel_values_videos"}
GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


def pack_patches(base: Any, arguments: Kwargs) -> PackedMedia:
    """Each image and each frame is a document. Where the tower has windows, the tokens follow their order."""
    tower, side = base.visual, base.visual.spatial_merge_size
    grids = {name: _grid(tower, arguments, name) for name in GRIDS if name in arguments}
    grid, merge = torch.cat(list(grids.values())), side**2
    documents = tuple((grid[:, 1] * grid[:, 2]).repeat_interleave(grid[:, 0]).tolist())
    slots, windows = np.arange(sum(documents) // merge), ()
    if hasattr(tower, "window_size"):
        index, ends = patch_windows(tower, grid)
        slots, windows = index.cpu().numpy(), tuple(ends.diff().tolist())

    def embed(arguments: Kwargs, tokens: Tensor) -> tuple[Tensor, LayerCall]:
        patches = torch.from_numpy(slots).to(tokens.device)[tokens // merge] * merge + tokens % merge
        pixels, *videos = (arguments[name] for name in grids)
        x = tower.patch_embed((torch.cat([pixels, *videos]) if videos else pixels)[patches].to(tower.dtype))
        if hasattr(tower, "pos_embed"):
            x = x + patch_positions(tower, grid, patches).to(x.dtype)
        tables = patch_rotary_tables(tower, grid, patches, x)
        return x, partial(call_packed, position_embeddings=tables)

    # DeepStack adds the features of some early blocks to the decoder's first layers.
    early = list(getattr(tower, "deepstack_visual_indexes", ()))
    blocks = [block for block in range(len(tower.blocks)) if block in early]
    mergers = [tower.merger, *(tower.deepstack_merger_list[early.index(block)] for block in blocks)]
    return PackedMedia(
        Row(documents, chunks=windows),
        np.arange(len(slots)) * merge,
        merge,
        {key: len(arguments[name]) // merge for key, name in PLACEHOLDERS.items() if name in grids},
        embed,
        (len(tower.blocks), *(block + 1 for block in blocks)),
        lambda taps: [merger(x.flatten(0, 1).contiguous()) for merger, x in zip(mergers, taps, strict=True)],
        slots,
    )


def blank_patches(base: Any) -> Kwargs:
    side = base.visual.spatial_merge_size
    pixels = torch.ones(side**2, _patch_size(base.visual), device=base.device)
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]], device=base.device)}


def _patch_size(tower: PreTrainedModel) -> int:
    return int(tower.config.in_channels * tower.config.temporal_patch_size * tower.config.patch_size**2)


def _grid(tower: Any, arguments: Kwargs, name: str) -> Tensor:
    pixels, grid = checked(name, arguments[name], 2), checked(GRIDS[name], arguments.get(GRIDS[name]), 2)
    side = tower.spatial_merge_size
    if grid.shape[1] != 3 or grid.is_floating_point() or (grid < 1).any() or (grid[:, 1:] % side).any():
        raise ValueError(f"Each row of {GRIDS[name]} must count frames, and a height and a width that {side} divides.")
    if pixels.shape != (size := (int(grid.prod(dim=1).sum()), _patch_size(tower))):
        raise ValueError(f"{name} is {list(pixels.shape)}, but {GRIDS[name]} and the config call for {list(size)}.")
    return grid.to(pixels.device)
