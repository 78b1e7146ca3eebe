"""The attention function through which a transformers model reaches its plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from planner.backend import Attention, Row, Shape
from runtime.adapters.hf.context import CONTEXT_KEYWORD, HFContext
from runtime.adapters.hf.internals import implementation_of
from runtime.adapters.hf.masks import LazyMask, MaskNote, lazy_mask, note_of
from runtime.base.patching import OWN_ATTENTION, Forward, Kwargs
from runtime.base.readback import to_device
from runtime.base.torch_internals import not_traced, subclasses_off
from runtime.sharded_tensor.boundary import as_input, to_whole, with_filler
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import ShardedTensor, is_sharded
from runtime.wrapper.batch_metadata import PACKING_KWARGS
from runtime.wrapper.context import PlannedCall, current_context, warn_once
from runtime.wrapper.found_attention import MaskRule, Tokens, heads_of, one_document, plan_call
from runtime.wrapper.sdpa import AttentionCall, AttnMask, plan_dense
from runtime.wrapper.stock import class_name, has_transformers_forward, hooks_on

# transformers reads meaning into substrings of this name, such as "flash" and "sdpa".
IMPLEMENTATION = "seqplan"

QUERY_SCALE = "seqplan_query_scale"
"""A keyword for attention: a function from the queries' positions in their documents to a factor for each."""

# Keywords that pass through attention on their way elsewhere, or that repeat for flash kernels what the mask says.
_PASSING = frozenset(
    {
        *("position_ids", "position_embeddings", "cache_position", "token_type_ids", "use_cache", "return_dict"),
        *("output_hidden_states", "output_router_logits", "tie_last_hidden_states"),
        *("logits_to_keep", "num_items_in_batch", "shift_labels"),
        *("sliding_window", "deterministic", "cu_seqlens", *PACKING_KWARGS),
    }
)


# Their forward passes what `expand_kv` returns straight to attention.
_LATENT_CLASSES = ("transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention",)


class Latents(NamedTuple):
    """Stands in for the keys. latent, rope: [batch, 1, tokens, dim]. expand: makes the keys and values."""

    latent: Tensor
    rope: Tensor
    expand: Forward

    def shaped_like_keys(self, module: Any, query: Tensor) -> tuple[Tensor, Tensor]:
        """Views that cost nothing, for code that reads only the shapes."""
        one = self.latent[..., :1]
        return one.expand(-1, query.shape[1], -1, query.shape[3]), one.expand(-1, query.shape[1], -1, module.v_head_dim)


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, lazy_mask)


@not_traced
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Latents,
    value: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    given_ctx, latents = others.pop(CONTEXT_KEYWORD, None), None
    if isinstance(key, Latents):
        latents = _sent_latents(module, key, *_context_of(module, (query, key.latent), attention_mask, given_ctx))
        key, value = key.expand(key.latent, key.rope) if latents is None else key.shaped_like_keys(module, query)
    with subclasses_off():
        ctx, is_local = _context_of(module, (query, key, value), attention_mask, given_ctx)
        mask = None if isinstance(attention_mask, HFContext) else attention_mask
        options: Kwargs = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
        options |= {"bias": ctx.stacks.biases.get(module, position_bias), QUERY_SCALE: others.pop(QUERY_SCALE, None)}
        given = [name for name, option in others.items() if option is not None and option is not False]
        if unknown := [name for name in given if name not in _PASSING and name not in ctx.batch.keywords]:
            reason = f"{type(module).__name__} passes {', '.join(unknown)} to attention"
            if not ctx.batch.is_lenient or ctx.monitor.finished:
                raise ValueError(f"{reason}, which seqplan cannot honour.")
            # The stack will run again, on the model's own attention code.
            ctx.stacks.unserved = reason
            return query.new_zeros(*query.shape[:3], value.shape[3]).transpose(1, 2).contiguous(), None
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        # Without a mask, eager attention hides nothing, whatever the module says of itself.
        causal = bool(causal) and mask is None and vars(module).get(OWN_ATTENTION) != "eager"
        call = AttentionCall(query, key, value, causal, AttnMask(), options)
        out = _on_local_tensors(ctx, module, call, mask, latents) if is_local else _on_shards(ctx, module, call, mask)
        return out.transpose(1, 2).contiguous(), None


def _sent_latents(module: nn.Module, latents: Latents, ctx: HFContext, is_local: bool) -> Latents | None:
    """None where keys and values must be made at once. A cache holds those."""
    if ctx.keeps_cache:
        return None
    if is_local and up_projection(module) is not None:
        return latents
    reason = f"{ctx.forward.labels[module]} holds code, hooks or an adapter that must see its keys and values"
    warn_once(ctx.compiled, "latents", f"{reason}, so those travel in place of the much smaller latents.")
    return None


def _context_of(module: nn.Module, operands: tuple[Tensor, ...], mask: object, given: object) -> tuple[HFContext, bool]:
    """The context, and whether the operands are plain tensors of this rank's tokens. Other plain tensors are whole."""
    ctx = current_context((*operands, given, mask))
    if not isinstance(ctx, HFContext) or module not in ctx.forward.labels:
        label = type(module).__name__
        raise ValueError(f"{label} belongs to a context-parallel model, and ran outside it. Call the model itself.")
    in_region = given is not None or mask is ctx or ctx.forward.local_depth > 0
    is_local = in_region and not any(map(is_sharded, operands))
    return ctx.stacks.latest or ctx, is_local


def _on_local_tensors(
    ctx: HFContext, module: nn.Module, call: AttentionCall, mask: object, latents: Latents | None
) -> Tensor:
    """On a rank without tokens the tensors hold a filler, which attention must not see."""
    q, k, v = call.q, call.k, call.v
    if ctx.replicated:
        if q.shape[2] > 1 and (note := note_of(mask)) is not None and not (note.rule and note.is_plain):
            call.options["among_new"] = note.visible
        return ctx.attend(module, PlannedCall(ctx.compiled, "", call.options), _scaled(ctx, q, call.options), k, v)
    sequences = ctx.compiled.sequences_of(ctx.layer_types[module]) if module in ctx.layer_types else (ctx.last,) * 2
    queries, keys = map(ctx.placement, sequences)
    planned = _plan(ctx, module, call, mask, queries, keys)
    if latents is not None and any(
        planned.options.get(key) is not None for key in ("mask", "bias", "sinks", "softcap")
    ):
        k, v = latents.expand(latents.latent, latents.rope)
    elif latents is not None:
        k, v, planned.options["up_projection"] = latents.latent, latents.rope, up_projection(module)
    q, k, v = (x if own.count else x[:, :, :0] for x, own in ((q, queries), (k, keys), (v, keys)))
    out = ctx.attend(module, planned, _scaled(ctx, q, planned.options), k, v)
    return out if queries.count else with_filler(out, 2, call.q.shape[2])


def _on_shards(ctx: HFContext, module: nn.Module, call: AttentionCall, mask: object) -> Tensor:
    sequences = ctx.compiled.sequences_of(ctx.layer_types[module]) if module in ctx.layer_types else (ctx.last,) * 2
    queries, keys = (_placement(ctx, x, sequence) for x, sequence in zip((call.q, call.k), sequences, strict=True))
    if sequences[0] == sequences[1] and queries.size == keys.size:
        keys = queries
    planned = _plan(ctx, module, call, mask, queries, keys)
    q, k, v = call.q, call.k, call.v
    if (factors := planned.options.pop(QUERY_SCALE)) is not None:
        positions = ctx.document_positions() if _is_planned(ctx, queries) else torch.arange(q.shape[2])[None]
        q = (q * factors(to_device(positions, q.device))[:, None, :, None]).to(q.dtype)
    whole = not any(map(is_sharded, (q, k, v)))
    operands = (as_input(q), as_input(k), as_input(v)) if whole else (q, k, v)
    out = ctx.attend_on_shards(module, planned, operands, (queries, keys))
    return to_whole(out) if whole else out


def _scaled(ctx: HFContext, q: Tensor, options: Kwargs) -> Tensor:
    factors: Callable[[Tensor], Tensor] | None = options.pop(QUERY_SCALE)
    if factors is None:
        return q
    positions = ctx.document_positions() if ctx.replicated else ctx.local_tokens(ctx.document_positions())
    return (q * factors(to_device(positions, q.device))[:, None, :, None]).to(q.dtype)


def _placement(ctx: HFContext, x: Tensor, sequence: str) -> Placement:
    """The plan's, if the tokens may be those of the sequence, and else the one that the tensor has."""
    if sequence in ctx.compiled.shapes and x.shape[2] == ctx.compiled.shape(sequence).length:
        return ctx.placement(sequence)
    if isinstance(x, ShardedTensor) and x.axis == 2:
        return x.placement
    return ctx.placements(sequence).even(x.shape[2])


def _plan(
    ctx: HFContext, module: nn.Module, call: AttentionCall, mask: object, queries: Placement, keys: Placement
) -> PlannedCall:
    """A layer type of the batch's plan where one says what the model asks for, and else a plan for this call."""
    note, compiled, options = note_of(mask), ctx.compiled, dict(call.options)
    sequence = keys.table.sequence
    ctx.warn_of_gathering(queries.table.sequence)
    sides = [Tokens(each, _planned_shape(ctx, each)) for each in (queries, keys)]
    rule = ctx.stacks.mask_rule = MaskRule(call.causal) if mask is None else note.rule if note else None
    is_planned = all(_is_planned(ctx, each) for each in (queries, keys))
    if module in ctx.layer_types and is_planned:
        own = ctx.layer_types[module]
        if compiled.spec.sequences[sequence].feeds or (own in compiled.masks and mask is ctx.batch.masks.get(sequence)):
            return PlannedCall(compiled, own, options)
    if rule is not None:
        has_plans_padding = note is not None and note.is_plain and note.padding is ctx.batch.masks.get(sequence)
        told_by_plan = has_plans_padding and is_planned and (rule.chunk is None or ctx.batch.skips_padding)
        shape = sides[1].shape if told_by_plan else _keys(ctx, note, rule, sides[1].shape)
        is_self = queries is keys
        if shape is not None and (is_self or rule == MaskRule(False)):
            has_plans_rows = is_planned and shape.rows == sides[1].shape.rows
            if has_plans_rows and (name := _layer_type(ctx, module, call, rule, sides)):
                return PlannedCall(compiled, name, options)
            if is_self or not (shape.packed or sides[0].shape.packed):
                sides[1] = Tokens(keys, shape)
                heads = heads_of(call.q, call.k, call.v)
                compiled, name = plan_call(compiled, rule, heads, sides[is_self], None if is_self else sides[1])
                return PlannedCall(compiled, name, options)
    return _plan_dense(ctx, call, note.visible if note else mask, sides)


def _plan_dense(ctx: HFContext, call: AttentionCall, mask: object, sides: list[Tokens]) -> PlannedCall:
    queries, keys = sides
    if mask is None:
        size = (1, 1, queries.placement.size, keys.placement.size)
        mask = torch.ones(size, dtype=torch.bool, device=call.q.device)
        mask = mask.tril() if call.causal else mask
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3, 4):
        raise ValueError(f"{ctx.monitor.where()} gives attention a {type(mask).__name__} as its mask. Use a tensor.")
    mask = mask.built() if isinstance(mask, LazyMask) else mask
    dense = AttnMask.read(mask[(None,) * (4 - mask.ndim)][..., : keys.placement.size])
    bias = call.options["bias"]
    if isinstance(bias, nn.Module) and dense.bias is not None:
        raise ValueError(f"{ctx.monitor.where()} has a position bias, and cannot add a mask of other values to it.")
    bias = dense.bias if bias is None else bias if dense.bias is None else bias + dense.bias
    # The mask says it all, but for the documents of self-attention, of which the model may know nothing.
    is_self = queries.placement is keys.placement
    if not is_self and (queries.shape.packed or keys.shape.packed):
        ctx.monitor.mixes("attention")
    shapes = [_documents_only(side.shape) if is_self else one_document(side.placement) for side in sides]
    call = AttentionCall(call.q, call.k, call.v, False, AttnMask(dense.visible, bias), call.options)
    sides = [Tokens(side.placement, shape) for side, shape in zip(sides, shapes, strict=True)]
    return plan_dense(ctx.compiled, MaskRule(False), call, *sides)


def _keys(ctx: HFContext, note: MaskNote | None, rule: MaskRule, planned: Shape) -> Shape | None:
    if note is None:
        return _documents_only(planned)
    # Chunks begin at the first real token, which a plan knows only of padding that it skips.
    return note.keys(planned, skips_padding=ctx.batch.skips_padding or rule.chunk is not None)


def _documents_only(shape: Shape) -> Shape:
    rows = [Row(row.documents) for row in shape.rows]
    return Shape((rows[0],), shape.batch) if len(set(rows)) == 1 else Shape.of_rows(rows)


def _is_planned(ctx: HFContext, placement: Placement) -> bool:
    sequence = placement.table.sequence
    return sequence in ctx.compiled.shapes and placement is ctx.placement(sequence)


def _planned_shape(ctx: HFContext, placement: Placement) -> Shape:
    if _is_planned(ctx, placement):
        return ctx.compiled.shape(placement.table.sequence)
    ctx.monitor.mixes("attention over other tokens")
    return one_document(placement)


def _layer_type(
    ctx: HFContext, module: nn.Module, call: AttentionCall, rule: MaskRule, sides: list[Tokens]
) -> str | None:
    compiled, heads = ctx.compiled, heads_of(call.q, call.k, call.v)
    sequences, tp = tuple(side.placement.table.sequence for side in sides), compiled.spec.topology.tp

    def fits(name: str, layer: Attention) -> bool:
        sizes = (layer.heads, layer.kv_heads or layer.heads, layer.head_dim, layer.value_dim or layer.head_dim)
        same_sizes = sizes == (heads.heads * tp, heads.kv_heads * tp, heads.head_dim, heads.value_dim)
        return same_sizes and MaskRule.of(layer) == rule and compiled.sequences_of(name) == sequences

    if compiled.masks or compiled.batch_size not in (None, len(call.q)):
        return None
    names = (ctx.layer_types[module],) if module in ctx.layer_types else compiled.spec.attention
    return next((name for name in names if fits(name, compiled.spec.attention[name])), None)


def has_latents(module: nn.Module) -> bool:
    return class_name(module) in _LATENT_CLASSES and hasattr(module, "expand_kv")


def expand_later(module: nn.Module, original: Forward, latent: Tensor, rope: Tensor) -> object:
    """The override on `expand_kv`. It hands attention the latents, and not the keys and values made of them."""
    from_stock = has_transformers_forward(module) and getattr(original, "__module__", "").startswith("transformers.")
    if from_stock and implementation_of(module.config) == IMPLEMENTATION:
        return Latents(latent, rope, original), None
    return original(latent, rope)


def up_projection(module: Any) -> Tensor | None:
    """The weight that makes keys and values, or None where more than a product with it happens, as under LoRA or TP."""
    linear = module.kv_b_proj
    is_plain = type(linear) is nn.Linear and linear.bias is None and "forward" not in vars(linear)
    return linear.weight if is_plain and type(linear.weight) is nn.Parameter and not hooks_on(linear) else None
