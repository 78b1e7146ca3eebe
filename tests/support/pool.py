"""Long-lived gloo ranks that run test functions, so that no test pays for starting torch."""

import fcntl
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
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
# Only Linux can wake a paused rank whose pytest has died, so that it ends too.
CAN_PAUSE = hasattr(fcntl, "F_SETSIG")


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
        self._is_paused, self._groups = False, 0

    def run(self, function, *args, **kwargs):
        if self._is_paused and not all(process.is_alive() for process in self._processes):
            self.close()  # A shell that exits may end its stopped jobs.
        if not self._processes:
            self._start()
        self._set_paused(False)
        message = pickle.dumps((function.__module__, function.__name__, args, kwargs))
        for pipe in self._pipes:
            with suppress(ConnectionError):  # `_collect` reports a rank that has died.
                pipe.send_bytes(message)
        replies = self._collect()
        if len(replies) == self.size and all(ok for ok, _ in replies.values()):
            results, launches, groups = zip(*(replies[rank][1] for rank in range(self.size)), strict=True)
            self._groups = max(groups)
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
        if self._groups > MOST_GROUPS:
            self.close()

    def pause(self):
        """Stops the ranks until the next `run`, and with them the threads that poll."""
        self._set_paused(CAN_PAUSE)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes, self._is_paused, self._groups = [], [], False, 0

    def _set_paused(self, paused):
        if paused != self._is_paused:
            self._is_paused = paused
            for process in filter(lambda process: process.is_alive(), self._processes):
                os.kill(process.pid, signal.SIGSTOP if paused else signal.SIGCONT)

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


class Pools:
    """`pools(n)` is the pool of n gloo ranks. Asking for one pauses the others."""

    def __init__(self, tmp_path_factory):
        self._folders, self._pools = tmp_path_factory, {}

    def __call__(self, size):
        if size not in self._pools:
            self._pools[size] = Pool(size, self._folders.mktemp(f"ranks{size}-"))
        self.pause(but=size)
        return self._pools[size]

    def pause(self, but=None):
        for size, pool in self._pools.items():
            if size != but:
                pool.pause()

    def close_if_crowded(self):
        for pool in self._pools.values():
            pool.close_if_crowded()

    def close(self):
        for pool in self._pools.values():
            pool.close()


def _wake_when_closed(pipe):
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _serve(rank, size, backend, environment, store, log, pipe, on_devices):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    import torch
    import torch.distributed as dist

    if CAN_PAUSE:
        _wake_when_closed(pipe)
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
            reply = pickle.dumps((True, (result, launches, len(dist.distributed_c10d._world.pg_map))))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
