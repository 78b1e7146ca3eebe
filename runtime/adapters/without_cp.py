"""`runtime.without_cp`: run one wrapped model as it was before `apply`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from runtime.base.patching import OWN_ATTENTION, overrides_in, overrides_off


@contextmanager
def without_cp(model: nn.Module) -> Iterator[None]:
    """Turn the split off for a block, in which each rank runs all of this model on its own batch.

    Other models stay as they are. Entering is not collective. The ranks are then plain data-parallel replicas: a
    backward still averages the gradients over dp x cp, unless it is inside `model.no_sync()`.

    Args:
        model: From `runtime.apply`.

    Returns:
        A context manager.

    Raises:
        ValueError: The model is not wrapped.

    Example:
        >>> with runtime.without_cp(model):
        ...     answers = model.generate(own_prompts)
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {type(model).__name__}. Pass the model that runtime.apply returned.")
    if not overrides_in(model):
        raise ValueError(
            f"This {type(model).__name__} was not wrapped by runtime.apply, so there is nothing to turn off. "
            "A model that calls runtime.attention itself takes a plan with cp: 1."
        )
    turn_off = overrides_off
    if any(OWN_ATTENTION in vars(module) for module in model.modules()):
        from runtime.adapters.hf.configs import switched_off as turn_off  # transformers is optional.
    with turn_off(model):
        yield
