"""`inputs: local`: before a stack runs, the ranks tell each other their batches, and each plans the same moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from planner.backend import Compiled, Shape, moved_tokens, on_device, printable, verify_moves
from runtime.adapters.hf.backbone import SplitStack, outputs_to_collect
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.internals import checkpoints_outside
from runtime.adapters.hf.masks import LazyMask, is_dense
from runtime.adapters.hf.mixers import is_mixer, takes_split_cache
from runtime.adapters.hf.moved_layers import MovedLayers, is_told_by_plan
from runtime.adapters.hf.wrapper import HFWrapper
from runtime.base.patching import Kwargs
from runtime.base.rng import derive_seed
from runtime.base.trees import tensors_in
from runtime.comm.mesh import PlanGroups, parallel_dims_of
from runtime.wrapper.steps import logger


class _Offer(NamedTuple):
    """What a rank says of its batch and its model. stays: why none of its layers can move, if so.

    movable: the numbers of the layers that can. hand_on: of those that may give their result to the next as it lies.
    """

    shape: Shape
    stays: str | None
    movable: frozenset[int]
    hand_on: frozenset[int]
    outputs: tuple[str, ...]
    accumulates: bool
    settings: int
    """A checksum of the switches that must be equal on a rank that computes another's tokens."""


@dataclass
class _Planned:
    """What a model keeps between steps. plan: that of the whole group. said: the lines that have been logged."""

    plan: Compiled | None = None
    said: set[str] = field(default_factory=set)


@contextmanager
def moving(wrapper: HFWrapper, found: SplitStack, ctx: HFContext, arguments: Kwargs) -> Iterator[MovedLayers | None]:
    """Run the stack inside. Collective over the CP group, in a forward that all ranks are known to run."""
    parallel_dims = parallel_dims_of(wrapper.compiled)
    is_collective = parallel_dims.is_local and (torch.is_grad_enabled() or parallel_dims.lockstep)
    is_generating = ctx.keeps_cache or ctx.replicated
    if not is_collective or is_generating or parallel_dims.movers.size == 1:
        yield None
        return
    ctx.mover = mover = _agree(wrapper, found, ctx, arguments)
    try:
        yield mover
    finally:
        if mover is not None:
            mover.end(is_recomputed=any(map(checkpoints_outside, mover.layers)))


def _agree(wrapper: HFWrapper, found: SplitStack, ctx: HFContext, arguments: Kwargs) -> MovedLayers | None:
    if (reason := _why_never(wrapper, found)) is not None:
        _say(wrapper, f"no token moves, since {reason}.")
        return None
    group, sequence = parallel_dims_of(wrapper.compiled).movers, found.stack.sequence
    layers = found.layers()
    offers: list[_Offer] = group.all_gather_objects(_offer(wrapper, found, ctx, arguments, layers), "plan the moves")
    if len({offer.accumulates for offer in offers}) > 1:
        raise ValueError(
            "Some ranks of a CP group are inside no_sync and others are not. Under `inputs: local` each forward is "
            "collective, so give all ranks as many micro-batches."
        )
    reasons = [offer.stays for offer in offers if offer.stays]
    if len({offer.outputs for offer in offers}) > 1:
        reasons.append("the ranks ask for different outputs")
    if len({offer.settings for offer in offers}) > 1:
        reasons.append("the ranks differ in their kind of mask, adapters, training mode, checkpoints or autocast")
    if reasons:
        _say(wrapper, f"no token moves in a step where {reasons[0]}.")
        return None
    movable = frozenset.intersection(*(offer.movable for offer in offers))
    hand_on = frozenset.intersection(*(offer.hand_on for offer in offers))
    _report(wrapper, ctx, [layer for number, layer in enumerate(layers) if number not in movable], len(layers))
    if not movable:
        return None
    bound = _bind(wrapper, ctx, sequence, Shape.of_ranks([offer.shape for offer in offers]))
    wrapper.note_batch(ctx.forward.step, bound)
    if not moved_tokens(bound, sequence)[0].any():
        return None
    stays_moved = {layers[number]: number in hand_on and number + 1 in movable for number in movable}
    return MovedLayers(ctx, bound, stays_moved, say=partial(_say, wrapper))


def _why_never(wrapper: HFWrapper, found: SplitStack) -> str | None:
    """What follows from the model's class and config, and so is the same on all ranks."""
    model, config = type(wrapper.pretrained).__name__, found.module.config
    reasons = {
        f"seqplan does not know the layers of {model}": not found.known,
        f"{model} is no language model with a single stack of layers": (
            wrapper.stacks[1:] or found.stack.memory or found.stack.takes != "text"
        ),
        f"{model} mixes tokens in code that seqplan cannot split": wrapper.family and wrapper.family.mixing,
        f"{model} drops layers at random": found.module.training and getattr(config, "layerdrop", 0),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _offer(wrapper: HFWrapper, found: SplitStack, ctx: HFContext, arguments: Kwargs, layers: list[nn.Module]) -> _Offer:
    sequence, given = found.stack.sequence, arguments | ctx.stacks.extras
    inputs = ctx.batch.inputs[sequence]
    masks = [mask.note for mask in tensors_in(given.get("attention_mask")) if isinstance(mask, LazyMask)]
    reasons = {
        "a batch has a mask that is more than documents and padding": (
            is_dense(given.get("attention_mask")) or not all(is_told_by_plan(ctx, sequence, note) for note in masks)
        ),
        "the results at the padding of a chunked mask are read": (
            not (ctx.batch.skips_padding or inputs.real.all())
            and any(layer.chunk for layer in ctx.compiled.spec.attention.values())
        ),
        "a batch is padded, since the mixers of this transformers do not mask a single row": (
            not inputs.real.all() and any(is_mixer(m) and not takes_split_cache(m) for m in found.module.modules())
        ),
        "the model's own code runs between its layers": not wrapper.has_stock_loop(found),
    }
    # DeepStack adds an image's features to the results of the first layers.
    first = len(given.get("deepstack_visual_embeds") or ())
    return _Offer(
        shape=replace(ctx.compiled.shape(sequence), batch=len(inputs.real)),
        stays=next((reason for reason, holds in reasons.items() if holds), None),
        movable=frozenset(number for number, layer in enumerate(layers) if layer in wrapper.state.modes.movable),
        hand_on=frozenset(range(first, len(layers) - 1)),
        outputs=outputs_to_collect(found.module.config, given),
        accumulates=wrapper.averager.is_paused,
        settings=derive_seed(
            given.get("is_causal"),
            [note.rule for note in masks],
            ctx.forward.step.autocast,
            [getattr(layer, "gradient_checkpointing", False) for layer in layers],
            [_settings(module) for layer in layers for module in layer.modules()],
        ),
    )


def _settings(module: Any) -> object:
    if not hasattr(type(module), "active_adapters"):
        return module.training
    return module.training, module.active_adapters, module.disable_adapters, getattr(module, "scaling", None)


def _bind(wrapper: HFWrapper, ctx: HFContext, sequence: str, shape: Shape) -> Compiled:
    home, planned = wrapper.compiled, wrapper.compiled.binding_state.get(_Planned)
    if planned.plan is None:
        planned.plan = Compiled.of(on_device(home.user_spec, ctx.forward.step.device.type), home.origin)
        planned.plan.plan_state.get(PlanGroups).given = parallel_dims_of(home).between_the_moves
        verify_moves(planned.plan.bind_shapes({sequence: shape}), sequence)
    return planned.plan.bind_shapes({sequence: shape})


def _report(wrapper: HFWrapper, ctx: HFContext, at_home: list[nn.Module], layers: int) -> None:
    ranks = parallel_dims_of(wrapper.compiled).movers.size
    text = f"tokens may move among {ranks} ranks in {layers - len(at_home)} of {layers} layers."
    if at_home:
        names = ", ".join(ctx.forward.labels[layer] for layer in at_home[:3]) + ", ..." * (len(at_home) > 3)
        text += f" These run at home, as they have hooks or code that may look beyond a document: {names}"
    _say(wrapper, text)


def _say(wrapper: HFWrapper, text: str) -> None:
    """Once, on the first rank."""
    said, parallel_dims = wrapper.compiled.binding_state.get(_Planned).said, parallel_dims_of(wrapper.compiled)
    if text not in said and parallel_dims.world.index == 0:
        logger.warning(printable(f"seqplan: under `inputs: local`, {text}"))
    said.add(text)
