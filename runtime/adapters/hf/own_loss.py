"""A loss that the model's own code computes, on shards."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.heads import token_loss
from runtime.adapters.hf.internals import OWN_LOSS, loss_function_of, token_loss_shifts
from runtime.base.patching import patched
from runtime.base.torch_internals import write_count
from runtime.comm.collectives import summed
from runtime.comm.mesh import parallel_dims_of
from runtime.loss.cross_entropy import Count, check_count
from runtime.sharded_tensor.boundary import to_whole
from runtime.wrapper.batch_metadata import host_batch
from runtime.wrapper.proof import Proof
from runtime.wrapper.stock import has_transformers_forward


class OwnLoss:
    """Stands in for transformers' stock `loss_function` over tokens, which knows neither replicas nor documents.

    Any other loss is that of one device on this replica's batch, and is refused where that is not what was asked for.
    """

    def __init__(self, ctx: HFContext, model: PreTrainedModel, proof: Proof) -> None:
        self._proof = proof
        self._ctx, self._model = ctx, model
        self._stock = loss_function_of(model)
        self._results: list[tuple[Tensor, int]] = []

    def activate(self) -> AbstractContextManager[None]:
        is_stock = token_loss_shifts(self._stock) is not None and self._proof.of_function(self._stock)
        return patched(self._model, OWN_LOSS, self) if is_stock else nullcontext()

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None = None,
        vocab_size: int | None = None,
        num_items_in_batch: Count = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: object,
    ) -> object:
        ctx, shifts = self._ctx.stacks.latest, bool(token_loss_shifts(self._stock))
        given = {"shift_labels": shift_labels} if shifts and shift_labels is not None else {"labels": labels}
        size = None if ctx is None else ctx.batch.inputs[ctx.last].real.shape
        if ctx is None or logits.shape[:-1] != size or any(getattr(x, "shape", None) != size for x in given.values()):
            others |= {"shift_labels": shift_labels} if shifts else {}
            return self._stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, **others)
        compiled, classes = ctx.compiled, logits.shape[-1]
        check_count(compiled, num_items_in_batch)
        host = host_batch({name: to_whole(x) for name, x in given.items() if x is not None})
        ignored = compiled.spec.loss.ignore_index
        if ignore_index != -100:
            host = {name: x.masked_fill(x == ignore_index, ignored) for name, x in host.items()}
        targets = ctx.batch.inputs[ctx.last].targets(host, shift=shifts, ignore_index=ignored, classes=classes)
        assert targets is not None, "labels were given"
        loss = token_loss(ctx, ctx.local(logits, 1, ctx.last), None, targets, classes, num_items_in_batch)
        self._results.append((loss, write_count(loss)))
        return loss

    def joined(self, output: Any, *, had_labels: bool, is_patch: bool) -> object:
        """The output, with the loss of all replicas. is_patch: a library's forward has run in place of the model's."""
        loss = _loss_in(output, had_labels=had_labels)
        if loss is None or any(loss is x and write_count(x) == writes for x, writes in self._results):
            return output
        self._check(is_patch=is_patch)
        parallel_dims = parallel_dims_of(self._ctx.compiled)
        if parallel_dims.loss_group.size == parallel_dims.cp.size or parallel_dims.losses.averages_replicas:
            return output
        means = self._ctx.monitor.mean_losses
        count = next((count for mean, count in means if mean.is_set_to(loss) and not write_count(loss)), None)
        if count is None:
            raise ValueError(
                f"{type(self._model).__name__} computes a loss of its own, which cannot be joined over replicas, as it "
                "is more than one cross-entropy. Compute it from the outputs, or use dp 1."
            )
        count = count.float()
        total, counts = summed(parallel_dims.dp_cp, torch.stack([torch.where(count > 0, loss * count, 0), count]))
        loss = (total / counts.detach().clamp(min=1e-30)).to(loss.dtype)
        return type(output)(**{**output, "loss": loss}) if isinstance(output, dict) else (loss, *output[1:])

    def _check(self, *, is_patch: bool) -> None:
        compiled, ctx = self._ctx.compiled, self._ctx.stacks.latest
        label = f"{type(self._model).__name__} computes a loss of its own"
        if compiled.spec.loss != type(compiled.spec.loss)():
            raise ValueError(f"{label}, which the spec's `loss` cannot change. Remove that section.")
        is_stock = not is_patch and vars(self._model).get(OWN_LOSS) is None and has_transformers_forward(self._model)
        per_token = type(self._model).__name__.endswith(("ForMaskedLM", "ForTokenClassification"))
        if is_stock and not (self._results or per_token) and ctx is not None and ctx.is_packed(ctx.last):
            raise ValueError(
                f"{label}, which knows nothing of packed documents. Compute it from the logits, or give each document "
                "a row of its own."
            )


def has_stock_loss_function(model: PreTrainedModel, proof: Proof) -> bool:
    """Whether `loss_function` is the unchanged one that transformers gives a model of this class."""
    stock = next(cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    kind = next((kind for kind in loss_utils.LOSS_MAPPING if kind in stock), "ForCausalLM")
    function = loss_function_of(model)
    is_in_place = kind != "ForCausalLM" or function is loss_utils.ForCausalLMLoss
    is_selected = OWN_LOSS not in vars(model) and function is loss_utils.LOSS_MAPPING[kind]
    return is_selected and is_in_place and proof.of_function(function)


def _loss_in(output: object, *, had_labels: bool) -> Tensor | None:
    first = output[0] if had_labels and isinstance(output, tuple) and output else None
    loss = output.get("loss") if isinstance(output, dict) else first if getattr(first, "ndim", 1) == 0 else None
    return loss if isinstance(loss, Tensor) else None
