"""The process groups of a topology. Global rank = tp rank + tp x (cp rank + cp x dp rank)."""

import atexit
import copy
import os
from datetime import timedelta
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

from planner import Plan
from planner.binding.bound_plan import Compiled
from planner.plan import compiled_of
from planner.spec.schema import Topology
from runtime.comm.transport import Group, patient_threads

_AXES = ("dp", "cp", "tp")
_GIVEN = "ranks of a given mesh"


class Ranks:
    """The groups that this rank is in.

    cp: the ranks that split a batch. tp: those that split the heads. replica: cp x tp, which all take the same batch.
    data: dp x cp, which hold the same weights.
    grid: the global ranks, as [dp, cp, tp]. given: the caller's mesh, from which it was read.
    lockstep: every forward has collectives over all replicas.
    """

    def __init__(self, grid: torch.Tensor, rank: int, timeout: timedelta, given: DeviceMesh | None = None) -> None:
        self.rank, self.lockstep = rank, False
        self._timeout, self._grid, self._given = timeout, grid, given
        self._groups: dict[tuple[str, ...], Group] = {}
        self._meshes: dict[str, DeviceMesh] = {}
        self.dp, self.dp_index = len(grid), int((grid == rank).nonzero()[0, 0])
        self.cp, self.tp, self.replica = self._group("cp"), self._group("tp"), self._group("cp", "tp")
        self.data, self.everyone = self._group("dp", "cp"), self._group(*_AXES)

    @cached_property
    def in_lockstep(self) -> "Ranks":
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
        with patient_threads():
            handle: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lists, timeout=self._timeout)[0]
        return handle

    def _group(self, *axes: str) -> Group:
        key = tuple(axis for axis in axes if self._grid.shape[_AXES.index(axis)] > 1)
        if key not in self._groups:
            lists = self._lists(*axes)
            members = next(members for members in lists if self.rank in members)
            self._groups[key] = Group(tuple(members), members.index(self.rank), self._handle(lists) if key else None)
        return self._groups[key]


# Groups are costly and live as long as torch's default group, so plans with one topology share them.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[object, ...], Ranks]] = WeakKeyDictionary()


def ranks_of(compiled: Compiled) -> Ranks:
    """Start the process group if need be. The first call for a topology is collective over all ranks."""
    ranks: Ranks = compiled.root.notes.get(_GIVEN) or _standard_ranks(compiled)
    return ranks.in_lockstep if compiled.spec.topology.weights == "sharded" else ranks


def _standard_ranks(compiled: Compiled) -> Ranks:
    topology = compiled.spec.topology
    timeout = timedelta(seconds=topology.timeout)
    if not dist.is_initialized():
        sizes = _sizes(topology, int(os.environ.get("WORLD_SIZE", 1)))
        if sizes == (1, 1, 1):
            return compiled.memo("lone rank", lambda: Ranks(_grid(sizes), 0, timeout))
        _start(timeout)
    sizes = _sizes(topology, dist.get_world_size())
    assert dist.group.WORLD is not None, "the default group was just started"
    made = _made.setdefault(dist.group.WORLD, {})
    if (sizes, timeout) not in made:
        made[sizes, timeout] = Ranks(_grid(sizes), dist.get_rank(), timeout)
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
    ranks = Ranks(grid, dist.get_rank(), timedelta(seconds=topology.timeout), mesh)
    other_plan = Compiled.of(compiled.root.typed, compiled.root.origin, {_GIVEN: ranks})
    masks = {name: mask.visible for name, mask in compiled.masks.items()}
    return Plan(other_plan.bind_shapes(compiled.shapes, masks, compiled.lengths))


def mesh(plan: Plan) -> DeviceMesh:
    """The plan's ranks as a `DeviceMesh` with the axes `dp`, `cp` and `tp`, or the mesh that it was given."""
    return started(compiled_of(plan)).mesh


def started(compiled: Compiled) -> Ranks:
    """As `ranks_of`, but a lone rank gets a process group too, which a mesh needs."""
    ranks_of(compiled)
    if not dist.is_initialized():
        _start(timedelta(seconds=compiled.spec.topology.timeout), alone=True)
    return ranks_of(compiled)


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
