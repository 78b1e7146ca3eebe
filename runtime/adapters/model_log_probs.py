"""`runtime.model_log_probs`: the log-probabilities of a wrapped transformers model's labels."""

from typing import Literal, overload

import torch.nn.functional as F
from torch import Tensor, nn

from runtime.base.patching import overrides_in
from runtime.loss.log_probs import read_temperature, unstacked

_UNUSED = ("num_items_in_batch", "logits_to_keep", "return_dict", "output_hidden_states", "output_router_logits")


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
    from runtime.adapters.hf.calls import Mode  # transformers is optional.
    from runtime.adapters.hf.forward import MODE_KEYWORD, ModelForward
    from runtime.adapters.hf.heads import LogProbHead, TokenHead

    owners = [getattr(override.run, "__self__", None) for override in overrides_in(model)]
    entry = next((owner for owner in owners if isinstance(owner, ModelForward) and owner.head is not None), None)
    if entry is None or not isinstance(entry.head, TokenHead) or not (entry.head.is_language and entry.is_stock):
        raise ValueError(
            f"{type(model).__name__} has no language head of transformers' own, so its logits cannot be made in "
            "chunks. Load it as a ...ForCausalLM, or use runtime.log_probs."
        )
    if unused := [name for name in _UNUSED if batch.get(name) is not None and batch[name] is not False]:
        raise ValueError(f"model_log_probs returns only log-probabilities and entropies. Leave out {unused[0]}.")
    head = LogProbHead(**vars(entry.head), temperature=temperature, entropy=entropy)
    # The outermost module is called, so that its wrappers and hooks do their work.
    result: Tensor = model(**batch | {"return_dict": True, MODE_KEYWORD: Mode(head=head)})[head.field]
    if head.shifts and batch.get("shift_labels") is None:
        result = F.pad(result[:, :-1], (0, 0, 1, 0))
    return unstacked(result)
