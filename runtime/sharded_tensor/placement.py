"""Which rank of a CP group stores each index of a tensor's split dim, and how rows travel between two such choices."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd, lcm, prod
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runtime.base.torch_internals import traced
from runtime.base.upload import upload
from runtime.comm.transport import Group

T = TypeVar("T")

_MAX_CACHED = 512


class Placement:
    """The owner of each index. A rank stores its indices in ascending order.

    Eight tokens in a zigzag over two ranks:   index  0 1 2 3 4 5 6 7
                                               owner  0 0 1 1 1 1 0 0     rank 0 stores 0 1 6 7

    Make them with `Placements.of`. Equal placements of one sequence are one object.
    """

    def __init__(self, table: "Placements", key: bytes) -> None:
        self.table, self._key, self.owner = table, key, np.frombuffer(key, np.int16)
        self.indices = np.flatnonzero(self.owner == table.group.index)
        self.size, self.count = len(self.owner), len(self.indices)
        self._cache: dict[Hashable, Any] = {}

    def matches(self, other: "Placement") -> bool:
        return self is other or self._key == other._key

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keep what follows from this placement alone, for as long as it lives."""
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            self._cache[key] = make()
        return cast(T, self._cache[key])

    def index(self, device: torch.device, rank: int | None = None) -> Tensor:
        """The indices that a rank stores, by default this one."""
        rank = self.table.group.index if rank is None else rank
        return self.cached(("index", device, rank), lambda: upload(np.flatnonzero(self.owner == rank), device))

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """A copy of this rank's part."""
        with traced(f"split {self.table.sequence}"):
            return whole.index_select(dim, self.index(whole.device))

    def count_below(self, index: int) -> int:
        """How many of this rank's indices come before `index`."""
        return int(np.searchsorted(self.indices, index))

    def local_shape(self, shape: Sequence[int], dim: int) -> tuple[int, ...]:
        return (*shape[:dim], self.count, *shape[dim + 1 :])

    def sliced(self, start: int, stop: int, step: int = 1) -> "Placement":
        return self.cached(("slice", start, stop, step), lambda: self.table.of(self.owner[start:stop:step]))

    def tiled(self, rows: int) -> "Placement":
        """That of [rows, this dim], flattened."""
        return self.cached(("tile", rows), lambda: self.table.of(np.tile(self.owner, rows)))

    def reshaped(
        self, shape: Sequence[int], dim: int, new_shape: Sequence[int], lengths: Sequence[int]
    ) -> "tuple[int, Placement] | None":
        """The dim of `new_shape` whose index alone decides an element's owner, and its placement.

        lengths: those of the batch's sequences. Where several dims would do, one of such a size is taken.
        """
        if 0 in shape:
            return None
        outer, inner, found = prod(shape[:dim]), prod(shape[dim + 1 :]), []
        one_owner = bool((self.owner == self.owner[0]).all())
        for at, size in enumerate(new_shape):
            step = prod(new_shape[at + 1 :])
            overlaps = step < inner * self.size and inner < step * size
            if one_owner:
                owner = np.full(size, self.owner[0])
            elif overlaps:
                # Compare the two patterns over one common period, in units that both repeat.
                unit, period = gcd(inner, step), lcm(inner * self.size, step * size)
                grid = np.tile(self.owner.repeat(inner // unit), period // (inner * self.size))
                grid = grid.reshape(-1, size, step // unit)
                if not (grid == grid[:1, :, :1]).all():
                    continue
                owner = grid[0, :, 0]
            else:
                continue
            unmoved = size == self.size and prod(new_shape[:at]) == outer
            found.append(((unmoved, overlaps, size in lengths, -abs(at - dim) * unmoved, at), at, owner))
        if not found:
            return None
        _, at, owner = max(found, key=lambda candidate: candidate[0])
        return at, self.table.of(owner)


class Placements:
    """The placements in use for the tokens of one sequence. What is derived from a placement stays in its table."""

    def __init__(self, group: Group, sequence: str) -> None:
        self.group, self.sequence = group, sequence
        self._known: WeakValueDictionary[bytes, Placement] = WeakValueDictionary()

    def of(self, owner: ArrayLike) -> Placement:
        key = np.asarray(owner, np.int16).tobytes()
        placement = self._known.get(key)
        if placement is None:
            placement = self._known[key] = Placement(self, key)
        return placement

    def even(self, size: int) -> Placement:
        """Consecutive runs of nearly equal length."""
        return self.of(np.arange(size) * self.group.size // max(size, 1))


def redistribute(local: Tensor, dim: int, source: Placement, target: Placement | None) -> Tensor:
    """This rank's part under `target`, or the whole tensor for None. Collective. The result is contiguous."""
    group, device = source.table.group, local.device

    def routes() -> list[tuple[Tensor, Tensor]]:
        """For each rank: the local rows that it needs, and where the rows that it sends belong."""
        senders = source.owner if target is None else source.owner[target.indices]
        wanted = [
            source.indices >= 0 if target is None else target.owner[source.indices] == r for r in range(group.size)
        ]
        pairs = ((np.flatnonzero(rows), np.flatnonzero(senders == rank)) for rank, rows in enumerate(wanted))
        return [(upload(rows, device), upload(slots, device)) for rows, slots in pairs]

    # Either end may be a short-lived placement that follows the data, and the entry must go with it.
    by_source = (target or source).cached((target is None, device), WeakKeyDictionary[Placement, Any])
    if source not in by_source:
        by_source[source] = routes()
    table = by_source[source]
    local = local.resolve_conj().contiguous()
    parts = [local if len(rows) == source.count else local.index_select(dim, rows) for rows, _ in table]
    step = "gather" if target is None else "move"
    with traced(f"{step} {source.table.sequence}"):
        received = _all_to_all(group, parts, dim, [len(slots) for _, slots in table], step)
    out = local.new_empty(*local.shape[:dim], source.size if target is None else target.count, *local.shape[dim + 1 :])
    for (_, slots), part in zip(table, received, strict=True):
        out.index_copy_(dim, slots, part)
    return out


def reduce_scatter_mean(whole: Tensor, dim: int, placement: Placement) -> Tensor:
    """This rank's part of the mean of the ranks' tensors. Collective."""
    group = placement.table.group
    parts = [whole.index_select(dim, placement.index(whole.device, rank)).contiguous() for rank in range(group.size)]
    first, *others = _all_to_all(group, parts, dim, [placement.count] * group.size, "reduce-scatter")
    total = first.to(torch.promote_types(first.dtype, torch.float32), copy=True)
    for part in others:
        total += part
    return total.div_(group.size).to(whole.dtype)


def _all_to_all(group: Group, parts: list[Tensor], dim: int, counts: list[int], step: str) -> list[Tensor]:
    """Send each rank its part, and return what each has sent, which has `counts` entries along `dim`."""
    like = parts[group.index]
    received = [
        like if rank == group.index else like.new_empty(*like.shape[:dim], count, *like.shape[dim + 1 :])
        for rank, count in enumerate(counts)
    ]

    def messages(tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        kept = ((rank, x) for rank, x in enumerate(tensors) if rank != group.index and x.numel())
        return [(rank, x.as_strided([x.numel()], [1]).view(torch.uint8)) for rank, x in kept]

    group.post(step, messages(parts), messages(received), like.device)()
    return received
