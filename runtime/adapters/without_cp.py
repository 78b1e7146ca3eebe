"""`runtime.without_cp`: run one wrapped model as it was before `apply`."""

from collections.abc import Iterator
from contextlib import contextmanager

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
    switched = [
        (module.config, vars(module)[OWN_ATTENTION]) for module in model.modules() if OWN_ATTENTION in vars(module)
    ]
    if switched:
        from runtime.adapters.hf.internals import implementation_of, set_implementation  # transformers is optional.
    before = [(config, implementation_of(config)) for config, _ in switched]
    for override in overrides:
        override.off += 1
    try:
        for config, implementation in switched:
            set_implementation(config, implementation)
        yield
    finally:
        for config, implementation in before:
            set_implementation(config, implementation)
        for override in overrides:
            override.off -= 1
