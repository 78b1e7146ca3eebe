"""Times on a device whose host runs ahead."""

import sys
import time

import torch
from torch.profiler import ProfilerActivity, profile


def milliseconds(run, device, calls=4):
    """Several calls in a row, as in a model, so that the host can run ahead of the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def in_turns(contenders, repeats, device):
    """A first round, which compiles and plans, does not count."""
    rounds = [[milliseconds(run, device) for run in contenders.values()] for _ in range(1 + repeats)]
    return dict(zip(contenders, zip(*rounds[1:], strict=True), strict=True))


def those_that_run(contenders):
    """A vendor's kernel may lack this device or these sizes. It is then named and left out."""
    running = {}
    for name, run in contenders.items():
        try:
            run()
            running[name] = run
        except (RuntimeError, NotImplementedError) as error:
            print(f"{name} is left out: {str(error).strip().splitlines()[0][:200]}", file=sys.stderr)
    return running


def print_profile(run, device):
    on_cuda = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_cuda else ProfilerActivity.CPU]) as recorded:
        milliseconds(run, device, calls=1)
    events = [
        (e.device_time_total if on_cuda else e.self_cpu_time_total, e.count, e.key) for e in recorded.key_averages()
    ]
    for microseconds, count, name in sorted(events, reverse=True)[:12]:
        print(f"    {microseconds / 1000:8.2f} ms {count:4} x {name[:160]}")
