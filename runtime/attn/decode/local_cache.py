"""The tokens of a KV cache that one rank holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

# Room is doubled, within these limits, so that a new token seldom copies the old ones.
_LEAST_SPARE, _MOST_SPARE = 16, 256


class Readers(NamedTuple):
    """Where rows of the batch share rows of keys.

    sources: for each row of the batch, its row of keys. rows: [rows of keys, most readers], filled up by repeating.
    places: for each row of the batch, its index in the flattened `rows`.
    """

    sources: Tensor
    rows: Tensor
    places: Tensor

    @classmethod
    def of(cls, sources: Tensor) -> "Readers":
        """sources: they leave out no row of keys."""
        counts, order = sources.bincount(), sources.argsort(stable=True)
        firsts, width = counts.cumsum(0) - counts, int(counts.max())
        columns = torch.arange(width, device=sources.device).minimum(counts[:, None] - 1)
        return cls(sources, order[firsts[:, None] + columns], sources * width + order.argsort() - firsts[sources])


class Held:
    """keys, values: [rows, heads, tokens, dim]. real: [rows, tokens], False at padding. positions: ascending.

    oldest: the tokens before this position are left out. readers: None where each row of the batch has its own.
    """

    def __init__(self, keys: Tensor, values: Tensor, real: Tensor, positions: Tensor, oldest: int) -> None:
        self._keys, self._values, self._real = keys, values, real.to(keys.device)
        self.has_padding = not real.all()
        self.readers: Readers | None = None
        # The copy on the host lets a window move on without waiting for the device.
        self._host_positions, self._positions = positions, positions.to(keys.device)
        self._start, self._stop = 0, len(positions)
        self.forget_before(oldest)
        # A view would keep alive all that it was cut from, such as a fused projection.
        self._move(spare=0)

    @property
    def keys(self) -> Tensor:
        return self._keys[:, :, self._start : self._stop]

    @property
    def values(self) -> Tensor:
        return self._values[:, :, self._start : self._stop]

    @property
    def real(self) -> Tensor:
        """For each row of the batch."""
        return self.for_each_row(self._real[:, self._start : self._stop])

    @property
    def positions(self) -> Tensor:
        return self._positions[self._start : self._stop]

    def for_each_row(self, x: Tensor) -> Tensor:
        return x if self.readers is None else x[self.readers.sources]

    def emptied(self) -> "Held":
        """With the same rows, and no token."""
        return Held(self.keys[:, :, :0], self.values[:, :, :0], self.real[:, :0], self._host_positions[:0], 0)

    @contextmanager
    def adding(self, keys: Tensor, values: Tensor, positions: range) -> Iterator[None]:
        """The new tokens stay only if the block succeeds."""
        if self._stop + len(positions) > len(self._positions):
            self._move(spare=len(positions) + min(max(self._stop - self._start, _LEAST_SPARE), _MOST_SPARE))
        new = slice(self._stop, self._stop + len(positions))
        if positions:
            self._keys[:, :, new], self._values[:, :, new], self._real[:, new] = keys, values, True
            for table in (self._host_positions, self._positions):
                table[new] = torch.arange(positions.start, positions.stop, positions.step, device=table.device)
        self._stop = new.stop
        try:
            yield
        except BaseException:
            self._stop = new.start
            raise

    def forget_before(self, position: int) -> None:
        self._start += int(torch.searchsorted(self._host_positions[self._start : self._stop], position))

    def select_rows(self, rows: Tensor) -> None:
        with torch.inference_mode(False):
            self._keys, self._values, self._real = self._keys[rows], self._values[rows], self._real[rows]

    def share_rows(self, rows: Tensor) -> None:
        """As `select_rows`, but a row that is named several times is held once. No token may be added afterwards."""
        kept, sources = (rows if self.readers is None else self.readers.sources[rows]).unique(return_inverse=True)
        if len(kept) < len(self._keys):
            self.select_rows(kept)
        self.readers = Readers.of(sources)

    def _move(self, *, spare: int) -> None:
        count = self._stop - self._start

        def moved(x: Tensor, dim: int) -> Tensor:
            # A tensor made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                room = x.new_zeros(*x.shape[:dim], count + spare, *x.shape[dim + 1 :])
            room.narrow(dim, 0, count).copy_(x.narrow(dim, self._start, count))
            return room

        self._keys, self._values, self._real = moved(self._keys, 2), moved(self._values, 2), moved(self._real, 1)
        self._host_positions, self._positions = moved(self._host_positions, 0), moved(self._positions, 0)
        self._start, self._stop = 0, count
