"""Peak memory, from the record of torch's allocator. It includes the work space of kernels."""

from bisect import bisect_left

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import Work


def peak_bytes(work: Work) -> int:
    """The most that is held at once of what `work` allocates."""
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
    starts: list[int] = []
    sizes: dict[int, int] = {}
    held = peak = 0
    for _, start, size in sorted(events):
        # The record misses what gloo's threads free. Such a block counts until its addresses are given out again.
        first, last = bisect_left(starts, start), bisect_left(starts, start + abs(size))
        first -= first > 0 and starts[first - 1] + sizes[starts[first - 1]] > start
        held -= sum(sizes.pop(other) for other in starts[first:last])
        starts[first:last] = [start] * (size > 0)
        if size > 0:
            sizes[start], held = size, held + size
        peak = max(peak, held)
    return peak


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
