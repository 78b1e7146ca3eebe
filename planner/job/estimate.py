"""The predicted memory and time of a training step."""

from dataclasses import dataclass
from functools import cached_property

from planner.binding.bound_plan import BoundPlan
from planner.binding.moves import moved_sequence
from planner.cost.machine import machine_of
from planner.cost.moves import move_seconds
from planner.job.architecture import Architecture, read_architecture
from planner.job.attention import attention_cost, sparse_cost
from planner.job.limits import check_ep
from planner.job.memory import Moment, host_bytes, peak_moment
from planner.job.timing import model_flops, step_parts
from planner.job.workload import Share, Workload
from planner.spec.schema import Spec

USABLE = 0.9
"""The share of a memory that a job may fill. The rest is for the allocator's gaps, NCCL's buffers and our error."""
_GIB = 1 << 30


@dataclass(frozen=True)
class Job:
    work: Workload

    @classmethod
    def of(cls, bound: BoundPlan, spec: Spec | None = None, architecture: Architecture | None = None) -> "Job":
        """Raises `UnknownSizeError`. spec: the bound plan's, with other keys that do not change its schedules."""
        spec, shares = spec or bound.spec, {}
        for name, shape in bound.shapes.items():
            rows = 1 if spec.sequences[name].feeds else bound.batch_rows()
            shares[name] = Share(
                rows * float(bound.layout(name).sizes().max()), rows * shape.length, max(shape.homes, default=None)
            )
        priced = (name for name in spec.attention if set(bound.sequences_of(name)) <= set(shares))
        costs = {name: attention_cost(bound, name, spec.memory.head_rounds) for name in priced}
        sparse = (name for name, mixer in spec.mixers.items() if mixer.kind == "sparse_attention")
        costs |= {name: sparse_cost(bound, name) for name in sparse}
        architecture, moved = architecture or read_architecture(spec), moved_sequence(bound)
        check_ep(spec, architecture)
        moving = 0 if moved is None else bound.derived(move_seconds, moved, architecture.decoder.width)
        return cls(Workload(spec, architecture, machine_of(bound).hardware, shares, costs, moving))

    @cached_property
    def peak(self) -> Moment:
        return peak_moment(self.work)

    @property
    def device_bytes(self) -> float | None:
        stated = self.work.hardware.memory_gib
        return self.work.spec.topology.device_memory or (stated and stated * _GIB)

    @property
    def devices(self) -> int:
        return self.work.data_ranks * self.work.spec.topology.tp

    @property
    def host_bytes(self) -> float:
        """Of all ranks of a node."""
        return host_bytes(self.work) * min(self.devices, self.work.ranks_per_node)

    @property
    def host_capacity(self) -> float | None:
        stated = self.work.hardware.host_memory_gib
        return stated and stated * _GIB

    @property
    def fits_host(self) -> bool:
        return self.host_capacity is None or self.host_bytes <= USABLE * self.host_capacity

    @property
    def fits(self) -> bool | None:
        """None where the device's memory is not known."""
        if self.device_bytes is None:
            return None if self.fits_host else False
        return self.fits_host and self.peak.total <= USABLE * self.device_bytes

    @cached_property
    def parts(self) -> dict[str, float]:
        return step_parts(self.work)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def batches(self) -> int:
        """In a step, on all replicas."""
        return (self.work.spec.topology.dp or 1) * self.work.spec.training.micro_batches

    @property
    def tokens(self) -> float:
        """Of the decoder in a step, on all replicas."""
        return self.batches * self.work.shares[self.work.architecture.decoder.sequence].total

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def mfu(self) -> float:
        speeds = self.work.hardware.kernel.nearest(self.work.spec.dtype)[1]
        peak = (speeds.peak_tflops or speeds.matmul_tflops or speeds.forward.tflops) * 1e12
        return self.batches * model_flops(self.work) / (self.seconds * self.devices * peak)
