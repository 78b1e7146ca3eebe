"""A language head that gives the log-probabilities of the labels, in place of the loss and the logits."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from runtime.adapters.hf.calls import Mode
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.forward import MODE_KEYWORD, ModelForward
from runtime.adapters.hf.heads import Task, TokenHead
from runtime.adapters.hf.inputs import Arguments
from runtime.base.patching import overrides_in
from runtime.loss.cross_entropy import Count
from runtime.loss.log_probs import local_log_probs
from runtime.sharded_tensor.boundary import from_local
from runtime.wrapper.batch_metadata import TextInputs

_UNUSED = ("num_items_in_batch", "logits_to_keep", "return_dict", "output_hidden_states", "output_router_logits")


@dataclass(frozen=True)
class LogProbHead(TokenHead):
    temperature: float = 1.0
    entropy: bool = False

    def read(self, model: PreTrainedModel, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        task = super().read(model, arguments, inputs, ignore_index)
        if not task.targets:
            raise ValueError("model_log_probs needs labels. Pass labels=input_ids to score every token.")
        return Task(task.targets, predicting_padding=task.predicting_padding, chunked=True)

    def finish(
        self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task, count: Count
    ) -> Arguments:
        x, head = self.local_input(model, ctx, output[self.field])
        ignore_index = ctx.compiled.spec.loss.ignore_index
        with ctx.on_own_tokens():
            targets = ctx.local_tokens(task.targets[0])
            own = local_log_probs(
                x,
                head,
                targets,
                ignore_index=ignore_index,
                temperature=self.temperature,
                entropy=self.entropy,
                same=ctx.head.same_tokens,
            )
        return {self.field: from_local(ctx, own, 1, ctx.placement(ctx.last))}


def run_log_probs(model: nn.Module, batch: Arguments, *, temperature: float, entropy: bool) -> Tensor:
    """[rows, tokens, 1 or 2]. The outermost module is called, so that its wrappers and hooks do their work."""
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
    result: Tensor = model(**batch | {"return_dict": True, MODE_KEYWORD: Mode(head=head)})[head.field]
    return F.pad(result[:, :-1], (0, 0, 1, 0)) if head.shifts and batch.get("shift_labels") is None else result
