"""The few places where a family's stock code counts the tokens of its tensors, and so would be wrong in a region."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import masking_utils

from runtime.adapters.hf.attention_interface import QUERY_SCALE
from runtime.adapters.hf.internals import relative_bucket
from runtime.adapters.hf.masks import lazy_mask
from runtime.base.patching import Forward, override_forward, patched


class BucketBias(nn.Module):
    """T5's relative position bias, a tile at a time. The first layer of a stack holds the table for all its layers."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        owner = next(module for module in stack.modules() if hasattr(module, "relative_attention_bias"))
        self.table = owner.relative_attention_bias
        self._bucket = partial(
            relative_bucket(owner),
            bidirectional=not owner.is_decoder,
            num_buckets=owner.relative_attention_num_buckets,
            max_distance=owner.relative_attention_max_distance,
        )

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        tile: Tensor = self.table(self._bucket(keys[None] - queries[:, None]))
        return tile.permute(2, 0, 1)


def compression_masks(stack: Any, real: Tensor) -> dict[str, Tensor]:
    """DeepSeek-V4 would build its window's mask for all pairs. This one is built only for a layer that is not split."""
    rows, length = real.shape
    window = masking_utils.sliding_window_causal_mask_function(stack.config.sliding_window)
    given = {"mask_function": window, "attention_mask": real, "dtype": stack.dtype, "device": real.device}
    return {
        "sliding_attention": lazy_mask(batch_size=rows, q_length=length, kv_length=length, **given),
        "compression": F.pad(real.cumsum(1), (1, 0)),
    }


def install_patch(name: str | None, attention: nn.Module) -> None:
    """name: the `patch` of the family."""
    if name == "bucket_bias":
        override_forward(attention, _without_dense_bias)
    if name == "temperature":
        override_forward(attention, partial(_with_temperature, attention))


def _without_dense_bias(original: Forward, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
    """Given any bias, the module builds none. Its attention then takes the one in `StackState.biases`."""
    return original(hidden_states, *args, **kwargs | {"position_bias": hidden_states.new_empty(0)})


def _with_temperature(module: Any, original: Forward, /, *args: object, **kwargs: object) -> object:
    """Llama 4 scales each query by its place in the tensor. The attention function knows the place in the document."""
    if module.use_rope or not module.attn_temperature_tuning:
        return original(*args, **kwargs)
    with patched(module, "attn_temperature_tuning", False):
        return original(*args, **kwargs, **{QUERY_SCALE: partial(_temperature, module.floor_scale, module.attn_scale)})


def _temperature(period: int, strength: float, positions: Tensor) -> Tensor:
    return 1 + strength * torch.log1p((positions.float() + 1).div(period).floor())
