"""The spec's `memory` section in a wrapped model: checkpoints, their offload, and the MLP in tiles."""

from collections.abc import Callable
from typing import Any

from torch import nn

from planner.backend import Compiled
from runtime.wrapper.memory.checkpoints import prepare_checkpoints
from runtime.wrapper.memory.tiles import prepare_tiles


def prepare_memory(compiled: Compiled, model: nn.Module, pretrained: Any) -> Callable[[], None]:
    """Refuse a key that cannot be carried out, and return the function that installs them once the model is wrapped.

    pretrained: the transformers model in it, or None.
    """
    memory, steps = compiled.spec.memory, []
    if memory.mlp_tiles > 1:
        steps.append(prepare_tiles(compiled, model if pretrained is None else pretrained))
    if memory.checkpoint == "layers":
        steps.append(prepare_checkpoints(compiled, model, pretrained))

    def install() -> None:
        for step in steps:
            step()

    return install
