"""`nn.MultiheadAttention` on shards. Its own code hides its call of attention from them, so it is spelled out here."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor


class NoWeights:
    """Stands for the weights that `nn.MultiheadAttention` returns by default, and that most callers drop."""

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("A context-parallel nn.MultiheadAttention never builds its weights. Pass need_weights=False.")

    __getitem__ = __add__ = __mul__ = __matmul__ = refuse

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls().refuse()


def multi_head_attention(sdpa: Callable[..., Tensor], args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    """`F.multi_head_attention_forward` through `sdpa`. NotImplemented for its rare options, which then gather."""
    bound = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    if call.add_zero_attn or any(x is not None for x in (call.bias_k, call.static_k, call.static_v)):
        return NotImplemented
    separate = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
    weights = separate if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
    biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    batched = call.query.ndim == 3
    inputs = [x if batched else x[:, None] for x in (call.query, call.key, call.value)]
    q, k, v = (
        F.linear(x, weight, bias).unflatten(2, (call.num_heads, -1)).permute(1, 2, 0, 3)
        for x, weight, bias in zip(inputs, weights, biases, strict=True)
    )
    mask, padding = _additive(call.attn_mask, q.dtype), _additive(call.key_padding_mask, q.dtype)
    causal = call.is_causal and padding is None and not call.need_weights
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, call.num_heads))
    if padding is not None:
        padding = padding.reshape(len(q), 1, 1, -1)
        mask = padding if mask is None else mask + padding
    out = sdpa(q, k, v, None if causal else mask, call.dropout_p if call.training else 0.0, causal)
    out = F.linear(out.permute(2, 0, 1, 3).flatten(2), call.out_proj_weight, call.out_proj_bias)
    return out if batched else out[:, 0], NoWeights() if call.need_weights else None


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """In this module's bool masks True hides."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
