"""Random streams: one for each rank in sharded code, and one that a CP group shares in replicated code."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

SEEDS = 1 << 62


def derive_seed(*parts: object) -> int:
    """A seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") % SEEDS


def draw_seed() -> int:
    """The next number of torch's host generator, which activation checkpointing replays."""
    return int(torch.randint(SEEDS, (), device="cpu"))


def peek_seed() -> int:
    """What `draw_seed` would return, leaving the generator as it is."""
    state = torch.default_generator.get_state()
    seed = draw_seed()
    torch.default_generator.set_state(state)
    return seed


def generators_of(device: torch.device) -> list[torch.Generator]:
    """The host's default generator, and the device's where it has one."""
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index or 0]]


@contextmanager
def stream(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from the stream of `seed` inside.

    The caller's own stream moves on by one draw if any number was used, so that the next `peek_seed`
    differs. Otherwise it is untouched, and a program without dropout draws what it draws on one device.
    """
    generators = generators_of(device)
    outer = [generator.get_state() for generator in generators]
    fresh = [generator.manual_seed(seed).get_state() for generator in generators]
    try:
        yield
    finally:
        used = any(not torch.equal(g.get_state(), state) for g, state in zip(generators, fresh, strict=True))
        for generator, state in zip(generators, outer, strict=True):
            generator.set_state(state)
        if used:
            draw_seed()
