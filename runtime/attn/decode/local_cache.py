"""The tokens of a KV cache that one rank holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Room for this many more tokens is made at a time, so that a new token seldom copies the old ones.
_SPARE = 256


class Held:
    """keys, values: [rows, heads, tokens, dim]. real: [rows, tokens], False at padding. positions: ascending.

    oldest: the tokens before this position are left out.
    """

    def __init__(self, keys: Tensor, values: Tensor, real: Tensor, positions: Tensor, oldest: int) -> None:
        self._keys, self._values, self._real = keys, values, real.to(keys.device)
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
        return self._real[:, self._start : self._stop]

    @property
    def positions(self) -> Tensor:
        return self._positions[self._start : self._stop]

    @contextmanager
    def adding(self, keys: Tensor, values: Tensor, positions: range) -> Iterator[None]:
        """The new tokens stay only if the block succeeds."""
        if self._stop + len(positions) > len(self._positions):
            self._move(spare=len(positions) + _SPARE)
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
