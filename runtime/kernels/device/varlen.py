"""The queries or the keys of one kernel call: how they are read, and how the call's results go back."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.backend import Ints, expand
from runtime.base.online_softmax import Partial
from runtime.base.upload import upload
from runtime.kernels.accumulators import Accumulator, PartialResult

# Up to this many runs are copied one by one, which needs no index and moves the fewest bytes.
_FEW_RUNS = 4


class Span(NamedTuple):
    """One range of tokens in some rows of the batch."""

    rows: slice
    tokens: slice

    @property
    def in_order(self) -> bool:
        return True

    def read(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows, self.tokens]

    def merge(self, result: PartialResult, out: Tensor, lse: Tensor) -> None:
        result.part(*self).merge(out, lse)

    def add(self, total: Accumulator, part: Tensor) -> None:
        total[self.rows, self.tokens].add_(part)


class _Return(NamedTuple):
    """Packed tokens for a range of the rank's own. absent: [tokens, 1, 1], True where the pack has none."""

    target: slice
    source: slice | Tensor
    absent: Tensor | None = None

    def read(self, packed: Tensor, filler: float) -> Tensor:
        if isinstance(self.source, slice):
            return packed[0, self.source]
        part = packed[0].index_select(0, self.source)
        return part if self.absent is None else part.masked_fill_(self.absent, filler)


class PackedRanges:
    """Ranges of tokens laid end to end as [1, tokens, heads, dim]. They count through all rows, and may overlap.

    Results go back by gathers, in waves in which no token comes twice. A scatter would need atomic
    additions, whose order differs from run to run.
    """

    def __init__(self, starts: Ints, stops: Ints, device: torch.device) -> None:
        self.lengths, self._device = stops - starts, device
        self.cu_seqlens = np.concatenate([[0], np.cumsum(self.lengths)])
        self.max_seqlen = int(self.lengths.max())
        first = np.flatnonzero(np.append(True, starts[1:] != stops[:-1]))
        # Ranges that follow one another make one run: its start, its stop and its place in the pack.
        self._runs = np.stack(
            [starts[first], stops[np.append(first[1:], len(stops)) - 1], self.cu_seqlens[first]], axis=1
        )
        self.in_order = len(self._runs) == 1

    @cached_property
    def device_cu_seqlens(self) -> Tensor:
        return upload(self.cu_seqlens.astype(np.int32), self._device)

    @property
    def tokens(self) -> Ints:
        """The rank's own index of each packed token."""
        return expand(self._runs[:, 0], self._runs[:, 1])[1]

    def read(self, tensor: Tensor) -> Tensor:
        flat = tensor.flatten(0, 1)
        if len(self._runs) > _FEW_RUNS:
            return flat.index_select(0, self._index)[None]
        parts = [flat[start:stop] for start, stop, _ in self._runs.tolist()]
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[None]

    def merge(self, result: PartialResult, out: Tensor, lse: Tensor) -> None:
        flat = Partial(*map(_flat_view, result))
        for back in self._returns:
            flat.part(back.target).merge(back.read(out, 0), back.read(lse, -torch.inf))

    def add(self, total: Accumulator, part: Tensor) -> None:
        flat = _flat_view(total)
        for back in self._returns:
            flat[back.target].add_(back.read(part, 0))

    @cached_property
    def _index(self) -> Tensor:
        return upload(self.tokens, self._device)

    @cached_property
    def _returns(self) -> list[_Return]:
        waves: list[list[list[int]]] = []
        for run in sorted(self._runs.tolist()):
            wave = next((wave for wave in waves if wave[-1][1] <= run[0]), None)
            if wave is None:
                waves.append([run])
            else:
                wave.append(run)
        return [back for wave in waves for back in self._wave(wave)]

    def _wave(self, runs: list[list[int]]) -> Iterator[_Return]:
        if len(runs) <= _FEW_RUNS:
            yield from (_Return(slice(start, stop), slice(at, at + stop - start)) for start, stop, at in runs)
            return
        (starts, stops, places), first, last = np.array(runs).T, runs[0][0], runs[-1][1]
        run, token = expand(starts, stops)
        source = np.full(last - first, -1)
        source[token - first] = token + (places - starts)[run]
        absent = upload(source[:, None, None] < 0, self._device) if len(token) < len(source) else None
        yield _Return(slice(first, last), upload(source.clip(min=0), self._device), absent)


def _flat_view(total: Accumulator) -> Tensor:
    """`flatten` could copy, and so does `Tensor.view` under MindSpeed. What is added would then be lost."""
    whole = total[()]
    flat: Tensor = torch.ops.aten.view(whole, [-1, *whole.shape[2:]])
    return flat
