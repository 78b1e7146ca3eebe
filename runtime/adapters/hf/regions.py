"""The local regions of transformers models."""

from functools import partial

import torch
from torch import Tensor

from runtime.adapters.hf.context import CONTEXT_KEYWORD, HFContext
from runtime.adapters.hf.masks import LazyMask, note_of
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.readback import first_and_copies, to_device
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.placement import Placement
from runtime.sharded_tensor.tensor import ShardedTensor, is_sharded
from runtime.wrapper.context import CPContext
from runtime.wrapper.regions import LocalCall, Region

# What a stack hands each layer beside the hidden states, with the tokens along dim 1.
LAYER_INPUTS = ("position_ids", "position_embeddings", "per_layer_input")


class LayerRegion(Region):
    """A stock layer of a known family, or its attention module. It gets the tokens in the plan's layout.

    takes_context: its forward passes keywords on to attention.
    """

    attends = draws = True

    def __init__(self, *, takes_context: bool) -> None:
        self.takes_context = takes_context

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        sequence = lead.placement.table.sequence
        if lead.axis != lead.ndim - 2 or sequence not in ctx.compiled.shapes:
            return False
        others = (args, {name: x for name, x in kwargs.items() if name not in LAYER_INPUTS})
        unknown = any(x.ndim in (2, 3) and not is_sharded(x) for x in tensors_in(others))
        changed = any(isinstance(x, LazyMask) and note_of(x) is None for x in tensors_in(others))
        return lead.placement.size == ctx.compiled.shape(sequence).length and not (unknown or changed)

    def placement(self, ctx: CPContext, lead: ShardedTensor) -> Placement:
        return ctx.placement(lead.placement.table.sequence)

    def by_token(self, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> list[tuple[Tensor, int]]:
        tensors = tensors_in([kwargs.get(name) for name in LAYER_INPUTS])
        dims = ((x, 1 if x.is_floating_point() or x.is_complex() else x.ndim - 1) for x in tensors if not is_sharded(x))
        return [(x, dim) for x, dim in dims if x.shape[dim] == lead.placement.size]

    def enter(self, ctx: CPContext, lead: ShardedTensor, call: Forward, args: Args, kwargs: Kwargs) -> object:
        chain = ctx.stacks.chain if isinstance(ctx, HFContext) else None
        if chain is not None and ctx.forward.modules[-1] in chain.next_layers and args and args[0] is lead:
            return chain.begin(partial(self.local_call, ctx, lead), call, args, kwargs)
        return super().enter(ctx, lead, call, args, kwargs)

    def local_call(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> LocalCall:
        local = super().local_call(ctx, lead, args, kwargs)
        # The compiler and checkpoints would look into a tensor, and pass any other object by.
        args, kwargs = map_tensors(lambda x: x.note if isinstance(x, LazyMask) else x, local.values)
        if "cu_seqlens" in kwargs:  # A tower's layer is told of one document, and so calls attention once.
            ends = [0, max(local.placement.count, 1)]
            kwargs = kwargs | {"cu_seqlens": torch.tensor(ends, dtype=torch.int32, device="cpu")}
        if self.takes_context:
            kwargs = kwargs | {CONTEXT_KEYWORD: ctx}
        local.values = (args, kwargs)
        return local


class FeedForwardRegion(Region):
    """A stock MLP or mixture of experts of a known family."""

    draws = True

    def accepts(self, ctx: CPContext, lead: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
        return lead.axis == lead.ndim - 2 and all(map(is_sharded, tensors_in((args, kwargs))))


class ProjectionRegion(Region):
    """A language head's projection. Where the loss is taken in chunks, it keeps its input and makes no logits."""

    def placement(self, ctx: CPContext, lead: ShardedTensor) -> Placement:
        return ctx.placement(ctx.last) if isinstance(ctx, HFContext) and ctx.head.chunked else lead.placement

    def run(self, local: LocalCall, call: Forward, args: Args, kwargs: Kwargs) -> object:
        ctx = local.ctx
        if not isinstance(ctx, HFContext):
            return super().run(local, call, args, kwargs)
        if ctx.head.chunked:
            (hidden,) = tensors_in(local.values)
            ctx.head.hidden = hidden if local.placement.count else hidden[:, :0]
            # FSDP2 gathers the weight in this call.
            return call(hidden[:, :0])
        if ctx.head.same_tokens is None or local.placement is not ctx.placement(ctx.last) or not local.placement.count:
            return super().run(local, call, args, kwargs)
        (hidden,) = tensors_in(local.values)
        first, copies = first_and_copies(ctx.head.same_tokens.flatten())
        logits = call(hidden.flatten(0, 1)[to_device(first, hidden.device)])
        return local.results(logits[to_device(copies, hidden.device)].unflatten(0, hidden.shape[:2]))
