"""`memory.checkpoint` and `memory.offload`: each layer keeps only its input, on the device or in host memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from planner.backend import Compiled
from runtime.base.patching import Forward, override_forward
from runtime.base.torch_internals import call_traced, not_traced
from runtime.base.trees import tensors_in
from runtime.sharded_tensor.tensor import is_sharded
from runtime.wrapper.memory.host_copies import Offloader
from runtime.wrapper.offload import saving_local_parts

_TURNED_ON = "_seqplan_turned_checkpointing_on"


def prepare_checkpoints(compiled: Compiled, model: nn.Module, pretrained: Any) -> Callable[[], None]:
    """transformers' own switch serves where the model has one, since it also keeps a cache out of the layers."""
    has_switch = pretrained is not None and pretrained.supports_gradient_checkpointing
    layers: list[nn.Module]
    if has_switch:
        from transformers.modeling_layers import GradientCheckpointingLayer  # transformers is optional.

        layers = [module for module in pretrained.modules() if isinstance(module, GradientCheckpointingLayer)]
    else:
        layers = list(_listed_layers(model)) if pretrained is None else []
    if not layers and (compiled.spec.memory.offload or not has_switch):
        advice = "Hold them in an nn.ModuleList" if pretrained is None else "transformers cannot checkpoint them"
        raise ValueError(f"memory.checkpoint finds no layers in {type(model).__name__}. {advice}, or remove the key.")

    def install() -> None:
        if has_switch and not getattr(pretrained, f"is_{_switch(pretrained)}"):
            getattr(pretrained, f"{_switch(pretrained)}_enable")({"use_reentrant": False})
            vars(pretrained)[_TURNED_ON] = True
        offloader = Offloader() if compiled.spec.memory.offload else None
        if offloader or not has_switch:
            for layer in layers:
                override_forward(layer, _Layer(layer, offloader, checkpoints_itself=has_switch).forward)

    return install


def undo_checkpoints(model: nn.Module) -> None:
    """Put transformers' switch back."""
    for module in model.modules():
        if vars(module).pop(_TURNED_ON, False):
            getattr(module, f"{_switch(module)}_disable")()


def _switch(model: nn.Module) -> str:
    """transformers has renamed it."""
    return "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost lists of modules, and of chains whose links are all alike."""
    children = list(module.children())
    is_chain = isinstance(module, nn.Sequential) and len(children) > 1 and len(set(map(type, children))) == 1
    for child in children:
        if (is_chain or isinstance(module, nn.ModuleList)) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _listed_layers(child)


@dataclass
class _Layer:
    module: nn.Module
    offloader: Offloader | None
    checkpoints_itself: bool

    @not_traced
    def forward(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        if not (self.module.training and torch.is_grad_enabled()):
            return call_traced(original, args, kwargs)
        with ExitStack() as stack:
            if self.offloader is not None:
                # Masks and rotary tables are shared by all layers, and would stay on the device anyway.
                first = [x for x in tensors_in((args, kwargs)) if x.is_floating_point()][:1]
                stack.enter_context(self.offloader.saving([x.local if is_sharded(x) else x for x in first]))
                stack.enter_context(saving_local_parts())
            if self.checkpoints_itself:
                return call_traced(original, args, kwargs)
            return _checkpointed(original, args, kwargs)


def _checkpointed(original: Forward, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """torch saves only the tensors that are passed by position, and holds on to any other."""
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    others, count = {name: value for name, value in kwargs.items() if name not in names}, len(args)

    def run(*values: object) -> object:
        return call_traced(original, values[:count], others | dict(zip(names, values[count:], strict=True)))

    return checkpoint(run, *args, *(kwargs[name] for name in names), use_reentrant=False)
