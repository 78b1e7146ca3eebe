"""What the layer types ask of a sequence's layout."""

from dataclasses import dataclass

from planner.ir.bands import ALL_ROWS, Bands
from planner.spec.resolve import Heads, heads_of
from planner.spec.schema import Attention


@dataclass(frozen=True, eq=False)
class AttentionWorkload:
    """One layer type.

    pair_cost, key_cost: what a pair and a fetched key cost over all its layers, relative to other layer types.
    cross: the keys belong to another sequence. general: a general mask is bound.
    """

    mask: Bands
    pair_cost: int
    key_cost: int
    cross: bool
    general: bool

    @classmethod
    def of(cls, layer: Attention, mask: Bands, *, rows: int, general: bool) -> "AttentionWorkload":
        sizes = heads_of(layer, 1) or Heads(1, 1, 1, 1)
        cost = (layer.layers or 1) * (sizes.head_dim + sizes.value_dim)
        copies = rows if (mask.row == ALL_ROWS).all() else 1
        return cls(
            mask, cost * sizes.heads * copies, cost * sizes.kv_heads, layer.sequence != layer.kv_sequence, general
        )
