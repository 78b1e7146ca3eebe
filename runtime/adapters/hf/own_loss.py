"""A loss that the model's own code computes, on shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from runtime.adapters.common.batch_metadata import host_batch
from runtime.adapters.hf.context import Run
from runtime.adapters.hf.internals import OWN_LOSS, token_loss_shifts
from runtime.adapters.sharded.boundary import to_whole
from runtime.base.torch_internals import write_count
from runtime.comm.mesh import parallel_dims_of
from runtime.loss.cross_entropy import check_count, global_loss


class OwnLoss:
    """Stands in for transformers' stock `loss_function` over tokens, which knows neither replicas nor documents.

    Any other loss is that of one device on this replica's batch, and is refused where that is not what was asked for.
    """

    def __init__(self, run: Run, model: Any) -> None:
        self._run, self._model = run, model
        self._stock = model.loss_function if getattr(model, "loss_type", None) or OWN_LOSS in vars(model) else None
        self._results: list[tuple[Tensor, int]] = []

    @contextmanager
    def in_force(self) -> Iterator[None]:
        attributes = vars(self._model)
        if self._stock is None or token_loss_shifts(self._stock) is None:
            yield
            return
        before, attributes[OWN_LOSS] = attributes.get(OWN_LOSS), self
        try:
            yield
        finally:
            del attributes[OWN_LOSS]
            attributes.update({} if before is None else {OWN_LOSS: before})

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None = None,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        run, shifts = self._run.latest, bool(token_loss_shifts(self._stock))
        given = {"shift_labels": shift_labels} if shifts and shift_labels is not None else {"labels": labels}
        size = None if run is None else run.inputs[run.last].real.shape
        if run is None or logits.shape[:-1] != size or any(getattr(x, "shape", None) != size for x in given.values()):
            others |= {"shift_labels": shift_labels} if shifts else {}
            return self._stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, **others)  # type: ignore[misc]
        compiled, classes = run.compiled, logits.shape[-1]
        check_count(compiled, num_items_in_batch)
        host = host_batch({name: to_whole(x) for name, x in given.items() if x is not None})
        ignored = compiled.spec.loss.ignore_index
        if ignore_index != -100:
            host = {name: x.masked_fill(x == ignore_index, ignored) for name, x in host.items()}
        targets = run.inputs[run.last].targets(host, shift=shifts, ignore_index=ignored, classes=classes)
        assert targets is not None, "labels were given"
        local = run.local(logits, 1, run.last)
        loss = global_loss(
            compiled, local, run.held(targets), head=None, classes=classes, count=num_items_in_batch, sequence=run.last
        )
        self._results.append((loss, write_count(loss)))
        return loss

    def check(self, loss: object, *, is_stock: bool) -> None:
        """loss: what the model returned as its loss. is_stock: its forward is transformers' own."""
        if not isinstance(loss, Tensor) or any(loss is x and write_count(x) == n for x, n in self._results):
            return
        compiled, label = self._run.compiled, f"{type(self._model).__name__} computes a loss of its own"
        parallel_dims, run = parallel_dims_of(compiled), self._run.latest
        if parallel_dims.dp_cp.size > parallel_dims.cp.size and not parallel_dims.losses.averages_replicas:
            raise ValueError(
                f"{label}, which cannot be joined over replicas. Compute it from the outputs, or use dp 1."
            )
        if compiled.spec.loss != type(compiled.spec.loss)():
            raise ValueError(f"{label}, which the spec's `loss` cannot change. Remove that section.")
        per_token = type(self._model).__name__.endswith(("ForMaskedLM", "ForTokenClassification"))
        if is_stock and not (self._results or per_token) and run is not None and run.is_packed(run.last):
            raise ValueError(
                f"{label}, which knows nothing of packed documents. Compute it from the logits, or give each document "
                "a row of its own."
            )


def loss_in(output: Any, *, had_labels: bool) -> object:
    if isinstance(output, dict):
        return output.get("loss")
    first = output[0] if had_labels and isinstance(output, tuple) and output else None
    return first if isinstance(first, torch.Tensor) and not first.ndim else None
