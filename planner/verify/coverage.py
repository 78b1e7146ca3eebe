"""Each visible (query, key, head) triple is computed exactly once, on a rank that holds its data.

Counting pairs one by one would take S x S steps. Write a set of pairs as the polynomial with a term
x^q y^k for each. Multiplied by (1 - y)(1 - x)(1 - xy), a band shrinks to a few terms at its corners. A product of
polynomials is 0 only if a factor is, so the tiles equal the mask exactly when their corners cancel the mask's.
The lowest term that is left names the first pair that is wrong.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from planner.errors import VerificationError
from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, ints
from planner.ir.steps import Attend
from planner.verify.tables import Tables

# The exponents (q, k) of a term are packed in one integer.
_X = 1 << 32
_XY = _X + 1
_STEPS_IN_A_BATCH = 32


class _Polynomial(NamedTuple):
    exponents: Ints
    factors: Ints

    def shifted(self, by: int, sign: int) -> "_Polynomial":
        return _Polynomial(self.exponents + by, self.factors * sign)


def check_coverage(steps: list[Attend], tables: Tables, mask: Bands, heads: int, kv_heads: int) -> None:
    for step in steps:
        _check_held(step, tables, heads // kv_heads)
    # For each row and kind of band, and each range of heads.
    corners: dict[int, dict[tuple[int, int], list[_Polynomial]]] = defaultdict(lambda: defaultdict(list))
    whole = (mask, np.tile([0, heads], (mask.size, 1)), -1)
    for bands, head_ranges, sign in chain([whole], _batches(steps, tables)):
        (first, last), kinds = head_ranges.T, (bands.row + 1) * 2 + bands.partial
        for own in _groups((kinds << 34) + (first << 17) + last):
            terms = _corners(bands if len(own) == bands.size else bands.select(own)).shifted(0, sign)
            corners[int(kinds[own[0]])][int(first[own[0]]), int(last[own[0]])].append(terms)
    for kind, by_heads in sorted(corners.items()):
        sums = {edges: _sum(terms) for edges, terms in by_heads.items()}
        for head in sorted({edge for edges in sums for edge in edges} - {heads}):
            excess = _sum([terms for (a, b), terms in sums.items() if a <= head < b])
            if len(excess.exponents):
                (q, k), row = divmod(int(excess.exponents[0]), _X), kind // 2 - 1
                fault = "is never computed" if excess.factors[0] < 0 else "is computed twice, or is not visible"
                where = "" if row == ALL_ROWS else f" in row {row}"
                raise VerificationError(f"The pair of query {q} and key {k} for head {head}{where} {fault}.")


def _batches(steps: list[Attend], tables: Tables) -> Iterator[tuple[Bands, Ints, int]]:
    """Tiles and their heads, a few steps at a time. Most corners cancel among those, so little is kept."""
    for start in range(0, len(steps), _STEPS_IN_A_BATCH):
        each = [(tables.tiles(step.tiles), step.queries.heads) for step in steps[start : start + _STEPS_IN_A_BATCH]]
        head_ranges = np.concatenate([heads.take(tiles.rank, axis=0) for tiles, heads in each])
        yield Bands.concat([tiles for tiles, _ in each]), head_ranges, 1


def _check_held(step: Attend, tables: Tables, group: int) -> None:
    tiles = tables.tiles(step.tiles)
    heads, kv_heads = (held.heads.take(tiles.rank, axis=0) for held in (step.queries, step.keys))
    low, high = (
        np.maximum(tiles.min_offset, tiles.q0 - tiles.k1 + 1),
        np.minimum(tiles.max_offset, tiles.q1 - 1 - tiles.k0),
    )
    conditions = {
        "queries that it does not hold": tables.held(step.queries).holds(tiles.rank, tiles.q0, tiles.q1),
        "keys that it does not hold": tables.held(step.keys).holds(tiles.rank, tiles.k0, tiles.k1),
        "KV heads that it does not hold": (kv_heads[:, 0] * group <= heads[:, 0])
        & (heads[:, 1] <= kv_heads[:, 1] * group),
        "no head": heads[:, 0] < heads[:, 1],
        # Kernels are promised that every query of a tile sees a key.
        "a query that sees no key": (low <= high) & (tiles.q0 - tiles.k0 >= low) & (tiles.q1 - tiles.k1 <= high),
    }
    for fault, holds in conditions.items():
        for rank in tiles.rank[~holds][:1]:
            raise VerificationError(f"In step '{step.name}', rank {rank} has a tile with {fault}.")


def _groups(keys: Ints) -> Iterator[Ints]:
    """The indices of each set of equal keys."""
    order = np.argsort(keys, kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ()


def _corners(bands: Bands) -> _Polynomial:
    """Times (1 - y), a band is its left edge less its right edge. Each has a vertical and a diagonal part."""
    q0, q1, k0, k1, min_offset, max_offset = bands[:6]
    left_bend, right_bend = np.clip(k0 + max_offset + 1, q0, q1), np.clip(k1 + min_offset - 1, q0, q1)

    def edges(step: int, left: tuple[Ints, Ints, Ints], right: tuple[Ints, Ints, Ints]) -> _Polynomial:
        (a, b), (c, d) = (
            [(q * step + offset)[start < stop] for q in (start, stop)] for start, stop, offset in (left, right)
        )
        # The lowest bit carries the sign, since sorting numbers is far quicker than sorting indices.
        terms = np.sort(np.concatenate([2 * a + 1, 2 * b, 2 * c, 2 * d + 1]))
        return _collected(terms >> 1, 2 * (terms & 1) - 1)

    vertical = edges(_X, (q0, left_bend, k0), (right_bend, q1, k1))
    diagonal = edges(_XY, (left_bend, q1, -max_offset), (q0, right_bend, 1 - min_offset))
    return _sum([vertical, vertical.shifted(_XY, -1), diagonal, diagonal.shifted(_X, -1)])


def _sum(polynomials: list[_Polynomial]) -> _Polynomial:
    """With its terms in ascending order, and none that is 0."""
    exponents = np.concatenate([ints([]), *(each.exponents for each in polynomials)])
    factors = np.concatenate([ints([]), *(each.factors for each in polynomials)])
    order = np.argsort(exponents, kind="stable")
    return _collected(exponents[order], factors[order])


def _collected(exponents: Ints, factors: Ints) -> _Polynomial:
    starts = np.flatnonzero(np.diff(exponents, prepend=-1))
    totals = np.add.reduceat(factors, starts)
    return _Polynomial(exponents[starts][totals != 0], totals[totals != 0])
