"""Peak memory, from the record of torch's allocator. It includes the work space of kernels."""

from bisect import bisect_left

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import Work


def peak_bytes(work: Work, repeats: int = 1) -> int:
    """The most that is held at once of what `work` allocates.

    The record misses a block's release where one of gloo's threads wins the race to do it, and the block then counts
    until its addresses are given out again. Among repeats that allocate alike, each block takes its earliest release.
    """
    runs: dict[tuple[int, ...], np.ndarray] = {}
    for _ in range(repeats):
        sizes, ends = _blocks(work)
        runs[sizes] = np.minimum(runs.get(sizes, ends), ends)
    peaks = []
    for sizes, ends in runs.items():
        released = np.bincount(ends, sizes, len(sizes) + 1)[:-1]
        peaks.append(np.cumsum(np.array(sizes) - released).max(initial=0))
    return int(min(peaks))


def _blocks(work: Work) -> tuple[tuple[int, ...], np.ndarray]:
    """Each block's size, in the order of allocation, and the number of the first allocation after its release."""
    sizes, ends = [], {}
    starts: list[int] = []
    numbers: dict[int, int] = {}
    for _, start, size in _events(work):
        first, last = bisect_left(starts, start), bisect_left(starts, start + abs(size))
        first -= first > 0 and starts[first - 1] + sizes[numbers[starts[first - 1]]] > start
        ends |= {numbers.pop(other): len(sizes) for other in starts[first:last]}
        starts[first:last] = [start] * (size > 0)
        if size > 0:
            numbers[start] = len(sizes)
            sizes.append(size)
    return tuple(sizes), np.array([ends.get(number, len(sizes)) for number in range(len(sizes))], dtype=np.int64)


def _events(work: Work) -> list[tuple[int, int, int]]:
    """The time, address and size of each allocation, and of each release with a negative size."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        # A record of every op as well would take gigabytes for a deep model.
        torch.autograd._enable_record_function(False)
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    todo, events = record.profiler.kineto_results.experimental_event_tree(), []
    while todo:
        event = todo.pop()
        todo += event.children
        if event.name == "[memory]":
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return sorted(events)


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
