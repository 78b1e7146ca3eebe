"""`runtime.without_cp`: run one wrapped model as it was before `apply`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from runtime.base.patching import OWN_ATTENTION, overrides_in


@contextmanager
def without_cp(model: nn.Module) -> Iterator[None]:
    """Inside, each rank runs all of this model on its own batch, as it would have before `apply`.

    Other models stay as they are. The ranks are then plain data-parallel replicas: a backward still averages
    the gradients over dp x cp, unless it is inside `model.no_sync()`.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {type(model).__name__}. Pass the model that runtime.apply returned.")
    overrides = overrides_in(model)
    if not overrides:
        raise ValueError(
            f"This {type(model).__name__} was not wrapped by runtime.apply, so there is nothing to turn off. "
            "A model that calls runtime.attention itself takes a plan with cp: 1."
        )
    modules: list[Any] = [module for module in model.modules() if OWN_ATTENTION in vars(module)]
    modules = [module for module in modules if hasattr(module.config, "_attn_implementation")]
    switched = [module.config._attn_implementation for module in modules]
    for override in overrides:
        override.off += 1
    try:
        # A config passes its choice on to its parts, so parents come first.
        for module in modules:
            module.config._attn_implementation = vars(module)[OWN_ATTENTION]
        yield
    finally:
        for module, implementation in zip(modules, switched, strict=True):
            module.config._attn_implementation = implementation
        for override in overrides:
            override.off -= 1
