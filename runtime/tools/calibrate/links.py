"""Time messages among a ring of ranks, sent as the executor sends them."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import torch

from runtime.tools.calibrate.stopwatch import Stopwatch

_BURST = 10


def _poster(watch: Stopwatch, ring: list[int], shifts: list[int], size: int) -> Callable[[], Callable[[], None]]:
    """A function that starts a message of `size` bytes to the rank at each shift round the ring."""
    place, data = ring.index(watch.group.index), torch.zeros(size, dtype=torch.uint8, device=watch.device)

    def post() -> Callable[[], None]:
        sends = [(ring[(place + shift) % len(ring)], data) for shift in shifts]
        receives = [(ring[(place - shift) % len(ring)], torch.empty_like(data)) for shift in shifts]
        return watch.group.post("calibrate", sends, receives, watch.device)

    return post


def _small_transfer(watch: Stopwatch, ring: list[int]) -> tuple[float, float]:
    """The seconds that the host takes to post one send and one receive, and those until both have ended."""
    post, posting = _poster(watch, ring, [1], 64), []

    def burst() -> None:
        for _ in range(_BURST):
            start = perf_counter()
            wait = post()
            posting.append(perf_counter() - start)
            wait()

    whole = watch([burst])[0] / _BURST
    return min(median(posting), whole), whole


def measure_message(watch: Stopwatch, ring: list[int]) -> float:
    """The microseconds that the host spends on a send or a receive."""
    return _small_transfer(watch, ring)[0] / 2 * 1e6


def measure_link(watch: Stopwatch, ring: list[int], message_us: float) -> dict[str, float | None]:
    on_cpu, small = watch.device.type == "cpu", _small_transfer(watch, ring)[1]
    size, shifts = 1 << (23 if on_cpu else 27), list(range(1, min(len(ring), 8)))
    to_next, to_all = _poster(watch, ring, [1], size), _poster(watch, ring, shifts, size // len(shifts))
    square = torch.ones((256, 256) if on_cpu else (4096, 4096), device=watch.device)
    product = partial(torch.mm, square, square)
    one, every, each_product = watch([lambda: to_next()(), lambda: to_all()(), product])

    def compute() -> None:
        for _ in range(1 + int(3 * one / each_product)):
            product()

    def both() -> None:
        wait = to_next()
        compute()
        wait()

    alone, together = watch([compute, both])
    peer, whole = (size / max(seconds - small, seconds / 2) / 1e9 for seconds in (one, every))
    return {
        "gb_per_s": max(peer, whole) if len(shifts) > 1 else (peer + whole) / 2,
        "peer_gb_per_s": peer if len(shifts) > 1 and peer < 0.8 * whole else None,
        "latency_us": max(small * 1e6 - 2 * message_us, 0.0),
        "overlap": min(max(1 - (together - alone) / one, 0.0), 1.0),
    }
