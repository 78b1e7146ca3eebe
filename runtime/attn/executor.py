"""The one loop that runs every strategy, forward and backward."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.backend import Attend, Merge, Pass, Step, Transfer, Value
from runtime.attn.program import Program
from runtime.base.online_softmax import Partial, accum_dtype
from runtime.base.rng import derive_seed
from runtime.base.torch_internals import traced
from runtime.comm.exchange import Finish
from runtime.comm.mesh import ParallelDims
from runtime.kernels.accumulators import Result, Store, Sum
from runtime.kernels.base import Call, Gradients, Traits
from runtime.kernels.score_mod import ScoreMod


@dataclass(eq=False)
class Executor:
    """One pass of one attention call.

    kernel_state: what kernels carry from forward to backward. dbias: the sums of the bias's gradients.
    """

    program: Program
    parallel_dims: ParallelDims
    traits: Traits
    batch: int
    scores: ScoreMod
    sinks: Tensor | None
    kernel_state: dict[Hashable, dict[Hashable, Any]]
    dbias: list[Tensor | None] = field(default_factory=list)
    _store: Store = field(init=False)

    def run(self, plan: Pass, inputs: list[Tensor]) -> dict[Value, Tensor]:
        given = dict(zip(plan.inputs, inputs, strict=True))
        store = self._store = Store(
            given, partial(_shape, self.program, self.batch), self.traits.dtype, self.traits.device
        )
        pending: dict[Step, Finish] = {}
        title = f"{self.program.name} {'backward' if plan is self.program.schedule.backward else 'forward'}"
        with torch.autocast(self.traits.device.type, enabled=False), traced(title):
            for verb, step, frees in self.program.actions(plan):
                with traced(f"{verb} {step.name}"):
                    if verb == "wait":
                        copies = isinstance(step, Transfer) and step.combine == "copy"
                        pending.pop(step)([(store.read if copies else store.running)(value) for value in step.writes])
                    elif isinstance(step, Transfer):
                        pending[step] = self._start(step)
                    elif isinstance(step, Attend):
                        self._attend(step)
                    else:
                        self._merge(step)
                for value in frees:
                    store.free(value)
        return {value: store.read(value) for value in plan.outputs}

    def _start(self, step: Transfer) -> Finish:
        # Sums travel in the dtype of the inputs. Each is rounded once, so the error does not grow with the ranks.
        dtypes = [
            accum_dtype(self.traits.dtype) if name.endswith("lse") else self.traits.dtype for name in step.tensors
        ]
        sources = [self._store.read(value) for value in step.reads]
        fresh = list(map(self._store.new, step.writes, dtypes)) if step.combine == "copy" else []
        return self.program.exchange(step).start(self.parallel_dims.cp, sources, dtypes, fresh)

    def _attend(self, step: Attend) -> None:
        *of_queries, k, v = (self._store.tensors[value] for value in step.reads)
        for kernel, tiles in self.program.kernels(step, self.traits):
            for heads, local, kv_local in self.program.head_runs(step):
                name = (step.name, kernel.name, heads.start)
                seed = derive_seed(self.scores.seed, self.parallel_dims.rank, *name) if self.scores.dropout else 0
                q, *merged = (tensor[:, :, local] for tensor in of_queries)
                state = self.kernel_state.setdefault(name, {})
                call = Call(q, k[:, :, kv_local], v[:, :, kv_local], self.scores, heads, seed, state)
                if step.backward:
                    out, lse, dout = merged
                    dq, dk, dv = map(partial(Sum, self._store), step.writes, (local, kv_local, kv_local))
                    kernel.backward(call, tiles, Gradients(out, lse, dout, dq, dk, dv, self.dbias))
                else:
                    kernel.forward(call, tiles, Result(*(Sum(self._store, value, local) for value in step.writes)))

    def _merge(self, step: Merge) -> None:
        result = Partial(*map(self._store.read if self.sinks is None else self._store.running, step.reads))
        if self.sinks is not None:
            sinks = self.sinks[slice(*step.queries.heads[self.program.rank].tolist()), None]
            result.merge(result.out.new_zeros(()), sinks.to(result.lse.dtype))
        out, lse = step.writes
        self._store.tensors[out] = result.out.to(self.traits.dtype)
        # Backward kernels turn an lse of -inf into nan.
        self._store.tensors[lse] = result.lse.masked_fill_(result.lse == -torch.inf, 0)


def _shape(program: Program, batch: int, value: Value) -> tuple[int, ...]:
    return batch, *program.size(value.shard_spec), program.sizes.width(value.tensor)
