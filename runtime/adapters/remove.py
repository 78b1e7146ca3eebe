"""`runtime.remove` and `runtime.without_cp`: undo `runtime.apply`, for good or for a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn

from runtime.base.patching import OWN_ATTENTION, overrides_in, overrides_off
from runtime.wrapper.forward import Wrapper

Model = TypeVar("Model", bound=nn.Module)


def remove(model: Model) -> Model:
    """Undo `apply` in place: the model runs on one process again, and its gradients are no longer averaged.

    It is not collective. The model keeps its weights, and takes another plan afterwards.

    Args:
        model: What `apply` returned, or a module that holds it.

    Returns:
        The same model.

    Raises:
        ValueError: `apply` has not wrapped it, or has cut its weights for `topology.tp`, `ep` or `weights`.

    Example:
        runtime.remove(model).save_pretrained("out")
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {type(model).__name__}. Pass the model that runtime.apply returned.")
    if not (wrappers := Wrapper.within(model)):
        raise ValueError(f"This {type(model).__name__} has no plan to remove: runtime.apply has not wrapped it.")
    for topology in (wrapper.compiled.spec.topology for wrapper in wrappers):
        if topology.cuts_weights:
            raise ValueError(
                f"The weights of this {type(model).__name__} are cut over the ranks, which cannot be undone in place. "
                "Load its state_dict() into a new model, or use runtime.without_cp."
            )
    for wrapper in wrappers:
        wrapper.remove()
    return model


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
