"""What a step costs this rank. Nothing here makes the host wait for a device."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch


class Stopwatch:
    """Adds up spans of time: by the host's clock on a CPU, and by events in the queue of an accelerator."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._queued: list[tuple[torch.Event, torch.Event]] = []

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        if device.type in ("cpu", "meta"):
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        module = torch.get_device_module(device)
        start, stop = module.Event(enable_timing=True), module.Event(enable_timing=True)
        start.record(module.current_stream(device))
        yield
        stop.record(module.current_stream(device))
        self._queued.append((start, stop))

    def seconds(self) -> float | None:
        """None while the device has not got to the end of all spans."""
        while self._queued and self._queued[-1][1].query():
            start, stop = self._queued.pop()
            self._seconds += start.elapsed_time(stop) / 1000
        return None if self._queued else self._seconds


@dataclass
class Costs:
    """Of one forward and its backward."""

    attention: Stopwatch = field(default_factory=Stopwatch)
    stalls: Stopwatch = field(default_factory=Stopwatch)
    """The waits for transfers of tokens, keys and their gradients."""
    bytes_sent: int = 0
    """In those transfers."""
    host_seconds: float = 0.0
    host_waiting: float = 0.0
    """The part of them that the host spent in any call of another rank."""


class Meter:
    """Shared by the groups of one plan. Outside a wrapped model's forward and backward it measures nothing."""

    def __init__(self) -> None:
        self.costs: Costs | None = None
        self._began = 0.0

    def start(self, costs: Costs) -> None:
        self.costs, self._began = costs, time.perf_counter()

    def stop(self) -> None:
        if self.costs is not None:
            self.costs.host_seconds += time.perf_counter() - self._began
        self.costs = None

    def in_attention(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext() if self.costs is None else self.costs.attention.running(device)

    def stalled(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext() if self.costs is None else self.costs.stalls.running(device)

    def add(self, *, bytes_sent: int = 0, host_waiting: float = 0.0) -> None:
        if self.costs is not None:
            self.costs.bytes_sent += bytes_sent
            self.costs.host_waiting += host_waiting
