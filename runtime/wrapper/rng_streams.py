"""The random numbers of one forward that mixes replicated and sharded code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runtime.base.rng import SEEDS, draw_seed, generators_of, peek_seed, stream


class Streams:
    """Run the whole forward inside `shared`, and code on a rank's own tokens inside `of_rank`.

    seed: one that the CP group agreed on. rank: this rank's number among those that hold other tokens.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._seed, self.rank, self._device = seed, rank, device
        self._generators, self._seeds_drawn, self._used = generators_of(device), 0, False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks of the group draw the same numbers inside."""
        with stream(self._seed, self._device):
            fresh = torch.default_generator.get_state()
            yield
            replay = torch.Generator().manual_seed(self._seed)
            torch.randint(SEEDS, (self._seeds_drawn,), generator=replay, device="cpu")
            if not self._used and torch.equal(replay.get_state(), torch.default_generator.get_state()):
                # Only the seeds of `of_rank` were drawn, which must not move the caller's stream.
                torch.default_generator.set_state(fresh)

    @contextmanager
    def of_rank(self, salt: int | None = None) -> Iterator[None]:
        """Each rank draws its own numbers inside, and the shared stream moves on alike whatever it draws.

        The seed comes from the shared stream, so a recomputation that restores that stream finds it again.
        salt: for code that only some ranks may run. It sets the seed apart, and the shared stream stays as it is.
        """
        seed = draw_seed() if salt is None else peek_seed() ^ salt
        self._seeds_drawn += salt is None
        outside = [generator.get_state() for generator in self._generators]
        # The host's generator reads only the low 32 bits of a seed.
        fresh = [g.manual_seed(seed + 0x9E3779B1 * (self.rank + 1)).get_state() for g in self._generators]
        try:
            yield
        finally:
            for generator, before, state in zip(self._generators, fresh, outside, strict=True):
                self._used = self._used or not torch.equal(generator.get_state(), before)
                generator.set_state(state)
