"""The process groups of a topology. Global rank = tp rank + tp x (cp rank + cp x dp rank)."""

import atexit
import copy
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

from planner import Plan
from planner.backend import Compiled, Topology, compiled_of
from runtime.base.process_groups import close_at_exit, new_group_of_members, new_groups
from runtime.comm.connection import FailureDomain
from runtime.comm.transport import Group

_AXES = ("dp", "cp", "tp")
# Ranks along these hold other layers or other experts, so they share neither a batch nor their gradients.
_OUTER_AXES = ("pp", "ep")


@dataclass
class LossContext:
    """What a trainer and a wrapped model's loss tell each other. The trainer sets it for the length of one call.

    averages_replicas: the trainer means each replica's loss to be averaged, as under DDP, so it need not be joined.
    is_filler: this replica's batch only stands in for one that is missing, and must not count.
    was_joined: set by a loss that has counted the targets of all replicas.
    """

    averages_replicas: bool = False
    is_filler: bool = False
    was_joined: bool = False


class ParallelDims:
    """The groups that this rank is in.

    cp: the ranks that split a batch. tp: those that split the heads. cp_tp: one replica, whose ranks all
    take the same batch. dp_cp: the ranks that hold the same weights.
    gradients: the ranks of dp_cp on connections of their own, so that gradients travel beside attention's messages.
    world: all of dp x cp x tp, which under pipeline parallelism is one stage.
    grid: the global ranks, as [dp, cp, tp]. given: the caller's mesh, from which it was read.
    lockstep: every forward has collectives over all replicas. ep: how many ranks of dp_cp split the experts.
    is_local: under `inputs: local`, each of the grid's dp x cp ranks is a replica, and `cp` is this rank alone.
    """

    is_local, ep = False, 1

    domain: FailureDomain | None = None
    """The groups that are closed when a step fails. None where they belong to another library."""

    def __init__(
        self,
        grid: torch.Tensor,
        rank: int,
        timeout: timedelta,
        given: DeviceMesh | None = None,
        *,
        is_local: bool = False,
    ) -> None:
        self.rank, self.lockstep, self.domain, self.losses = rank, False, FailureDomain(), LossContext()
        self._timeout, self._grid, self._given = timeout, grid, given
        self._groups: dict[tuple[str, ...], Group] = {}
        self._meshes: dict[str, DeviceMesh] = {}
        self._twins: dict[int, ParallelDims] = {}
        if is_local:
            self.is_local = True
            self._movers = self._new_group("cp")
            self._grid = grid = grid.reshape(-1, 1, grid.shape[2])
        self.dp, self.dp_index = len(grid), int((grid == rank).nonzero()[0, 0])
        self.cp, self.tp, self.cp_tp = self._group("cp"), self._group("tp"), self._group("cp", "tp")
        self.dp_cp, self.world = self._group("dp", "cp"), self._group(*_AXES)
        self.gradients = self._new_group("dp", "cp")

    def in_lockstep(self, ep: int) -> "ParallelDims":
        """The same groups and meshes."""
        if self.dp_cp.size % ep:
            raise ValueError(f"topology.ep is {ep}, which does not divide the {self.dp_cp.size} ranks of dp x cp.")
        if ep not in self._twins:
            twin = self._twins[ep] = self._twin()
            twin.lockstep, twin.ep = True, ep
        return self._twins[ep]

    def _twin(self) -> "ParallelDims":
        """A copy to change. The twins of this one are not its twins."""
        twin = copy.copy(self)
        twin._twins = {}
        vars(twin).pop("between_the_moves", None)
        return twin

    @cached_property
    def experts_mesh(self) -> DeviceMesh:
        """The ranks that hold the same experts (efsdp), those that together hold all (ep), and this one (tp).

        The first use is collective over `world`.
        """
        grid, groups = self._grid.reshape(-1, self.ep), []
        for lists in (grid.T.tolist(), grid.tolist(), grid.reshape(-1, 1).tolist()):
            members = next(own for own in lists if self.rank in own)
            groups.append(
                Group(tuple(members), members.index(self.rank), self._handle_of(lists), self._timeout, shared=True)
            )
            if self.domain is not None:
                self.domain.add(groups[-1], within_replica=False)
        self._same_experts = groups[0]
        handles: list[Any] = [group.handle for group in groups]
        return DeviceMesh.from_group(handles, _device_type(), grid[..., None], mesh_dim_names=("efsdp", "ep", "tp"))

    @cached_property
    def of_experts(self) -> "ParallelDims":
        """The groups as the weights of experts have them, once `experts_mesh` has been made."""
        twin = self._twin()
        twin.dp_cp = self._same_experts
        return twin

    @property
    def movers(self) -> Group:
        """The ranks between which tokens and keys travel."""
        return self._movers if self.is_local else self.cp

    @property
    def loss_group(self) -> Group:
        """The ranks whose targets make one loss."""
        return self.cp if self.is_local else self.dp_cp

    @cached_property
    def between_the_moves(self) -> "ParallelDims":
        """Under `inputs: local`, the groups as the layers have them that compute on moved tokens."""
        twin = self._twin()
        twin.is_local, twin.cp, twin.dp = False, self.movers, self.dp // self.movers.size
        return twin

    @property
    def replicas(self) -> Group:
        """The ranks at this one's place in each replica. The first use is collective over `world`."""
        return self._group("dp")

    @property
    def first_ranks(self) -> list[int]:
        """For each replica, where its first rank stands in `world`."""
        return list(range(0, self.world.size, self.cp_tp.size))

    @property
    def mesh(self) -> DeviceMesh:
        if self._given is None and "all" not in self._meshes:
            groups = [self._group(axis) for axis in _AXES]
            handles = [group.handle or self._handle(axis) for group, axis in zip(groups, _AXES, strict=True)]
            self._meshes["all"] = DeviceMesh.from_group(handles, _device_type(), self._grid, mesh_dim_names=_AXES)
            for group in groups:
                group.shared = True
        return self._meshes["all"] if self._given is None else self._given

    @property
    def weights_mesh(self) -> DeviceMesh:
        """dp x cp as one axis. Beside `tp` it is cut from `mesh`, as FSDP2 needs in order to join the two."""
        if "weights" not in self._meshes:
            self._meshes["weights"] = self._new_weights_mesh()
        return self._meshes["weights"]

    def _new_weights_mesh(self) -> DeviceMesh:
        mesh = self.mesh
        names = [name for name in mesh.mesh_dim_names or () if name not in ("tp", *_OUTER_AXES)]
        axes = tuple(name for name in names if mesh[name].size() > 1) or tuple(names[:1])
        if self.tp.size == 1 and (self._given is not None or axes[1:]):
            group = self._new_group("dp", "cp")
            group.shared, handle = True, group.handle or self._handle("dp", "cp")
            return DeviceMesh.from_group(handle, mesh.device_type, mesh_dim_names=("dp_cp",))
        if not axes[1:]:
            return mesh[axes]
        flat = mesh[axes]._flatten()
        flat.get_group().set_timeout(self._timeout)
        if self._given is None and self.domain is not None:
            group = Group(self.dp_cp.members, self.dp_cp.index, flat.get_group(), self._timeout, shared=True)
            self.domain.add(group, within_replica=False)
        return flat

    def _lists(self, *axes: str) -> list[list[int]]:
        """The members of every group that spans some axes."""
        inner = [_AXES.index(axis) for axis in axes]
        outer = [dim for dim in range(len(_AXES)) if dim not in inner]
        return self._grid.permute(*outer, *inner).flatten(len(outer))[None].flatten(end_dim=-2).tolist()

    def _members(self, *axes: str) -> list[int]:
        return next(members for members in self._lists(*axes) if self.rank in members)

    def _handle(self, *axes: str) -> dist.ProcessGroup:
        return self._handle_of(self._lists(*axes), urgent=axes == ("cp",))

    def _handle_of(self, lists: list[list[int]], *, urgent: bool = False) -> dist.ProcessGroup:
        if self._grid.numel() < dist.get_world_size():
            return new_group_of_members(next(own for own in lists if self.rank in own), self._timeout, urgent=urgent)
        return new_groups(lists, self._timeout, urgent=urgent)

    def _new_group(self, *axes: str) -> Group:
        members = self._members(*axes)
        handle = self._handle(*axes) if len(members) > 1 else None
        group = Group(tuple(members), members.index(self.rank), handle, self._timeout)
        if self.domain is not None:
            self.domain.add(group, within_replica=self._is_one_replica(axes))
        return group

    def _is_one_replica(self, axes: tuple[str, ...]) -> bool:
        crossing = ("dp", "cp") if self.is_local else ("dp",)
        return all(self._grid.shape[_AXES.index(axis)] == 1 for axis in axes if axis in crossing)

    def _group(self, *axes: str) -> Group:
        key = tuple(axis for axis in axes if self._grid.shape[_AXES.index(axis)] > 1)
        if key not in self._groups:
            self._groups[key] = self._new_group(*axes)
        return self._groups[key]


def _device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or dist.get_backend() == "gloo" else accelerator.type


@dataclass
class PlanGroups:
    """given: the groups of the mesh that `with_mesh` got. lone: those of a job of one rank with no process group."""

    given: ParallelDims | None = None
    lone: ParallelDims | None = None


# Groups are costly and live as long as torch's default group, so plans with one topology share them.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[object, ...], ParallelDims]] = WeakKeyDictionary()


def parallel_dims_of(compiled: Compiled) -> ParallelDims:
    """Start the process group if need be. The first call for a topology is collective over all ranks."""
    parallel_dims = compiled.plan_state.get(PlanGroups).given or _standard_dims(compiled)
    if parallel_dims.is_local and compiled.spec.topology.cp > 1:
        raise ValueError(
            "`inputs: local` moves tokens inside a transformers language model, under runtime.apply. This function "
            "splits one batch over a CP group. Give it a plan with `inputs: shared`."
        )
    topology = compiled.spec.topology
    is_collective = topology.weights == "sharded" or topology.splits_experts
    return (
        parallel_dims.in_lockstep(topology.ep or 1) if is_collective and not parallel_dims.lockstep else parallel_dims
    )


def _standard_dims(compiled: Compiled) -> ParallelDims:
    is_local = compiled.spec.inputs == "local"
    topology = (compiled.user_spec if is_local else compiled.spec).topology
    timeout = timedelta(seconds=topology.timeout)
    if not dist.is_initialized():
        sizes = _sizes(topology, int(os.environ.get("WORLD_SIZE", 1)))
        if sizes == (1, 1, 1):
            groups = compiled.plan_state.get(PlanGroups)
            groups.lone = groups.lone or ParallelDims(_grid(sizes), 0, timeout, is_local=is_local)
            return groups.lone
        _start(timeout)
    sizes = _sizes(topology, dist.get_world_size())
    assert dist.group.WORLD is not None, "the default group was just started"
    made = _made.setdefault(dist.group.WORLD, {})
    if (key := (sizes, timeout, is_local)) not in made:
        made[key] = ParallelDims(_grid(sizes), dist.get_rank(), timeout, is_local=is_local)
    return made[key]


def _grid(sizes: tuple[int, int, int]) -> torch.Tensor:
    return torch.arange(sizes[0] * sizes[1] * sizes[2], device="cpu").view(sizes)


def with_mesh(plan: Plan, mesh: DeviceMesh | dist.ProcessGroup) -> Plan:
    """The same plan on the caller's own ranks.

    Collective over the ranks along the mesh's `dp`, `cp` and `tp` axes. Neither this call nor the plan talks to others.

    Args:
        mesh: A `DeviceMesh`, or a part of one such as `mesh["dp", "cp"]`, or the `ProcessGroup` of the CP ranks.
            A mesh has the axes `cp` and `tp`, unless their size is 1, and any number whose names begin with `dp`.
            It may have `pp` and `ep` too: each place along those gets a plan of its own.

    Returns:
        The plan. Gradients and losses are joined over the `dp` and `cp` axes that it was given, and no others.

    Raises:
        ValueError: An axis has another name, or another size than the spec's.

    Example:
        plan = runtime.with_mesh(plan, init_device_mesh("cuda", (2, 4), mesh_dim_names=("pp", "cp")))
    """
    compiled = compiled_of(plan)
    topology = compiled.spec.topology
    if isinstance(mesh, dist.ProcessGroup):
        mesh = DeviceMesh.from_group(mesh, _device_type(), mesh_dim_names=("cp",))
    grid = _grid_of(mesh)
    for axis, size in zip(_AXES, grid.shape, strict=True):
        if getattr(topology, axis) not in (None, size):
            raise ValueError(f"topology.{axis} is {getattr(topology, axis)}, but the mesh has {size}. Make them equal.")
    timeout, is_local = timedelta(seconds=topology.timeout), compiled.spec.inputs == "local"
    parallel_dims = ParallelDims(grid, dist.get_rank(), timeout, mesh, is_local=is_local)
    other_plan = Compiled.of(compiled.user_spec, compiled.origin)
    other_plan.plan_state.get(PlanGroups).given = parallel_dims
    masks = compiled.masks
    return Plan(other_plan.bind_shapes(compiled.shapes, masks, compiled.lengths))


def _grid_of(mesh: DeviceMesh) -> torch.Tensor:
    """The global ranks at this rank's place along `pp` and `ep`, as [dp, cp, tp]."""
    if not isinstance(mesh, DeviceMesh) or not mesh.mesh_dim_names:
        raise ValueError(
            'mesh must be a DeviceMesh with named axes, such as mesh_dim_names=("dp", "cp", "tp"), '
            "or a ProcessGroup that holds this rank."
        )
    names, place = mesh.mesh_dim_names, (mesh.mesh == dist.get_rank()).nonzero().tolist()
    if other := [name for name in names if name not in (*_AXES, *_OUTER_AXES) and not name.startswith("dp")]:
        raise ValueError(
            f"The mesh has the axis {other[0]}. Use cp, tp, pp, ep, and names that begin with dp. If the ranks along "
            f"{other[0]} share no gradients, leave it out, as in mesh['cp']."
        )
    if not place:
        raise ValueError(f"Rank {dist.get_rank()} is not in the mesh. Call with_mesh only on the mesh's ranks.")
    own = tuple(index if name in _OUTER_AXES else slice(None) for name, index in zip(names, place[0], strict=True))
    inner = [name for name in names if name not in _OUTER_AXES]
    order = sorted(range(len(inner)), key=lambda dim: _AXES.index(inner[dim][:2]))
    cp, tp = (mesh.size(names.index(axis)) if axis in names else 1 for axis in _AXES[1:])
    grid = mesh.mesh.long()[own].permute(order).reshape(-1, cp, tp)
    if any((grid.diff(dim=dim) < 0).any() for dim in range(grid.ndim) if _AXES[dim] != "dp"):
        raise ValueError("The ranks along the mesh's cp and tp axes must ascend. Make it with init_device_mesh.")
    return grid


def mesh(plan: Plan) -> DeviceMesh:
    """Give the plan's ranks as a `DeviceMesh`. The first call is collective over all ranks.

    Args:
        plan: Any plan.

    Returns:
        A mesh with the axes `dp`, `cp` and `tp`, or the one that `with_mesh` gave the plan. Under `inputs: local`
        each rank is a replica, so `cp` has one.

    Raises:
        ValueError: The topology does not fit the world size.

    Example:
        >>> replica = runtime.mesh(plan)["dp"].get_local_rank()
    """
    return started(compiled_of(plan).at_home()).mesh


def started(compiled: Compiled) -> ParallelDims:
    """As `parallel_dims_of`, but a lone rank gets a process group too, which a mesh needs."""
    parallel_dims_of(compiled)
    if not dist.is_initialized():
        _start(timedelta(seconds=compiled.spec.topology.timeout), alone=True)
    return parallel_dims_of(compiled)


def _sizes(topology: Topology, world: int) -> tuple[int, int, int]:
    replica = topology.cp * topology.tp
    dp = topology.dp or max(world // replica, 1)
    if dp * replica != world:
        asked = {"dp": topology.dp, "cp": topology.cp, "tp": topology.tp if topology.tp > 1 else None}
        product = " x ".join(f"{axis} {size}" for axis, size in asked.items() if size)
        raise ValueError(
            f"The spec's topology ({product}) needs {'' if topology.dp else 'a multiple of '}"
            f"{(topology.dp or 1) * replica} ranks, but this job has {world}. "
            f"Start it with: torchrun --nproc-per-node {dp * replica} YOUR_SCRIPT.py"
        )
    return dp, topology.cp, topology.tp


def _start(timeout: timedelta, *, alone: bool = False) -> None:
    backend = "gloo"
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        backend = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
        if not alone and torch.accelerator.current_device_index() == 0:
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    if alone:
        dist.init_process_group(backend, timeout=timeout, store=HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=timeout)
    atexit.register(close_at_exit)
