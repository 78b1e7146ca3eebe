"""`runtime.model_log_probs`: the log-probabilities of a wrapped transformers model's labels."""

from typing import Any, Literal, overload

from torch import Tensor, nn

from runtime.base.patching import overrides_in
from runtime.loss.log_probs import read_temperature, unstacked


@overload
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: Literal[False] = False, **batch: Any
) -> Tensor: ...
@overload
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: Literal[True], **batch: Any
) -> tuple[Tensor, Tensor]: ...
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: bool = False, **batch: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_probs` from a wrapped transformers language model, for the batch that its forward takes with `labels`.

    The result has the shape of `labels`, and each label's log-probability stands where the label does. It is 0 for a
    label that the loss would not count: an ignored one, and under a causal head the first of a document.
    """
    temperature = read_temperature(temperature)
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {type(model).__name__}. Pass the model that runtime.apply returned.")
    if not any(not override.off for override in overrides_in(model)):
        raise ValueError(
            f"This {type(model).__name__} is not context-parallel. Wrap it with runtime.apply, and call "
            "model_log_probs outside runtime.without_cp."
        )
    from runtime.adapters.hf.log_prob_head import run_log_probs  # transformers is optional.

    return unstacked(run_log_probs(model, batch, temperature=temperature, entropy=entropy))
