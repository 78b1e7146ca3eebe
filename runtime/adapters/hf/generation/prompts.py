"""The arguments of a batch of prompts row by row, so that rows can be repeated, and equal ones run once."""

import torch
from torch import Tensor

from runtime.adapters.hf.multimodal.fusion import Fusion
from runtime.base.patching import Kwargs
from runtime.base.trees import tensors_in

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_BY_ROW = ("input_ids", "inputs_embeds", "attention_mask", *TOKEN_TYPES)
# For each kind of data, the arguments with an entry for each image, video or clip. A grid comes first.
_BY_ITEM = {
    "pixel_values": ("image_grid_thw", "pixel_attention_mask"),
    "pixel_values_videos": ("video_grid_thw", "second_per_grid_ts", "video_second_per_grid"),
    "input_features": ("feature_attention_mask", "audio_feature_lengths"),
}


def media_by_row(fusion: Fusion, ids: Tensor, arguments: Kwargs) -> dict[str, list[Tensor]] | None:
    """Each row's part of the images, videos and clips. None where they do not match the rows' placeholders."""
    found: dict[str, list[Tensor]] = {}
    for tower, key, name in ((s.tower, *pair) for s in fusion.towers for pair in s.tower.placeholders.items()):
        if (data := arguments.get(name)) is None:
            continue
        others = {n: torch.as_tensor(arguments[n]) for n in _BY_ITEM[name] if arguments.get(n) is not None}
        grid = next((x for n, x in others.items() if n.endswith("grid_thw")), None)
        sizes = [1] * len(data) if grid is None else grid.prod(1).tolist()
        if sum(sizes) != len(data) or any(len(x) != len(sizes) for x in others.values()):
            return None
        items = {name: data.split(sizes)} | {n: x.split(1) for n, x in others.items()}
        options = {n: arguments[n] for n in tower.others if isinstance(arguments.get(n), int | str | list)}
        packs = (tower.pack(fusion.base, options | {n: x[i] for n, x in items.items()}) for i in range(len(sizes)))
        features = torch.tensor([0, *(packed.counts[key] if packed else 0 for packed in packs)]).cumsum(0)
        ends = (ids == getattr(fusion.base.config, key)).sum(1).cumsum(0).cpu()
        if ends[-1] != features[-1] or not torch.isin(ends, features).all():
            return None
        stops = torch.searchsorted(features[1:], ends, right=True).tolist()
        for each, parts in items.items():
            found[each] = [torch.cat([parts[0][:0], *parts[a:b]]) for a, b in zip([0, *stops], stops, strict=False)]
    return found


def with_rows(by_row: dict[str, list[Tensor]], rows: list[int]) -> Kwargs:
    return {
        name: torch.cat([parts[row] for row in rows], -2 if name == "position_ids" else 0)
        for name, parts in by_row.items()
    }


def distinct_prompts(fusion: Fusion | None, arguments: Kwargs) -> tuple[Kwargs, Tensor | None]:
    """The arguments without repeated rows, and for each row its place among those. None where nothing is left out."""
    ids, positions = arguments.get("input_ids"), arguments.get("position_ids")
    if ids is None or len(ids) == 1 or (fusion and positions is None):
        return arguments, None
    by_row = {name: list(x.split(1)) for name in _BY_ROW if isinstance(x := arguments.get(name), Tensor)}
    by_row |= (fusion and media_by_row(fusion, ids, arguments)) or {}
    if positions is not None and positions.shape[-2] > 1:
        by_row["position_ids"] = list(positions.split(1, -2))
    others = [x for name, x in arguments.items() if name not in (*by_row, "position_ids")]
    if any(True for _ in tensors_in(others)) or any(len(parts) != len(ids) for parts in by_row.values()):
        return arguments, None
    kept: list[int] = []
    sources = []
    for row in range(len(ids)):
        first = next((k for k in kept if all(torch.equal(x[k], x[row]) for x in by_row.values())), row)
        if first == row:
            kept.append(row)
        sources.append(kept.index(first))
    if len(kept) == len(ids):
        return arguments, None
    return arguments | with_rows(by_row, kept), torch.tensor(sources, device=ids.device)
