"""The process groups of a topology. Global rank = tp rank + tp x (cp rank + cp x dp rank)."""

import atexit
import copy
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

from planner import Plan
from planner.backend import Compiled, Topology, compiled_of
from runtime.comm.transport import Group, gloo_batch_scheduling

_AXES = ("dp", "cp", "tp")


class ParallelDims:
    """The groups that this rank is in.

    cp: the ranks that split a batch. tp: those that split the heads. cp_tp: one replica, whose ranks all
    take the same batch. dp_cp: the ranks that hold the same weights.
    gradients: the ranks of dp_cp on connections of their own, so that gradients travel beside attention's messages.
    grid: the global ranks, as [dp, cp, tp]. given: the caller's mesh, from which it was read.
    lockstep: every forward has collectives over all replicas.
    """

    def __init__(self, grid: torch.Tensor, rank: int, timeout: timedelta, given: DeviceMesh | None = None) -> None:
        self.rank, self.lockstep = rank, False
        self._timeout, self._grid, self._given = timeout, grid, given
        self._groups: dict[tuple[str, ...], Group] = {}
        self._meshes: dict[str, DeviceMesh] = {}
        self.dp, self.dp_index = len(grid), int((grid == rank).nonzero()[0, 0])
        self.cp, self.tp, self.cp_tp = self._group("cp"), self._group("tp"), self._group("cp", "tp")
        self.dp_cp, self.world = self._group("dp", "cp"), self._group(*_AXES)
        handle = self.dp_cp.handle and self._handle(self._lists("dp", "cp"))
        self.gradients = Group(self.dp_cp.members, self.dp_cp.index, handle)

    @cached_property
    def in_lockstep(self) -> "ParallelDims":
        """The same groups and meshes."""
        twin = copy.copy(self)
        twin.lockstep = True
        return twin

    @property
    def mesh(self) -> DeviceMesh:
        if self._given is None and "all" not in self._meshes:
            handles = [self._group(axis).handle or self._handle(self._lists(axis)) for axis in _AXES]
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            on_host = accelerator is None or dist.get_backend() == "gloo"
            device = "cpu" if accelerator is None or on_host else accelerator.type
            self._meshes["all"] = DeviceMesh.from_group(handles, device, self._grid, mesh_dim_names=_AXES)
        return self._meshes["all"] if self._given is None else self._given

    @property
    def weights_mesh(self) -> DeviceMesh:
        """dp x cp as one axis. It is cut from `mesh`, as FSDP2 needs in order to join it with the `tp` axis."""
        if "weights" not in self._meshes:
            mesh = self.mesh
            names = [name for name in mesh.mesh_dim_names or () if name != "tp"]
            axes = tuple(name for name in names if mesh[name].size() > 1) or tuple(names[:1])
            self._meshes["weights"] = mesh[axes]._flatten() if axes[1:] else mesh[axes]
            if axes[1:]:
                self._meshes["weights"].get_group().set_timeout(self._timeout)
        return self._meshes["weights"]

    def _lists(self, *axes: str) -> list[list[int]]:
        """The members of every group that spans some axes."""
        inner = [_AXES.index(axis) for axis in axes]
        outer = [dim for dim in range(len(_AXES)) if dim not in inner]
        return self._grid.permute(*outer, *inner).flatten(len(outer))[None].flatten(end_dim=-2).tolist()

    def _handle(self, lists: list[list[int]]) -> dist.ProcessGroup:
        with gloo_batch_scheduling():
            handle: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lists, self._timeout, _with_gloo())[0]
        return handle

    def _group(self, *axes: str) -> Group:
        key = tuple(axis for axis in axes if self._grid.shape[_AXES.index(axis)] > 1)
        if key not in self._groups:
            lists = self._lists(*axes)
            members = next(members for members in lists if self.rank in members)
            self._groups[key] = Group(tuple(members), members.index(self.rank), self._handle(lists) if key else None)
        return self._groups[key]


def _with_gloo() -> str | None:
    """The backend for a new group, where the job's own has none for the host.

    Under plain NCCL, each number that the ranks compare would pass through the device, and wait for its queue.
    """
    backends = dist.get_backend_config()
    return None if "cpu:" in backends or not dist.is_gloo_available() else f"cpu:gloo,{backends}"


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
    return parallel_dims.in_lockstep if compiled.spec.topology.weights == "sharded" else parallel_dims


def _standard_dims(compiled: Compiled) -> ParallelDims:
    topology = compiled.spec.topology
    timeout = timedelta(seconds=topology.timeout)
    if not dist.is_initialized():
        sizes = _sizes(topology, int(os.environ.get("WORLD_SIZE", 1)))
        if sizes == (1, 1, 1):
            groups = compiled.plan_state.get(PlanGroups)
            groups.lone = groups.lone or ParallelDims(_grid(sizes), 0, timeout)
            return groups.lone
        _start(timeout)
    sizes = _sizes(topology, dist.get_world_size())
    assert dist.group.WORLD is not None, "the default group was just started"
    made = _made.setdefault(dist.group.WORLD, {})
    if (sizes, timeout) not in made:
        made[sizes, timeout] = ParallelDims(_grid(sizes), dist.get_rank(), timeout)
    return made[sizes, timeout]


def _grid(sizes: tuple[int, int, int]) -> torch.Tensor:
    return torch.arange(sizes[0] * sizes[1] * sizes[2], device="cpu").view(sizes)


def with_mesh(plan: Plan, mesh: DeviceMesh) -> Plan:
    """The same plan on the caller's own mesh. Every rank calls this.

    The mesh has the axes `cp` and `tp`, unless their size is 1, and any number of axes whose names begin with `dp`.
    """
    compiled = compiled_of(plan)
    topology, names = compiled.spec.topology, getattr(mesh, "mesh_dim_names", None)
    if not isinstance(mesh, DeviceMesh) or not names:
        raise ValueError('mesh must be a DeviceMesh with named axes, such as mesh_dim_names=("dp", "cp", "tp").')
    if other := [name for name in names if name not in _AXES and not name.startswith("dp")]:
        raise ValueError(f"The mesh has the axis {other[0]}. Use only cp, tp, and names that begin with dp.")
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError("The mesh must hold all ranks of the job in order. Make it with init_device_mesh.")
    cp, tp = (mesh[axis].size() if axis in names else 1 for axis in _AXES[1:])
    for axis, size in zip(_AXES, (mesh.size() // cp // tp, cp, tp), strict=True):
        if getattr(topology, axis) not in (None, size):
            raise ValueError(f"topology.{axis} is {getattr(topology, axis)}, but the mesh has {size}. Make them equal.")
    order = sorted(range(len(names)), key=lambda dim: _AXES.index(names[dim][:2]))
    grid = mesh.mesh.long().permute(order).reshape(-1, cp, tp)
    parallel_dims = ParallelDims(grid, dist.get_rank(), timedelta(seconds=topology.timeout), mesh)
    other_plan = Compiled.of(compiled.user_spec, compiled.origin)
    other_plan.plan_state.get(PlanGroups).given = parallel_dims
    masks = {name: mask.visible for name, mask in compiled.masks.items()}
    return Plan(other_plan.bind_shapes(compiled.shapes, masks, compiled.lengths))


def mesh(plan: Plan) -> DeviceMesh:
    """The plan's ranks as a `DeviceMesh` with the axes `dp`, `cp` and `tp`, or the mesh that it was given."""
    return started(compiled_of(plan)).mesh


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
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
