"""torch's attention functions on shards. They run a plan on the layouts that their tensors have."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from planner.backend import Compiled, Row, Shape
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import flex_mask_parts, is_identity_score_mod
from runtime.sharded_tensor.boundary import distribute, from_local, to_local, to_whole
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import ShardedTensor, split_dim
from runtime.wrapper.batch_metadata import runs_of
from runtime.wrapper.context import CPContext, PlannedCall
from runtime.wrapper.found_attention import MaskRule, Tokens, heads_of, one_document, plan_call

# Beside a 0, a score this low leaves a weight of exactly 0. One below `_NEVER` does so beside any bias.
_HIDDEN, _NEVER = -9984, -1e30
_TOKENS = 2


@dataclass(frozen=True)
class AttnMask:
    """An `attn_mask`, as whole 4-D tensors. visible: bool. bias: None where the mask only hides."""

    visible: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def read(cls, mask: Tensor | None) -> "AttnMask":
        if mask is None:
            return cls()
        mask = to_whole(mask)
        for dim in range(mask.ndim):
            mask = mask.narrow(dim, 0, 1) if mask.stride(dim) == 0 and mask.shape[dim] else mask
        visible = mask if mask.dtype == torch.bool else ~(mask <= _HIDDEN)
        only_hides = mask.dtype == torch.bool or not (mask.requires_grad or (visible & (mask != 0)).any())
        if not only_hides:
            visible = ~(mask <= max(_NEVER, torch.finfo(mask.dtype).min))
        # nn.MultiheadAttention repeats a padding mask for each head.
        visible = visible[:, :1] if (visible == visible[:, :1]).all() else visible
        return cls(visible, None if only_hides else mask)


@dataclass(frozen=True)
class AttentionCall:
    """A call on [batch, heads, tokens, dim] tensors, shards or whole. has_heads: the caller's had a dim for them."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    mask: AttnMask
    options: Kwargs
    has_heads: bool = True


class SdpaContext(CPContext):
    """A context that serves `scaled_dot_product_attention`, `nn.MultiheadAttention` and `flex_attention`."""

    def attention_function(self, function: Callable[..., object], args: Args, kwargs: Mapping[str, Any]) -> object:
        if function is F.scaled_dot_product_attention:
            return self.sdpa(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            return _multi_head_attention(self.sdpa, args, kwargs)
        out = self._flex_attention(*args, **kwargs)
        self.forward.attended.update(self.forward.modules)
        return out, _NoStatistics(), _NoStatistics()

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """`F.scaled_dot_product_attention`, where some operand is a shard."""
        leading, out = query.shape[:-2], NotImplemented
        if query.ndim == key.ndim == value.ndim >= 2 and query.numel() and key.numel():
            if leading and key.shape[-3] not in (1, leading[-1]) and not enable_gqa:
                where = self.monitor.where()
                raise ValueError(f"{where} has {leading[-1]} query and {key.shape[-3]} key heads, without enable_gqa.")
            operands = [_four_dims(x, leading) for x in (query, key, value)]
            rows = max(map(len, operands))
            q, k, v = (x if len(x) == rows else x.expand(rows, -1, -1, -1) for x in operands)
            mask = AttnMask.read(None if attn_mask is None else _four_dims(to_whole(attn_mask), leading))
            options = {"scale": scale, "dropout": dropout_p}
            out = self.attend_to(AttentionCall(q, k, v, bool(is_causal), mask, options, has_heads=query.ndim > 3))
        if out is NotImplemented:
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        shape = torch.broadcast_shapes(leading[:-1], key.shape[:-3]) + leading[-1:] if len(leading) > 1 else leading
        result: Tensor = out if out.shape[:-2] == shape else out.reshape(*shape, *out.shape[2:])
        return result

    def attend_to(self, call: AttentionCall) -> Any:
        """The result of a call that no layer type of the spec describes, or NotImplemented to gather its operands."""
        q, k, module = call.q, call.k, self.running_module()
        if not isinstance(q, ShardedTensor) or q.axis in (None, 3):
            if not (isinstance(k, ShardedTensor) and k.axis == _TOKENS):
                return NotImplemented
            q = distribute(self, to_whole(q), _TOKENS, k.placement.table.even(q.shape[_TOKENS]))
        if q.axis == 1 and k.shape[1] not in (1, q.shape[1]):
            return NotImplemented
        if q.axis != _TOKENS or not (call.causal or split_dim(k) == _TOKENS):
            return self._attend_locally(replace(call, q=q), q.axis or 0, q.placement)
        self.monitor.mixes("attention")
        same_length = q.shape[_TOKENS] == k.shape[_TOKENS]
        if call.causal and not same_length:
            earlier = torch.ones(1, 1, q.shape[_TOKENS], k.shape[_TOKENS], dtype=torch.bool, device=q.device).tril()
            call = replace(call, causal=False, mask=replace(call.mask, visible=earlier))
        keys = q.placement
        if not same_length:
            keys = k.placement if isinstance(k, ShardedTensor) and k.axis == _TOKENS else keys.table.even(k.shape[2])
        sides = [Tokens(each, one_document(each)) for each in (q.placement, keys)]
        planned = plan_dense(self.compiled, MaskRule(call.causal), call, *sides)
        return self.attend_on_shards(module, planned, (q, k, call.v), (q.placement, keys))

    def _flex_attention(
        self, q: Tensor, k: Tensor, v: Tensor, score_mod: Forward, block_mask: Args, scale: float, *_: object
    ) -> Tensor:
        """The op behind `flex_attention`. A mask runs the plan. A score function needs the rank's own scores."""
        if not is_identity_score_mod(score_mod) and any(map(self.hides_pairs, self.compiled.shapes)):
            raise ValueError(
                f"{self.monitor.where()} gives flex_attention a score_mod, which would ignore the documents, padding "
                "or masks of the plan. Put those in its block mask, or call runtime.attention with bias=."
            )
        # Both functions see the positions of the whole sequence.
        sizes = *q.shape[:3], k.shape[2]
        indices = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(sizes)]
        mask_mod, blocks, (height, width) = flex_mask_parts(block_mask)
        visible = None if mask_mod is None else to_whole(mask_mod(*indices))
        if not blocks.all():
            listed = blocks[:, :, indices[2] // height, indices[3] // width]
            visible = listed if visible is None else visible & listed
        if is_identity_score_mod(score_mod):
            return self.sdpa(q, k, v, visible, scale=scale, enable_gqa=True)
        if isinstance(q, ShardedTensor) and q.axis == 2:
            indices[2] = distribute(q.context, indices[2], 0, q.placement)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = score_mod(q.to(wide) @ k.to(wide).mT * scale, *indices)
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        blind = scores.amax(-1, keepdim=True) == -torch.inf
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return torch.matmul(weights.to(v.dtype), v)

    def running_module(self) -> nn.Module | None:
        return self.forward.modules[-1] if self.forward.modules else None

    def attend_on_shards(
        self, module: nn.Module | None, planned: PlannedCall, operands: Sequence[Tensor], sides: Sequence[Placement]
    ) -> Tensor:
        """Run a layer type of a plan whose queries and keys have these placements. The result is a shard."""
        learned = {key: x for key, x in planned.options.items() if isinstance(x, Tensor) and x.is_floating_point()}
        queries, keys = ((_TOKENS, each) for each in sides)
        q, k, v, *others = to_local(self, [*operands, *learned.values()], [queries, keys, keys, *[None] * len(learned)])
        planned.options.update(zip(learned, others, strict=True))
        out = self.attend(module, planned, q, k, v)
        return from_local(self, out, *queries, order=(0, 2, 1, 3), attends=True)

    def _attend_locally(self, call: AttentionCall, dim: int, placement: Placement) -> Tensor:
        """A rank has all the keys of its queries: the split dim counts rows or heads, or the keys are whole."""
        mask = call.mask.visible if call.mask.bias is None else call.mask.bias
        tensors = [call.q, call.k, call.v, *([] if mask is None else [mask])]
        cut = [
            x.shape[dim] == placement.size and (dim != _TOKENS or index in (0, 3)) for index, x in enumerate(tensors)
        ]
        q, k, v, *masks = to_local(self, tensors, [(dim, placement) if own else None for own in cut], filler=True)
        with self.rank_stream():
            out = F.scaled_dot_product_attention(
                q,
                k,
                v,
                masks[0] if masks else None,
                call.options["dropout"],
                call.causal,
                scale=call.options["scale"],
                enable_gqa=q.shape[1] != k.shape[1],
            )
        if dim == _TOKENS:
            self.forward.attended.update(self.forward.modules)
        return from_local(self, out, dim, placement)


def plan_dense(compiled: Compiled, rule: MaskRule, call: AttentionCall, queries: Tokens, keys: Tokens) -> PlannedCall:
    """Plan a call with its dense mask."""
    visible, options = call.mask.visible, call.options | {"bias": call.mask.bias}
    is_self = queries == keys
    if visible is not None and visible.shape[1:] == (1, 1, keys.placement.size) and not keys.shape.packed:
        # A mask over the keys alone is padding, and needs no table of pairs.
        hidden = ~visible[:, 0, 0].cpu().numpy()
        rows = [Row((keys.placement.size,), unseen=runs_of(row)) for row in hidden]
        keys = keys._replace(shape=Shape.of_rows(rows) if len(rows) > 1 else Shape(tuple(rows)))
        queries, visible = keys if is_self else queries, None
    if visible is not None and visible.shape[1] > 1:
        options, visible = options | {"mask": visible}, None
    heads = heads_of(call.q, call.k, call.v)
    return PlannedCall(*plan_call(compiled, rule, heads, queries, None if is_self else keys, visible), options)


def _four_dims(x: Tensor, leading: torch.Size) -> Tensor:
    """A lone leading dim counts rows, and of several the last counts heads."""
    if x.ndim < len(leading) + 2:
        x = x[(None,) * (len(leading) + 2 - x.ndim)]
    if len(leading) < 2:
        return x[:, None] if leading else x[None, None]
    return x if len(leading) == 2 else x.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)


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


def _multi_head_attention(sdpa: Callable[..., Tensor], args: Args, kwargs: Mapping[str, object]) -> object:
    """`F.multi_head_attention_forward` hides its call of attention from shards, so it is spelled out here.

    NotImplemented for its rare options, which then gather.
    """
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


class _NoStatistics:
    def numel(self) -> NoReturn:
        raise ValueError(
            "A context-parallel flex_attention returns only its output. Leave out return_aux and return_lse, or call "
            "runtime.attention(..., return_lse=True)."
        )
