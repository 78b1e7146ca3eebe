"""Make torch's process groups. The private calls into torch.distributed's table of groups are all here."""

import hashlib
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, distributed_c10d  # type: ignore[attr-defined]

_EXIT_SECONDS = 2.0


def store() -> Any:
    """The key-value store through which the job's ranks found each other. It works without any group."""
    return distributed_c10d._get_default_store()


def backends_of(handle: dist.ProcessGroup | None) -> dict[str, str]:
    """For each type of device. None is the default group."""
    return dict(entry.split(":") for entry in dist.get_backend_config(handle).split(","))


def device_identity(device: torch.device) -> str:
    """Equal on two ranks exactly if they mean the same physical device."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    visible = sorted(item for item in os.environ.items() if item[0].endswith("VISIBLE_DEVICES"))
    # Containers on different machines may have one name, so the machine is told by its network adapter too.
    return f"{socket.gethostname()} {uuid.getnode()} {visible} {device}"


def new_groups(lists: list[list[int]], timeout: timedelta, *, urgent: bool = False) -> dist.ProcessGroup:
    """A group for each list of ranks. Returns this rank's. Collective over the whole job.

    urgent: on NCCL, its transfers get a high-priority stream, so that they need not queue behind attention.
    """
    with gloo_batch_scheduling():
        handle: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lists, timeout, _with_gloo(), _options(urgent))[0]
    return handle


def new_group_of_members(
    members: Sequence[int], timeout: timedelta, *, urgent: bool = False, replacing: dist.ProcessGroup | None = None
) -> dist.ProcessGroup:
    """A group that only its members call for. Collective over them.

    `new_group` names a group by how many the process has made, so there all ranks must make the same groups.

    replacing: a group that is destroyed. The new one takes its name, by which a `DeviceMesh` finds it.
    """
    ranks, c10d = sorted(members), distributed_c10d
    prefix = f"seqplan-{hashlib.blake2b(repr(ranks).encode(), digest_size=8).hexdigest()}"
    unique = f"{prefix}-{store().add(f'{prefix}/made by {dist.get_rank()}', 1)}"
    name: Any = unique if replacing is None else replacing.group_name
    if replacing is not None:
        dist.destroy_process_group(replacing)
    default: Any = dist.group.WORLD
    # With a bound device torch would split the default NCCL communicator, which takes all ranks.
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        with gloo_batch_scheduling():
            backend, own_store = dist.Backend(_with_gloo() or dist.get_backend()), PrefixStore(unique, store())
            place = (len(ranks), ranks.index(dist.get_rank()), ranks)
            handle: dist.ProcessGroup = c10d._new_process_group_helper(
                *place, backend, own_store, name, _options(urgent), timeout=timeout
            )[0]
    finally:
        default.bound_device_id = bound
    c10d._world.pg_group_ranks[handle] = {rank: index for index, rank in enumerate(ranks)}
    return handle


def _options(urgent: bool) -> Any:
    if not urgent or "nccl" not in backends_of(None).values():
        return None
    nccl: Any = distributed_c10d.ProcessGroupNCCL
    return nccl.Options(is_high_priority_stream=True)


def close_at_exit() -> None:
    """Destroy the default group, unless that could block.

    NCCL's shutdown waits for peers that are in a transfer. A rank that has failed would then never exit, and the
    launcher would hold every device until the timeout.
    """
    if not dist.is_initialized() or hasattr(sys, "last_value"):
        return
    if set(backends_of(None).values()) == {"gloo"} or _all_ranks_exit():
        dist.destroy_process_group()


def _all_ranks_exit() -> bool:
    """Python does not tell an exit handler the status, so `sys.exit(1)` shows only in that the others go on."""
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(RuntimeError):  # The store may have died with its rank.
        arrived = store().add("seqplan/exits", 1)
        while arrived % dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.005)
            arrived = store().add("seqplan/exits", 0)
        return not arrived % dist.get_world_size()
    return False


def _with_gloo() -> str | None:
    """The backend for a new group, where the job's own has none for the host.

    Under plain NCCL, each number that the ranks compare would pass through the device, and wait for its queue.
    """
    backends = dist.get_backend_config()
    return None if "cpu:" in backends or not dist.is_gloo_available() else f"cpu:gloo,{backends}"


@contextmanager
def gloo_batch_scheduling() -> Iterator[None]:
    """The threads of a gloo group that is made inside do not take the core from a running thread when they wake.

    Where no core is free, gloo's socket thread would stop the thread that is posting a message, and then spin on that
    thread's lock for the rest of a time slice. New threads inherit Linux's batch policy from their maker, whose own
    policy is put back. A policy that the user has chosen, and the threads of other backends, are left alone.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and set(backends_of(None).values()) == {"gloo"}:
            with suppress(OSError):  # Some sandboxes forbid these calls.
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
