"""Megatron's process groups as a plan's. No group is made, so any rank order and any pipeline will do."""

import sys
from importlib import import_module

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from planner.backend import Compiled
from runtime.comm.mesh import LossContext, ParallelDims, PlanGroups
from runtime.comm.transport import Group

_STATE = "megatron.core.parallel_state"


class MegatronDims(ParallelDims):
    """The groups of this rank's pipeline stage: from `pg_collection` where it has them, else from `parallel_state`.

    in_use: an attention module runs on them, so they can no longer be replaced by other ranks.
    """

    def __init__(self, pg_collection: object) -> None:
        def group(name: str, getter: str, **options: bool) -> Group:
            handle = getattr(pg_collection, name, None) or getattr(import_module(_STATE), getter)(**options)
            members = tuple(dist.get_process_group_ranks(handle))
            return Group(members, dist.get_rank(handle), handle if len(members) > 1 else None)

        self.rank, self.lockstep, self.losses = dist.get_rank(), False, LossContext()
        self.cp = group("cp", "get_context_parallel_group")
        self.tp = group("tp", "get_tensor_model_parallel_group")
        self.cp_tp = group("tp_cp", "get_tensor_and_context_parallel_group")
        self.dp_cp = group("dp_cp", "get_data_parallel_group", with_context_parallel=True)
        self.world = group("tp_dp_cp", "get_tensor_and_data_parallel_group", with_context_parallel=True)
        replicas = group("dp", "get_data_parallel_group")
        self.dp, self.dp_index = replicas.size, replicas.index
        self.in_use = False

    @property
    def mesh(self) -> DeviceMesh:
        raise ValueError("This plan runs on Megatron's groups, which are no DeviceMesh. Use its parallel_state.")


def presume_groups(compiled: Compiled) -> None:
    """Take the groups of `parallel_state`, if it has any yet: a stage that holds only the loss builds no attention."""
    groups, state = compiled.plan_state.get(PlanGroups), sys.modules.get(_STATE)
    if groups.given is None and state is not None and state.model_parallel_is_initialized():
        groups.given = MegatronDims(None)


def adopt_groups(compiled: Compiled, pg_collection: object) -> ParallelDims:
    """Make the plan, and all that is bound from it, run on the groups of a module that Megatron builds."""
    dims, groups, topology = MegatronDims(pg_collection), compiled.plan_state.get(PlanGroups), compiled.spec.topology
    stated = {"cp": topology.cp, "tp": topology.tp if topology.tp > 1 else None, "dp": topology.dp}
    for axis, size in {"cp": dims.cp.size, "tp": dims.tp.size, "dp": dims.dp}.items():
        if stated[axis] not in (None, size):
            raise ValueError(f"topology.{axis} is {stated[axis]}, but Megatron runs with {size}. Make them equal.")
    earlier = groups.given
    if earlier is not None and getattr(earlier, "in_use", True) and earlier.cp.members != dims.cp.members:
        raise ValueError(
            f"The plan already runs on the CP ranks {list(earlier.cp.members)}, but this module's are "
            f"{list(dims.cp.members)}. Compile a plan for each set of groups."
        )
    if isinstance(earlier, MegatronDims) and earlier.cp.handle is dims.cp.handle and earlier.in_use:
        return earlier
    groups.given, dims.in_use = dims, True
    return dims
