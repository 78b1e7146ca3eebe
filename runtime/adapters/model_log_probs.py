"""`runtime.model_log_probs`: the log-probabilities of a wrapped transformers model's labels."""

from typing import Literal, overload

from torch import Tensor, nn

from runtime.base.patching import overrides_in
from runtime.loss.log_probs import read_temperature, unstacked


@overload
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: Literal[False] = False, **batch: object
) -> Tensor: ...
@overload
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: Literal[True], **batch: object
) -> tuple[Tensor, Tensor]: ...
def model_log_probs(
    model: nn.Module, /, *, temperature: float = 1.0, entropy: bool = False, **batch: object
) -> Tensor | tuple[Tensor, Tensor]:
    """Give the log-probability of each label under a wrapped transformers language model.

    The logits are made a chunk of tokens at a time. Collective over all replicas, as the model's forward is.

    Args:
        model: From `runtime.apply`.
        temperature: The logits are divided by it.
        entropy: Also return the entropy of each prediction.
        **batch: What the model's forward takes, with `labels` of [batch, tokens].

    Returns:
        A differentiable tensor shaped like `labels`, whole on every rank, or a pair of those with `entropy`. A value
        stands where its label does. It is 0 for a label that the loss would not count: an ignored one, and under a
        causal head the first of a document.

    Raises:
        ValueError: The model is not wrapped or has no stock language head, or the batch has no labels.

    Example:
        >>> found = runtime.model_log_probs(model, input_ids=ids, labels=ids)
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
