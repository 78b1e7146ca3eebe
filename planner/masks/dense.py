"""Boolean masks of any pattern, lowered to full and partial blocks."""

import hashlib
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.errors import SpecError
from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, ints

_EMPTY, _FULL, _PARTIAL = 0, 1, 2
_LARGEST_BLOCK = 128
_FEWEST_BLOCKS = 16


@dataclass(frozen=True)
class GeneralMask:
    """A private copy of a user's mask, compared by content. visible: [rows or 1, heads or 1, Sq, Sk]."""

    visible: NDArray[np.bool_] = field(compare=False)
    digest: bytes

    @classmethod
    def read(cls, name: str, mask: Any, *, queries: int, keys: int, heads: int) -> "GeneralMask":
        """Take an array or a tensor on any device."""
        if not str(getattr(mask, "dtype", "")).endswith("bool"):
            found = getattr(mask, "dtype", type(mask).__name__)
            raise SpecError(f"The mask of {name} is {found}. Pass a bool tensor in which True means visible.")
        array = np.array(mask.cpu().numpy() if hasattr(mask, "cpu") else mask)
        if array.ndim not in (2, 4):
            raise SpecError(
                f"The mask of {name} has {array.ndim} dims. Pass [Sq, Sk] or [batch, heads, Sq, Sk]; "
                "for one mask a row, that is mask[:, None]."
            )
        array = array[None, None] if array.ndim == 2 else array
        if any(got not in (1, want) for got, want in zip(array.shape[1:], (heads, queries, keys), strict=True)):
            raise SpecError(
                f"The mask of {name} has shape {list(mask.shape)}, which does not fit {heads} heads, {queries} "
                f"queries and {keys} keys. Pass the mask of the whole sequence, not of a shard."
            )
        digest = hashlib.sha256(repr(array.shape).encode() + np.packbits(array).tobytes()).digest()
        return cls(array, digest)

    def lower(self, query_points: Ints, key_points: Ints) -> Bands:
        """Bands that cover the visible pairs. Blocks end at the given points, the last being the length."""
        rows, heads = self.visible.shape[:2]
        q_cuts, k_cuts = _grid(query_points), _grid(key_points)
        visible = np.broadcast_to(self.visible, (rows, heads, q_cuts[-1], k_cuts[-1]))
        blocks = []
        for row in range(rows):
            # Runs of like blocks in a strip of queries, grown downwards for as long as they repeat.
            opened: dict[tuple[int, int, int], int] = {}
            for q0, q1 in pairwise([*q_cuts.tolist(), int(q_cuts[-1])]):
                runs = _runs(visible[row, :, q0:q1], k_cuts) if q0 < q1 else []
                for k0, k1, kind in sorted(opened.keys() - set(runs)):
                    first = opened.pop((k0, k1, kind))
                    blocks.append((first, q0, k0, k1, row if rows > 1 else ALL_ROWS, kind == _PARTIAL))
                for run in runs:
                    opened.setdefault(run, q0)
        table = ints(blocks).reshape(-1, 6).T
        return Bands.of((table[0], table[1]), (table[2], table[3]), row=table[4], partial=table[5])

    def count(self, tile: tuple[int, ...], *, rows: int, heads: range) -> int:
        """The visible (query, key, head) triples of one tile, given as the columns of `Bands`."""
        q0, q1, k0, k1, min_offset, max_offset, row = tile[:7]
        own_rows = slice(None) if row == ALL_ROWS else slice(row, row + 1)
        wanted = (own_rows, slice(heads.start, heads.stop), slice(q0, q1), slice(k0, k1))
        part = self.visible[tuple(s if n > 1 else slice(None) for s, n in zip(wanted, self.visible.shape, strict=True))]
        inside = np.tri(q1 - q0, k1 - k0, q0 - k0 - min_offset, bool) & ~np.tri(
            q1 - q0, k1 - k0, q0 - k0 - max_offset - 1, bool
        )
        copies = (rows if row == ALL_ROWS else 1) * len(heads) // max(part.shape[0] * part.shape[1], 1)
        return int(np.count_nonzero(part & inside)) * copies


def block_size(length: int) -> int:
    return min(_LARGEST_BLOCK, 1 << max(2, (length // _FEWEST_BLOCKS).bit_length() - 1))


def _grid(points: Ints) -> Ints:
    length = int(points.max())
    return np.union1d(points, np.arange(0, length, block_size(length)))


def _runs(strip: NDArray[np.bool_], cuts: Ints) -> list[tuple[int, int, int]]:
    """(k0, k1, kind) of each run of full or of partial blocks in a strip of [heads, queries, keys]."""
    some = np.logical_or.reduceat(strip.any(axis=(0, 1)), cuts[:-1])
    every = np.logical_and.reduceat(strip.all(axis=(0, 1)), cuts[:-1])
    kinds = np.where(every, _FULL, np.where(some, _PARTIAL, _EMPTY))
    changes = np.flatnonzero(np.diff(kinds, prepend=-1, append=-1))
    return [(int(cuts[a]), int(cuts[b]), int(kinds[a])) for a, b in pairwise(changes) if kinds[a] != _EMPTY]
