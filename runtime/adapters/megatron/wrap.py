"""`runtime.apply` for a model that Megatron or MindSpeed has built."""

from typing import Any

from torch import nn

from planner import Plan
from planner.backend import Compiled
from runtime.adapters.megatron.attention import CoreAttention, core_attention


def attention_slots(model: object) -> list[Any]:
    """The modules that hold a `core_attention`, in a model or in its list of chunks."""
    chunks = model if isinstance(model, list | tuple) else [model]
    modules = (module for chunk in chunks if isinstance(chunk, nn.Module) for module in chunk.modules())
    return [
        module
        for module in modules
        if isinstance(getattr(module, "core_attention", None), nn.Module)
        and hasattr(getattr(module, "config", None), "context_parallel_size")
    ]


def wrap_megatron(compiled: Compiled, slots: list[Any]) -> None:
    """A part that the host does not split, such as a vision tower at cp 1, keeps its attention."""
    if any(isinstance(module, CoreAttention) for slot in slots for module in slot.core_attention.modules()):
        raise ValueError("This model is context-parallel already. Apply one plan to a model.")
    split = [slot for slot in slots if slot.config.context_parallel_size > 1] or slots
    attention = core_attention(Plan(compiled))
    # All are built before any is replaced, so that a refusal leaves the model as it was.
    for slot, new in [(slot, _replacement(attention, slot)) for slot in split]:
        slot.core_attention = new


def _replacement(attention: type[CoreAttention], slot: Any) -> CoreAttention:
    config, old = slot.config, getattr(slot.core_attention, "local_attn", slot.core_attention)
    options = {"softmax_scale": getattr(config, "softmax_scale", None)}
    if hasattr(slot, "q_head_dim") and hasattr(slot, "softmax_scale"):  # Megatron's own latent attention.
        options = {"softmax_scale": slot.softmax_scale, "k_channels": slot.q_head_dim, "v_channels": config.v_head_dim}
    groups = getattr(slot, "pg_collection", None)
    new = attention(
        config, slot.layer_number, slot.attn_mask_type, slot.attention_type, pg_collection=groups, **options
    )
    if new.softmax_offset is not None:
        new.softmax_offset = old.softmax_offset  # An optimizer may hold it already.
    if lost := set(old.parameters()) - set(new.parameters()):
        raise ValueError(f"{type(old).__name__} has {len(lost)} parameters for which seqplan's attention has no use.")
    return new.train(old.training)
