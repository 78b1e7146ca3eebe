"""Masks as lists of ranges, in the four kinds that MagiAttention uses."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planner.errors import SpecError
from planner.ir.bands import UNBOUNDED, Bands
from planner.ir.ranges import Ints, ints
from planner.spec import values

_KINDS = ("full", "causal", "inverse", "band")
_read_kind = values.choice(_KINDS, {"invcausal": "inverse", "inv_causal": "inverse", "bicausal": "band"})
_read_position = values.whole(0, values.MAX_TOKENS)


@dataclass(frozen=True, repr=False)
class Slices:
    """What `planner.slices` returns. It is compared by content. queries, keys: the least lengths that it fits."""

    bands: Bands = field(compare=False)
    queries: int
    keys: int
    digest: bytes

    def check(self, name: str, *, queries: int, keys: int) -> None:
        for side, reached, length in (("query", self.queries, queries), ("key", self.keys, keys)):
            if reached > length:
                raise SpecError(
                    f"A slice of {name} has a {side} range that ends at {reached:,}, but the sequence has {length:,} "
                    "tokens. Give positions in the whole sequence, and bind its length."
                )

    def lower(self, query_points: Ints, key_points: Ints) -> Bands:
        """As for a dense mask, which needs to know where shards end. Slices are bands already."""
        return self.bands

    def __repr__(self) -> str:
        return f"slices({int(self.bands.pairs().sum()):,} pairs)"


def slices(ranges: Iterable[tuple[int, int, int, int, str]]) -> Slices:
    """Describe a mask by ranges of queries and keys, for `Plan.bind`. Nothing of size S x S is built.

    A pair that is in several slices counts once. Not collective.

    Args:
        ranges: Each is `(q0, q1, k0, k1, kind)`: the queries [q0, q1) see the keys [k0, k1), as the kind says.
            `full` is the whole rectangle. Under `causal` the last query sees all of the keys, and each query before it
            one fewer. Under `inverse` the first query sees all, and each query after it loses the first key that is
            left. `band` is the pairs that are in both.

    Returns:
        A mask for `masks=`. It holds for all rows and heads, and is ANDed with the spec's mask.

    Raises:
        SpecError: An entry is not such a tuple.

    Example:
        >>> shared = planner.slices([(0, 900, 0, 900, "causal"), (900, 970, 0, 970, "causal")])
        >>> plan.bind({"text": 970}, masks={"decoder": shared})
    """
    if isinstance(ranges, str | bytes) or not isinstance(ranges, Iterable):
        raise SpecError(f"slices takes a list of (q0, q1, k0, k1, kind), not {type(ranges).__name__}.")
    table = ints([_read(number, entry) for number, entry in enumerate(ranges, 1)]).reshape(-1, 5)
    q0, q1, k0, k1, kind = table.T
    causal, inverse = (np.isin(kind, (_KINDS.index(name), _KINDS.index("band"))) for name in ("causal", "inverse"))
    offsets = {"min_offset": np.where(causal, q1 - k1, -UNBOUNDED), "max_offset": np.where(inverse, q0 - k0, UNBOUNDED)}
    bands = Bands.of((q0, q1), (k0, k1), **offsets).disjoint()
    return Slices(bands, int(q1.max(initial=0)), int(k1.max(initial=0)), hashlib.sha256(table.tobytes()).digest())


def _read(number: int, entry: Any) -> tuple[int, ...]:
    items = values.as_list(entry)
    if items is None or len(items) != 5:
        raise SpecError(f'Slice {number} is {entry!r}. Write (q0, q1, k0, k1, kind), like (0, 8, 0, 8, "causal").')
    parsed = []
    for label, item in zip(("q0", "q1", "k0", "k1", "kind"), items, strict=True):
        try:
            parsed.append(_KINDS.index(_read_kind(item)) if label == "kind" else _read_position(item))
        except ValueError as error:
            raise SpecError(f"In slice {number}, {label} {error}") from None
    if parsed[0] > parsed[1] or parsed[2] > parsed[3]:
        raise SpecError(f"Slice {number} is {entry!r}, which ends before it starts. The order is q0, q1, k0, k1.")
    return tuple(parsed)
