"""The random numbers of one forward that mixes replicated and sharded code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runtime.base.rng import derive_seed, draw_seed, peek_seed, stream


class Streams:
    """Run the whole forward inside `shared`, and each sharded module inside `own`.

    seed: one that the CP group agreed on. rank: this rank's number.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._seed, self._rank, self._device = seed, rank, device
        self._next, self._drew = 0, False

    def replicated(self) -> "Streams":
        """For a forward in which nothing is sharded: `own` then draws the same numbers on all ranks."""
        return Streams(self._seed, 0, self._device)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks of the group draw the same numbers inside."""
        with stream(self._seed, self._device):
            fresh, self._next = torch.default_generator.get_state(), peek_seed()
            yield
            if not self._drew and peek_seed() == self._next:
                # Only the seeds of `own` were drawn, which must not move the caller's stream.
                torch.default_generator.set_state(fresh)

    @contextmanager
    def own(self) -> Iterator[None]:
        """Each rank draws its own numbers inside, and the stream outside moves on alike whatever it draws.

        The seed comes from the stream outside, so a recomputation that restores that stream finds it again.
        """
        self._drew |= peek_seed() != self._next
        seed = draw_seed()
        outside, self._next = torch.default_generator.get_state(), peek_seed()
        expected = self._next
        try:
            with stream(derive_seed(seed, self._rank), self._device):
                yield
        finally:
            self._drew |= peek_seed() != expected
            torch.default_generator.set_state(outside)
            self._next = expected
