"""Plan an attention call that no layer type of the spec describes, on the layouts that its tensors have."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from planner.backend import Attention, Compiled, Heads, RangeTable, Row, Sequence, Shape, ints
from runtime.sharded_tensor.placement import Placement

_MAX_KEPT = 16


class MaskRule(NamedTuple):
    """window and chunk: as in a spec."""

    causal: bool
    window: int | tuple[int, int] | None = None
    chunk: int | None = None

    @classmethod
    def of(cls, layer: Attention) -> "MaskRule | None":
        return cls(layer.mask == "causal", layer.window, layer.chunk) if layer.mask in ("causal", "full") else None


class Tokens(NamedTuple):
    """One side of an attention call: who holds each token, and the documents and padding among them."""

    placement: Placement
    shape: Shape


class _Specs(dict[Hashable, Compiled]):
    """A spec for each kind of call that a plan has met."""


class _OnLayouts(dict[tuple[Placement, ...], Compiled]):
    """One binding on each set of placements."""


def one_document(placement: Placement) -> Shape:
    return Shape((Row((placement.size,)),))


def heads_of(q: Tensor, k: Tensor, v: Tensor) -> Heads:
    """Of [batch, heads, tokens, dim] tensors."""
    return Heads(q.shape[1], k.shape[1], q.shape[3], v.shape[3])


def plan_call(
    compiled: Compiled, rule: MaskRule, heads: Heads, queries: Tokens, keys: Tokens | None, mask: Tensor | None = None
) -> tuple[Compiled, str]:
    """The plan and its one layer type's name. No token moves, so joined text and image tokens need no exchange.

    keys: None for self-attention. mask: bool [batch, 1, queries, keys], whose empty blocks are then skipped.
    """
    sides = {"queries": queries} | ({} if keys is None else {"keys": keys})
    parts = ["causal" if rule.causal else "full", *["cross"] * (keys is not None)]
    parts += [f"{key} {size}" for key, size in (("window", rule.window), ("chunk", rule.chunk)) if size]
    name, specs = " ".join(parts), compiled.plan_state.get(_Specs)
    if (name, heads) not in specs:
        specs[name, heads] = _spec_for(compiled, name, rule, heads, list(sides))
    bound = specs[name, heads].bind_shapes(
        {n: side.shape for n, side in sides.items()}, None if mask is None else {name: mask}
    )
    placed, key = bound.binding_state.get(_OnLayouts), tuple(side.placement for side in sides.values())
    if key not in placed:
        if len(placed) >= _MAX_KEPT:
            placed.clear()
        placed[key] = bound.with_layouts({n: _ranges(side.placement) for n, side in sides.items()})
    return placed[key], name


def _spec_for(compiled: Compiled, name: str, rule: MaskRule, heads: Heads, sequences: list[str]) -> Compiled:
    tp = compiled.spec.topology.tp
    layer = Attention(
        sequence=sequences[0],
        kv_sequence=sequences[-1],
        heads=heads.heads * tp,
        kv_heads=heads.kv_heads * tp,
        head_dim=heads.head_dim,
        value_dim=heads.value_dim,
        mask="causal" if rule.causal else "full",
        window=rule.window,
        chunk=rule.chunk,
    )
    # The layout is only what `auto` assumes when it picks a strategy. Under `inputs: local` the call runs at home.
    sequence = Sequence(layout="zigzag" if rule.causal else "contiguous")
    assumed = dict.fromkeys(sequences, Sequence() if compiled.spec.inputs == "local" else sequence)
    # All that names one of the model's own sequences is left out.
    update: dict[str, object] = {"model": None, "batch": None, "mixers": {}, "tensors": {}}
    update |= {"sequences": assumed, "attention": {name: layer}}
    return compiled.with_spec(compiled.user_spec.model_copy(update=update))


def _ranges(placement: Placement) -> RangeTable:
    starts = ints(np.flatnonzero(np.diff(placement.owner, prepend=-1)))
    stops = np.append(starts[1:], placement.size)
    return RangeTable.of(placement.table.group.size, ints(placement.owner[starts]), starts, stops)
