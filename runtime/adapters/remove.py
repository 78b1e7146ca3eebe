"""`runtime.remove`: undo `runtime.apply`."""

from typing import TypeVar

from torch import nn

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
