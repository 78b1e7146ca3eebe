"""Long-lived gloo ranks that run test functions, so that no test pays for starting torch."""

import importlib
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from tests.support.launch_order import disorder, recorded_launches

CASE_SECONDS = 240
# Once one rank has failed, the others may be waiting for it.
GRACE_SECONDS = 3
# Each gloo group has a thread that polls, also in an idle rank. A thousand of them take a whole core.
MOST_GROUPS = 16


def forking():
    """Its processes are forked from one server that has imported the libraries once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    return context


class Pool:
    """`run(function, ...)` calls a module-level function on every rank, and returns the list of results.
    It fails if the ranks launched on their process groups in different orders.

    on_devices: each rank takes an accelerator, which it shares if there are too few.
    """

    def __init__(self, size, folder, backend="gloo", environment=None, *, on_devices=False, seconds=CASE_SECONDS):
        self.size, self._on_devices, self._seconds = size, on_devices, seconds
        self._folder, self._backend, self._environment = Path(folder), backend, environment or (lambda rank: {})
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        message = pickle.dumps((function.__module__, function.__name__, args, kwargs))
        for pipe in self._pipes:
            pipe.send_bytes(message)
        replies = self._collect()
        if len(replies) == self.size and all(ok for ok, _ in replies.values()):
            results, launches = zip(*(replies[rank][1] for rank in range(self.size)), strict=True)
            if cycle := disorder(launches):
                pytest.fail(f"This would hang on NCCL. The ranks disagree on the order of {cycle}", pytrace=False)
            return list(results)
        self.close()
        report = []
        for rank in range(self.size):
            ok, text = replies.get(rank, (False, "no reply in time"))
            if not ok:
                report.append(f"--- rank {rank}\n{text}\n{self._log(rank).read_text()[-2000:]}")
        return pytest.fail("\n".join(report), pytrace=False)

    def close_if_crowded(self):
        """Ends ranks that hold many process groups of earlier tests. The next `run` starts fresh ones."""
        if self._processes and max(self.run(_count_groups)) > MOST_GROUPS:
            self.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _log(self, rank):
        return self._folder / f"rank{rank}.log"

    def _start(self):
        # A device's driver survives no fork.
        context = multiprocessing.get_context("spawn") if self._on_devices else forking()
        self._starts += 1
        store = self._folder / f"store{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self._backend, self._environment(rank), store, self._log(rank), theirs)
            self._processes.append(context.Process(target=_serve, args=(*arguments, self._on_devices), daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self):
        replies, deadline = {}, time.monotonic() + self._seconds
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in replies]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                try:
                    reply = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    reply = (False, "the process died")
                replies[self._pipes.index(pipe)] = reply
                if not reply[0]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return replies


def _count_groups():
    from torch.distributed import distributed_c10d

    return len(distributed_c10d._world.pg_map)


def _serve(rank, size, backend, environment, store, log, pipe, on_devices):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    import torch
    import torch.distributed as dist

    if on_devices:
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    timeout = timedelta(seconds=CASE_SECONDS)
    dist.init_process_group(backend, init_method=store.as_uri(), rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            module, name, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            # Each time, since a trainer may have raised it.
            torch.set_num_threads(1)
            with recorded_launches() as launches:
                result = getattr(importlib.import_module(module), name)(*args, **kwargs)
            reply = pickle.dumps((True, (result, launches)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
