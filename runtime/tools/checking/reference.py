"""What one device gives for a batch: the unwrapped model, with each packed document run alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runtime.wrapper.batch_metadata import PACKING_KWARGS, TextInputs

IGNORED = -100


@dataclass(frozen=True)
class StepResult:
    """output: the first float tensor that a model returns, besides its loss."""

    loss: Tensor | None
    output: Tensor | None

    @classmethod
    def of(cls, returned: object) -> "StepResult":
        floats = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        return cls(next((t for t in floats if t.ndim == 0), None), next((t for t in floats if t.ndim), None))


@dataclass(frozen=True)
class BatchDocuments:
    """real: [rows, tokens], False at padding. documents: the row and the real tokens of each that must run alone."""

    real: Tensor | None
    documents: list[tuple[int, Tensor]]

    @classmethod
    def of(cls, batch: Mapping[str, Any], *, shifts: bool) -> "BatchDocuments":
        tokens = _tokens(batch)
        if tokens is None or ("position_ids" in batch and batch["position_ids"].ndim != 2):
            return cls(None, [])
        inputs = TextInputs.read(dict(batch), tokens)
        real = None if inputs.real.all() else torch.from_numpy(inputs.real)
        only_text = not any(isinstance(x, Tensor) and x.ndim > 3 for x in batch.values())
        if not (inputs.starts.any() or (real is not None and shifts and only_text)):
            return cls(real, [])
        documents = [
            (row, torch.from_numpy(np.flatnonzero(inputs.real[row, start:stop]) + start))
            for row, starts in enumerate(inputs.starts)
            for start, stop in pairwise([0, *np.flatnonzero(starts), len(starts)])
        ]
        return cls(real, [(row, tokens) for row, tokens in documents if len(tokens)])


def one_device(model: nn.Module, batch: Mapping[str, Any], pieces: BatchDocuments, *, shifts: bool) -> StepResult:
    """The documents' losses are weighed by their targets."""
    if (tokens := _tokens(batch)) is None or not pieces.documents:
        return StepResult.of(model(**batch))
    size = tokens.shape[:2]
    per_token = {n: x for n, x in batch.items() if isinstance(x, Tensor) and x.ndim > 1 and x.shape[1] == size[1]}
    if "attention_mask" in batch and "position_ids" not in batch:
        per_token["position_ids"] = TextInputs.read(dict(batch), tokens).position_ids
    targets = next((x for x in (batch.get(n) for n in ("labels", "targets")) if isinstance(x, Tensor)), None)
    losses, weights, output = [], [], None
    for row, own in pieces.documents:
        alone = {name: x[row % len(x), own][None] for name, x in per_token.items()}
        result = StepResult.of(model(**{n: x for n, x in (dict(batch) | alone).items() if n not in PACKING_KWARGS}))
        count = len(own) if targets is None else int((targets[row, own[shifts:]] != IGNORED).sum())
        if result.loss is not None and count:
            losses.append(result.loss)
            weights.append(count)
        if result.output is not None and result.output.shape[:2] == (1, len(own)):
            output = result.output.new_zeros(*size, *result.output.shape[2:]) if output is None else output
            output[row, own] = result.output[0]
    total = [loss * weight / sum(weights) for loss, weight in zip(losses, weights, strict=True)]
    return StepResult(torch.stack(total).sum() if total else None, output)


def _tokens(batch: Mapping[str, Any]) -> Tensor | None:
    """A tensor that begins with [rows, tokens]."""
    found = (batch.get(name) for name in ("input_ids", "inputs_embeds", "position_ids"))
    return next((tensor for tensor in found if isinstance(tensor, Tensor) and tensor.ndim > 1), None)
