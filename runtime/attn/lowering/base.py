"""What instructions are, and what both lowerings share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.backend import Attend, Expand, Merge, Pass, ShardSpec, Transfer, Value, actions
from runtime.attn.lowering.latents import expanded, latent_gradients
from runtime.attn.rank_schedule import RankSchedule
from runtime.base.online_softmax import accum_dtype
from runtime.comm.exchange import Exchange, Wire
from runtime.comm.wire import Format
from runtime.kernels.accumulators import Workspace
from runtime.kernels.base import Traits
from runtime.kernels.choice import KernelChoice
from runtime.kernels.score_mod import ScoreMod


@dataclass(eq=False, slots=True)
class Frame:
    """All that belongs to one pass of one call.

    seed: for dropout. It differs from rank to rank. sinks: of the rank's heads, in the dtype of sums.
    kernel_state: what kernels carry from forward to backward. dbias: the sums of the bias's gradients.
    up_projection, dup_projection: under latent attention, that weight and the sum of its gradient.
    scratch: what one instruction leaves for a later one, such as a transfer in flight.
    """

    wire: Wire
    workspace: Workspace
    scores: ScoreMod
    seed: int
    sinks: Tensor | None
    kernel_state: dict[Hashable, dict[Hashable, Any]]
    dbias: list[Tensor | None]
    up_projection: Tensor | None = None
    dup_projection: Tensor | None = None
    scratch: dict[Hashable, Any] = field(default_factory=dict)


Op = Callable[[Frame], None]


class Instruction(NamedTuple):
    """name: as in `explain` and in a profiler's trace. frees: the values that no later instruction reads."""

    name: str
    ops: list[Op]
    frees: tuple[Value, ...]


class Lowering(ABC):
    packs_own = False

    def __init__(self, schedule: RankSchedule, kernels: KernelChoice, traits: Traits, batch: int) -> None:
        self.schedule, self.kernels, self.traits, self.batch = schedule, kernels, traits, batch
        self.shape: Callable[[Value], tuple[int, ...]] = cache(self._shape)
        self._exchanges: dict[Transfer, Exchange] = {}
        # The tensors that are the planes of one buffer, which can be sent on as it is.
        self.in_one_buffer: set[tuple[Value, ...]] = set()

    def lower(self, steps: Pass) -> list[Instruction]:
        instructions = []
        for verb, step, frees in actions(steps):
            if isinstance(step, Transfer):
                ops = self.start(step) if verb == "start" else self.wait(step)
            elif isinstance(step, Expand):
                ops = self.expand_backward(step) if step.backward else [partial(self._expand, step)]
            else:
                ops = self.attend(step) if isinstance(step, Attend) else self.merge(step)
            instructions.append(Instruction(f"{verb} {step.name}", ops, frees))
        return instructions

    @abstractmethod
    def readable(self, tensor: Tensor) -> Tensor:
        """An input of a pass, laid out as the kernels need it."""

    @abstractmethod
    def start(self, step: Transfer) -> list[Op]: ...

    @abstractmethod
    def wait(self, step: Transfer) -> list[Op]: ...

    @abstractmethod
    def attend(self, step: Attend) -> list[Op]: ...

    @abstractmethod
    def merge(self, step: Merge) -> list[Op]: ...

    @abstractmethod
    def expand_backward(self, step: Expand) -> list[Op]: ...

    def _expand(self, step: Expand, frame: Frame) -> None:
        assert frame.up_projection is not None, "a schedule with latents runs with their projection"
        sizes, (latent, rope) = self.schedule.sizes, map(frame.workspace.read, step.reads)
        keys = expanded(latent, rope, frame.up_projection, sizes.heads, sizes.head_dim)
        frame.workspace.tensors.update(zip(step.writes, keys, strict=True))

    @staticmethod
    def latent_gradients(step: Expand, frame: Frame) -> tuple[Tensor, Tensor]:
        assert frame.up_projection is not None, "a schedule with latents runs with their projection"
        latent, rope, dk, dv = map(frame.workspace.read, step.reads)
        return latent_gradients(latent, rope, dk, dv, frame.up_projection, frame.dup_projection)

    def exchange(self, step: Transfer) -> Exchange:
        """Backward fetches keys with the same step as forward."""
        if step not in self._exchanges:
            exchange = self._exchanges[step] = Exchange(
                self.schedule.transfer(step),
                self.format(step.tensors),
                sources_share_a_buffer=tuple(step.reads) in self.in_one_buffer,
                packs_own=self.packs_own,
            )
            if exchange.lands_in_place:
                self.in_one_buffer.add(tuple(step.writes))
        return self._exchanges[step]

    def format(self, tensors: Sequence[str]) -> Format:
        """Sums travel in the dtype of the inputs. Each hop rounds once, so the error does not grow with the ranks."""
        dtypes: list[torch.dtype] = [self.traits.dtype, accum_dtype(self.traits.dtype)]
        widths = tuple(map(self.schedule.sizes.width, tensors))
        return Format(self.batch, widths, tuple(dtypes[name.endswith("lse")] for name in tensors))

    def flat_tokens(self, shard_spec: ShardSpec) -> int:
        """The rank's tokens in all rows."""
        return self.batch * self.schedule.size(shard_spec)[0]

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self.batch, *self.schedule.size(value.shard_spec), self.schedule.sizes.width(value.tensor)
