"""NCCL and HCCL need all ranks to launch on all communicators in one order. gloo does not, so the pools check it."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from unittest.mock import patch

import torch.distributed as dist

from runtime.comm.connection import Connection
from runtime.parallel.buckets import BackgroundAverage

# What FSDP2 and split experts call, under the names of each torch release.
_TORCHS_OWN = ("_allgather_base", "_reduce_scatter_base", "all_gather_single", "reduce_scatter_single")
_TORCHS_OWN += ("alltoall_base", "all_to_all_single")


@contextmanager
def recorded_launches():
    """A list that gets the group of each launch. It is emptied if a step has failed, as ranks then stop anywhere."""
    launches, failures = [], []

    def note(handle):
        # On a device, what this thread sends is launched when it is added.
        if handle is not None and threading.current_thread().name != "seqplan-gradients":
            launches.append((handle.group_name, *dist.get_process_group_ranks(handle)))

    def before(owner, name, action):
        original = getattr(owner, name)

        def spy(self, *args, **kwargs):
            action(self)
            return original(self, *args, **kwargs)

        return patch.object(owner, name, spy)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Connection, "begin", _then(Connection.begin, note)))
        stack.enter_context(before(BackgroundAverage, "add", lambda background: note(background._group.handle)))
        stack.enter_context(before(Connection, "post_failure", failures.append))
        for name in _TORCHS_OWN:
            if hasattr(dist.ProcessGroup, name):
                stack.enter_context(before(dist.ProcessGroup, name, note))
        yield launches
    if failures:
        launches.clear()


def _then(begin, note):
    def spy(connection, step):
        begin(connection, step)
        note(connection.handle)

    return spy


def disorder(by_rank):
    """None if one order of all launches agrees with each rank's. Otherwise launches that wait for each other."""
    graph = TopologicalSorter()
    for launches in by_rank:
        counts, numbered = Counter(), []
        for group in launches:
            counts[group] += 1
            numbered.append((group, counts[group]))
        for earlier, later in pairwise(numbered):
            graph.add(later, earlier)
    try:
        graph.prepare()
    except CycleError as error:
        return error.args[1]
    return None
