"""Size classes of batches. A class is searched on a made-up batch, so no real one decides for the others."""

from collections.abc import Mapping
from itertools import cycle
from operator import mul
from typing import NamedTuple

from planner.ir.batch_shape import Row, Shape
from planner.ir.trees import depths

# Uneven, so that no layout looks balanced by luck.
_PATTERN = (1.0, 0.23, 0.61, 0.07, 0.37, 0.13)
_TYPICAL = sum(size * size for size in _PATTERN) / sum(_PATTERN)
_FINEST_PACKING = 5


class SizeBucket(NamedTuple):
    """packing: a token's document holds about 4 ** -packing of its row, and 0 means one document.
    padding, prefix: quarters of the tokens. prefix is None where the rows have none.
    """

    length: int
    rows: int
    packing: int
    padding: int
    prefix: int | None

    @classmethod
    def of(cls, shape: Shape, rows: int, *, bits: int) -> "SizeBucket":
        """Sizes are rounded up to `bits` binary digits. Integers alone decide, so that all ranks agree."""
        tokens, packing = shape.length * len(shape.rows), 0
        if shape.packed:
            squares, packing = sum(size * size for row in shape.rows for size in row.documents), 1
            for row in (row for row in shape.rows if row.parents):
                squares += 2 * sum(map(mul, row.documents, depths(row.documents, row.parents)))
            while packing < _FINEST_PACKING and 2 * squares * 4**packing < tokens * shape.length:
                packing += 1
        padded = sum(stop - start for row in shape.rows for start, stop in row.padding)
        prefix = sum(sum(map(min, row.prefixes, row.documents)) for row in shape.rows)
        quarters = 4 * prefix // tokens if shape.rows[0].prefixes else None
        padding = min(-(-4 * padded // tokens), 3)
        return cls(_round_up(shape.length, bits), _round_up(rows, bits), packing, padding, quarters)


def stand_ins(classes: Mapping[str, SizeBucket]) -> dict[str, Shape]:
    """A batch of these classes. All sequences get the documents of the first, since cross-attention pairs them."""
    first = next(iter(classes.values()))
    shares: list[float] = []
    sizes = cycle(_PATTERN)
    while sum(shares) < 1:
        shares.append(min(next(sizes) / _TYPICAL / 4**first.packing, 1.0))
    shares = shares[: min(each.length for each in classes.values())]
    return {name: Shape((_row(each, shares),), first.rows) for name, each in classes.items()}


def _row(size: SizeBucket, shares: list[float]) -> Row:
    real = max(size.length * (4 - size.padding) // 4, len(shares))
    spare, total = real - len(shares), sum(shares)
    documents = [1 + int(spare * share / total) for share in shares]
    prefixes = () if size.prefix is None else tuple(document * size.prefix // 4 for document in documents)
    documents[-1] += size.length - sum(documents)
    return Row(tuple(documents), ((real, size.length),) if real < size.length else (), prefixes)


def _round_up(number: int, bits: int) -> int:
    unit = 1 << max(number.bit_length() - bits, 0)
    return -(-number // unit) * unit
