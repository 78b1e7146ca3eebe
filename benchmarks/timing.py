"""Contenders that take turns, and the ratios of their times."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

Work = Callable[[], Any]


def start_ranks() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # Each rank's main thread keeps to a core, or a message that wakes one can pull it onto its peer's.
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= dist.get_world_size():
        os.sched_setaffinity(0, {cores[dist.get_rank()]})


def say(*text: object) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(*text, flush=True)


def say_row(*cells: object, header: bool = False) -> None:
    """One row of a Markdown table."""
    say(f"| {' | '.join(map(str, cells))} |" + (f"\n{'|---' * len(cells)}|" if header else ""))


def on_first_rank(work: Work) -> Work:
    """The other ranks idle meanwhile."""
    return work if dist.get_rank() == 0 else lambda: None


def on_one_rank(work: Work) -> Work:
    """Each call is the turn of the next rank, so that no core's own speed sets the ideal. The others idle meanwhile."""
    turns = cycle(range(dist.get_world_size()))
    return lambda: work() if next(turns) == dist.get_rank() else None


def timed(work: Work) -> tuple[float, Any]:
    """The seconds of the slowest rank, which all ranks get, and the result."""
    dist.barrier()
    started = time.perf_counter()
    result = work()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds), result


def in_turns(
    contenders: Mapping[str, Work], repeats: int, seconds: float = 0, before: Work = lambda: None
) -> dict[str, list[float]]:
    """At least `repeats` rounds, and more until `seconds` are spent. Every other round runs backwards.

    before: runs ahead of each turn, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, rounds = list(contenders), 0
    while rounds < repeats or sum(map(sum, times.values())) < seconds:
        for name in order:
            before()
            times[name].append(timed(contenders[name])[0])
        order, rounds = order[::-1], rounds + 1
    return times


class Ratio(NamedTuple):
    """The median and the quartiles of a ratio that is taken within each round."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, above: Sequence[float], below: Sequence[float], factor: float = 1) -> "Ratio":
        return cls(*np.percentile(factor * np.divide(above, below), (50, 25, 75)).tolist())

    def __str__(self) -> str:
        return f"{self.median:.2f} ±{(self.high - self.low) / 2:.2f}"
