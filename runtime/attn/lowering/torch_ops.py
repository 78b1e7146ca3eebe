"""Instructions that call a vendor's attention kernel, and pack, merge and sum with torch's own ops."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from planner.backend import Attend, Expand, Merge, Transfer
from runtime.attn.lowering.base import Frame, Lowering, Op
from runtime.attn.rank_schedule import RankSchedule
from runtime.base.online_softmax import EMPTY_LSE, Partial
from runtime.base.rng import derive_seed
from runtime.kernels import assign
from runtime.kernels.accumulators import Accumulator, PartialResult
from runtime.kernels.base import Call, Gradients, Kernel, Tiles, Traits
from runtime.kernels.choice import KernelChoice


class TorchLowering(Lowering):
    def __init__(self, schedule: RankSchedule, kernels: KernelChoice, traits: Traits, batch: int) -> None:
        super().__init__(schedule, kernels, traits, batch)
        self._assigned: dict[Hashable, list[tuple[Kernel, Tiles]]] = {}

    def readable(self, tensor: Tensor) -> Tensor:
        """Fused kernels read a strided last dim wrongly, without an error."""
        return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)

    def start(self, step: Transfer) -> list[Op]:
        exchange = self.exchange(step)

        def start(frame: Frame) -> None:
            sources, targets = [frame.workspace.read(value) for value in step.reads], []
            if step.combine == "copy":
                targets = exchange.new_targets(self.traits.device)
                frame.workspace.tensors.update(zip(step.writes, targets, strict=True))
            frame.scratch[step] = exchange.start(frame.wire, sources, targets)

        return [start]

    def wait(self, step: Transfer) -> list[Op]:
        def wait(frame: Frame) -> None:
            target = frame.workspace.read if step.combine == "copy" else frame.workspace.running
            frame.scratch.pop(step)([target(value) for value in step.writes])

        return [wait]

    def attend(self, step: Attend) -> list[Op]:
        # A step and its backward twin share their tiles, and so their kernels.
        if step.tiles not in self._assigned:
            compiled, name, tiles = self.schedule.compiled, self.schedule.name, self.schedule.tiles(step)
            self._assigned[step.tiles] = assign(compiled, name, self.kernels, self.traits, tiles)
        runs = self.schedule.head_runs()
        return [
            partial(_call_kernel, step, kernel, tiles, run, _whole if len(runs) == 1 else _some_heads)
            for kernel, tiles in self._assigned[step.tiles]
            for run in runs
        ]

    def merge(self, step: Merge) -> list[Op]:
        def merge(frame: Frame) -> None:
            workspace, (out, lse) = frame.workspace, step.writes
            result = Partial(*map(workspace.read if frame.sinks is None else workspace.running, step.reads))
            if frame.sinks is not None:
                result.merge(result.out.new_zeros(()), frame.sinks[:, None])
            workspace.tensors[out] = result.out.to(self.traits.dtype)
            workspace.tensors[lse] = result.lse.masked_fill_(result.lse == -torch.inf, EMPTY_LSE)

        return [merge]

    def expand_backward(self, step: Expand) -> list[Op]:
        def add(frame: Frame) -> None:
            for value, gradient in zip(step.writes, self.latent_gradients(step, frame), strict=True):
                frame.workspace.running(value).add_(gradient)

        return [add]


def _whole(tensor: Tensor, heads: slice) -> Tensor:
    return tensor


def _some_heads(tensor: Tensor, heads: slice) -> Tensor:
    return tensor[:, :, heads]


def _call_kernel(
    step: Attend,
    kernel: Kernel,
    tiles: Tiles,
    run: tuple[slice, slice, slice],
    cut: Callable[[Tensor, slice], Tensor],
    frame: Frame,
) -> None:
    (heads, local, kv_local), workspace = run, frame.workspace
    *of_queries, k, v = (workspace.tensors[value] for value in step.reads)
    q, *merged = (cut(tensor, local) for tensor in of_queries)
    name = (step.name, kernel.name, heads.start)
    seed = derive_seed(frame.seed, *name) if frame.scores.dropout else 0
    state = frame.kernel_state.setdefault(name, {})
    call = Call(q, cut(k, kv_local), cut(v, kv_local), frame.scores, heads, seed, state)
    if step.backward:
        out, lse, dout = merged
        dq, dk, dv = map(partial(Accumulator, workspace), step.writes, (local, kv_local, kv_local))
        kernel.backward(call, tiles, Gradients(out, lse, dout, dq, dk, dv, frame.dbias))
    else:
        kernel.forward(call, tiles, PartialResult(*(Accumulator(workspace, value, local) for value in step.writes)))
