"""Latent attention: latents travel wherever a strategy sends keys and values, and are expanded on arrival."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from planner.ir.steps import KEYS, LATENT_GRADIENTS, LATENTS, Attend, Expand, ShardSpec, Step, Transfer, Value

_TENSORS = dict(zip((*KEYS, "dk", "dv"), (*LATENTS, *LATENT_GRADIENTS), strict=True))


class LatentRewrite:
    """Rewrites the passes of one schedule. A latent has one head, which all heads of the keys are made of."""

    def __init__(self) -> None:
        self._shard_specs: dict[ShardSpec, ShardSpec] = {}
        self._transfers: dict[Transfer, Transfer] = {}

    def values(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(Value(_TENSORS[v.tensor], self._of(v.shard_spec)) if v.tensor in _TENSORS else v for v in values)

    def steps(self, steps: tuple[Step, ...]) -> Iterator[Step]:
        attends = [step for step in steps if isinstance(step, Attend)]
        first, last = ({step.keys: step for step in order} for order in (attends[::-1], attends))
        for step in steps:
            if not isinstance(step, Attend):
                yield self._transfer(step) if isinstance(step, Transfer) and step.tensors[0] in _TENSORS else step
                continue
            label = step.name.removeprefix("attend ")
            if first[step.keys] is step:
                yield Expand(f"expand {label}", self._of(step.keys), step.keys)
            yield step
            if step.backward and last[step.keys] is step:
                yield Expand(f"expand {label} backward", self._of(step.keys), step.keys, backward=True)

    def _transfer(self, step: Transfer) -> Transfer:
        if step not in self._transfers:
            tensors, name = tuple(map(_TENSORS.__getitem__, step.tensors)), step.name.replace("dkv", "dlatents")
            ends = {"source": self._of(step.source), "target": self._of(step.target)}
            self._transfers[step] = replace(step, name=name, tensors=tensors, **ends)  # type: ignore[arg-type]
        return self._transfers[step]

    def _of(self, keys: ShardSpec) -> ShardSpec:
        if keys not in self._shard_specs:
            remote = keys.remote and replace(keys.remote, owner=self._of(keys.remote.owner))
            heads = np.tile([0, 1], (len(keys.heads), 1))
            self._shard_specs[keys] = ShardSpec(keys.name, keys.tokens, heads, remote)
        return self._shard_specs[keys]
