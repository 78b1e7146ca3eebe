"""The modules of a transformers stack that `sequences.NAME.gather` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runtime.adapters.common.gathered import run_gathered
from runtime.adapters.hf.context import RUN_KEYWORD, Run
from runtime.base.patching import Forward, override_forward

_CHANNELS_FIRST = (nn.Conv1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(eq=False)
class Gathered:
    """A layer need not hand its keywords to such a module, so the run is kept here while the layer is at work."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    _run: Run | None = None

    def install(self, sequence: str) -> None:
        for name, module in self.modules.items():
            override_forward(module, partial(self._forward, name, sequence))

    @contextmanager
    def within(self, run: Run, layer: nn.Module | None = None) -> Iterator[None]:
        """transformers recomputes a layer past any override of its forward, so its checkpoint carries the run too."""
        if not self.modules:
            yield
            return
        own = {} if layer is None else vars(layer)
        outer, checkpoint = self._run, own.get(_CHECKPOINT)
        self._run = run
        if checkpoint is not None:
            own[_CHECKPOINT] = lambda function, *args: checkpoint(partial(self._recomputable, run, function), *args)
        try:
            yield
        finally:
            self._run = outer
            if checkpoint is not None:
                own[_CHECKPOINT] = checkpoint

    def _recomputable(self, run: Run, function: Forward, *args: Any) -> Any:
        with self.within(run):
            return function(*args)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, name: str, sequence: str, original: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        module, run = self.modules[name], kwargs.pop(RUN_KEYWORD, self._run)
        label = f"{name} ({type(module).__name__})"
        if run is None:
            raise ValueError(f"{label} belongs to a context-parallel model, and ran outside it. Call the model itself.")
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        shards = {key: x for key, x in given.items() if isinstance(x, Tensor) and key != "attention_mask"}
        if len({x.shape[:2] for x in shards.values()}) != 1:
            raise ValueError(
                f"{label} takes tensors of shapes {[list(x.shape) for x in shards.values()]}. A gathered module "
                "must take tensors that all begin with [rows, tokens]. Gather around a module that contains it."
            )

        def mixer(pieces: list[Tensor], real: Tensor | None) -> object:
            own = given | dict(zip(shards, pieces, strict=True))
            if "attention_mask" in own:
                own["attention_mask"] = run.key_masks.get(sequence, real)
            return original(*(own[index] for index in range(len(args))), **{key: own[key] for key in kwargs})

        dim = 2 if isinstance(module, _CHANNELS_FIRST) else 1
        return run_gathered(run, sequence, label, mixer, list(shards.values()), dim=dim, training=module.training)
