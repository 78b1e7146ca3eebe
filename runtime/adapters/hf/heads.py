"""The heads of transformers models. The model makes the logits, and the loss is computed here for all ranks.

Its own loss could not serve: it shifts a shard's labels, and takes the mean over one replica.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.adapters.common.batch_metadata import TextInputs, check_range, check_shape
from runtime.adapters.hf.context import HeadInput, Run
from runtime.base.online_softmax import accum_dtype
from runtime.base.readback import select_rows, to_device
from runtime.comm.mesh import parallel_dims_of
from runtime.loss import linear_cross_entropy
from runtime.loss.auxiliary import balance_loss, joined_mean
from runtime.loss.cross_entropy import Count, global_loss
from runtime.loss.linear_cross_entropy import Projection
from runtime.parallel.fsdp_internals import is_fully_sharded, sharded_linear

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """What a batch asks of a head. reads_padding: the result depends on the outputs at padded positions."""

    targets: tuple[Tensor, ...] = ()
    sees: HeadInput = "all"
    reads_padding: bool = False


class Head(Protocol):
    @property
    def labels(self) -> tuple[str, ...]:
        """The arguments that hold its targets. The model never gets them."""

    @property
    def options(self) -> tuple[str, ...]:
        """Its other arguments."""

    def read(self, model: Any, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        """Check the labels. Nothing is sent here, so one rank may raise alone."""

    def finish(self, model: Any, run: Run, output: Any, task: Task, count: Count) -> dict[str, Any]:
        """The fields that replace those of the model's output."""


def projection(model: Any) -> linear_cross_entropy.Head:
    head = model.get_output_embeddings()
    if any(map(is_fully_sharded, head.modules())):
        return Projection(*sharded_linear(head))
    hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return Projection(head.weight, head.bias) if type(head) is nn.Linear and not hooked else head


def capped_projection(model: Any) -> linear_cross_entropy.Head:
    cap = model.config.final_logit_softcapping
    return projection(model) if cap is None else partial(_capped, projection(model), cap)


def _capped(head: Any, cap: float, hidden: Tensor) -> Tensor:
    logits = F.linear(hidden, head.weight, head.bias) if isinstance(head, Projection) else head(hidden)
    return torch.tanh(logits / cap) * cap


def _unchanged(model: Any, hidden: Tensor) -> Tensor:
    return hidden


@dataclass(frozen=True)
class TokenHead:
    """A class for each token, made on the shards.

    shifts: a token predicts the label of the next. balanced: it adds the balance loss of its experts.
    vocabulary: from the model to what makes the logits, so that the loss can do without all of them at once.
    prepare: what the model does to the stack's result before that.
    skips_padding: a padded token is no target, whatever its label.
    """

    shifts: bool = False
    vocabulary: Callable[[Any], linear_cross_entropy.Head] | None = None
    prepare: Callable[[Any, Tensor], Tensor] = _unchanged
    balanced: bool = False
    skips_padding: bool = False
    field: str = "logits"

    @property
    def labels(self) -> tuple[str, ...]:
        return ("labels", "shift_labels") if self.shifts else ("labels",)

    @property
    def options(self) -> tuple[str, ...]:
        return ("logits_to_keep",) if self.shifts else ()

    def read(self, model: Any, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        if self.skips_padding and "labels" in arguments:
            check_shape("labels", labels := arguments["labels"], inputs.real.shape)
            padding = torch.from_numpy(~inputs.real).to(labels.device)
            arguments = arguments | {"labels": labels.masked_fill(padding, ignore_index)}
        targets = inputs.targets(arguments, shift=self.shifts, ignore_index=ignore_index, classes=self._classes(model))
        kept = arguments.get("logits_to_keep", 0)
        chunked = targets is not None and model.training and self.vocabulary is not None
        sees: HeadInput = "all" if isinstance(kept, Tensor) or kept else "none" if chunked else "local"
        return Task(() if targets is None else (targets,), sees)

    def finish(self, model: Any, run: Run, output: Any, task: Task, count: Count) -> dict[str, Any]:
        logits, (hidden,), loss = output[self.field], run.handed["last_hidden_state"], None
        if task.targets:
            with run.streams.own():
                x, head = logits, None
                if self.vocabulary is not None and task.sees != "local":
                    x, head = self.prepare(model, hidden), self.vocabulary(model)
                x, targets = run.held(x, run.last), run.held(task.targets[0], run.last)
                classes = self._classes(model)
                loss = global_loss(run.compiled, x, targets, head=head, classes=classes, count=count, sequence=run.last)
        if task.sees != "all":
            logits = run.gather(logits, 1, run.last) if task.sees == "local" else None
        fields = {"loss": loss, self.field: logits}
        if self.balanced and "router_logits" in run.handed:
            fields["aux_loss"] = balance = self._balance(model, run, joined=loss is not None)
            fields["loss"] = None if loss is None else loss + model.router_aux_loss_coef * balance
        return fields

    def _classes(self, model: Any) -> int:
        text = getattr(model.config, "text_config", model.config)
        classes: int = model.config.num_labels if self.vocabulary is None else text.vocab_size
        return classes

    def _balance(self, model: Any, run: Run, *, joined: bool) -> Tensor:
        parallel_dims, routers = parallel_dims_of(run.compiled), run.handed["router_logits"]
        real = run.held(torch.from_numpy(run.inputs[run.last].real), run.last)
        joined |= model.training and torch.is_grad_enabled()
        logits = [select_rows(run.held(layer, run.last), real) for layer in routers]
        return balance_loss(parallel_dims.dp_cp if joined else parallel_dims.cp, logits, model.num_experts_per_tok)


@dataclass(frozen=True)
class RowHead:
    """A prediction for each row, made on the whole result by every rank alike.

    reads: the token that it pools. The `last` is the last that is not the config's padding token.
    any_problem: the config's `problem_type` chooses the loss, which is otherwise a cross-entropy.
    classes: how many, where the config does not say. choices: the classes are sequences, [rows, choices, tokens].
    """

    reads: Literal["first", "last", "any"]
    any_problem: bool = False
    classes: int | None = None
    choices: bool = False
    labels: tuple[str, ...] = ("labels",)
    options: tuple[str, ...] = ()
    field: str = "logits"

    def read(self, model: Any, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        _refuse_packing(model, inputs)
        rows = len(inputs.real) // (self._classes(model, arguments) if self.choices else 1)
        given = [name for name in self.labels if name in arguments]
        targets = tuple(self._targets(model, arguments, name, rows, ignore_index) for name in given)
        ids, real, pad = arguments.get("input_ids"), inputs.real, getattr(model.config, "pad_token_id", None)
        reads_padding = not (real[:, 0] if self.reads == "first" else real).all()
        if self.reads == "last" and ids is not None and pad is not None:
            reads_padding = bool((ids.cpu().numpy()[~real] != pad).any())
        return Task(targets, reads_padding=reads_padding)

    def finish(self, model: Any, run: Run, output: Any, task: Task, count: Count) -> dict[str, Any]:
        if not task.targets:
            return {}
        logits, problem = output[self.field], self._problem(model)
        logits, targets = logits.to(accum_dtype(logits.dtype)), task.targets[0]
        if problem == "single_label_classification":
            losses = _class_losses(logits, targets, run.compiled.spec.loss.ignore_index)
        else:
            function = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
            losses = function(logits, targets.to(logits), reduction="none")
        return {"loss": joined_mean(run.compiled, losses, count)}

    def _problem(self, model: Any) -> str:
        return str(model.config.problem_type) if self.any_problem else "single_label_classification"

    def _classes(self, model: Any, arguments: Arguments) -> int:
        if self.choices:
            return int(arguments["input_ids" if "input_ids" in arguments else "inputs_embeds"].shape[1])
        return self.classes or int(model.config.num_labels)

    def _targets(self, model: Any, arguments: Arguments, name: str, rows: int, ignore_index: int) -> Tensor:
        labels, config, classes = arguments[name], model.config, self._classes(model, arguments)
        integers = isinstance(labels, Tensor) and labels.dtype in (torch.long, torch.int)
        if self.any_problem and config.problem_type is None:
            # transformers settles it at the first labels too, and keeps it in the config.
            several = "single_label_classification" if integers else "multi_label_classification"
            config.problem_type = "regression" if classes == 1 else several
        if self._problem(model) != "single_label_classification":
            return _one_for_each_row(name, labels, (rows, classes))
        indices = _one_for_each_row(name, labels, (rows,))
        if not integers:
            raise ValueError(f"{name} is {indices.dtype}. Pass the index of each row's class.")
        check_range(name, indices[indices != ignore_index], classes, "the list of classes")
        return indices.long()


@dataclass(frozen=True)
class SpanHead:
    """The first and the last token of an answer, each a softmax over the whole row, with its padding."""

    labels: tuple[str, ...] = ("start_positions", "end_positions")
    options: tuple[str, ...] = ()

    def read(self, model: Any, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        _refuse_packing(model, inputs)
        given = _all_or_none(self.labels, arguments)
        targets = tuple(_one_for_each_row(name, arguments[name], (len(inputs.real),)).long() for name in given)
        return Task(targets, reads_padding=not inputs.real.all())

    def finish(self, model: Any, run: Run, output: Any, task: Task, count: Count) -> dict[str, Any]:
        if not task.targets:
            return {}
        length = output.start_logits.shape[1]
        start, end = (
            joined_mean(run.compiled, _class_losses(logits, targets.clamp(0, length), length), count)
            for logits, targets in zip((output.start_logits, output.end_logits), task.targets, strict=True)
        )
        return {"loss": (start + end) / 2}


@dataclass(frozen=True)
class TwoHeads:
    """The sum of a loss over tokens and one over rows."""

    tokens: TokenHead
    rows: RowHead
    options: tuple[str, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        return self.tokens.labels + self.rows.labels

    def read(self, model: Any, arguments: Arguments, inputs: TextInputs, ignore_index: int) -> Task:
        _all_or_none(self.labels, arguments)
        if "num_items_in_batch" in arguments:
            raise ValueError(f"{type(model).__name__} has two losses, which num_items_in_batch cannot both count.")
        tokens, rows = (head.read(model, arguments, inputs, ignore_index) for head in (self.tokens, self.rows))
        return Task(tokens.targets + rows.targets, tokens.sees, rows.reads_padding)

    def finish(self, model: Any, run: Run, output: Any, task: Task, count: Count) -> dict[str, Any]:
        fields = self.tokens.finish(model, run, output, Task(task.targets[:1], task.sees), count)
        if task.targets:
            fields["loss"] = (
                fields["loss"] + self.rows.finish(model, run, output, Task(task.targets[1:]), count)["loss"]
            )
        return fields


def _class_losses(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    counted = targets != ignore_index
    logits = select_rows(logits, counted).to(accum_dtype(logits.dtype))
    return F.cross_entropy(logits, to_device(targets[counted], logits.device), reduction="none")


def _one_for_each_row(name: str, labels: Any, size: tuple[int, ...]) -> Tensor:
    if not isinstance(labels, Tensor) or labels.squeeze().shape != tuple(n for n in size if n != 1):
        found = f"has shape {list(labels.shape)}" if isinstance(labels, Tensor) else f"is {type(labels).__name__}"
        raise ValueError(f"{name} {found}, but the head predicts {list(size)}. Pass a tensor of that shape.")
    return labels.reshape(size)


def _all_or_none(names: tuple[str, ...], arguments: Arguments) -> list[str]:
    given = [name for name in names if name in arguments]
    if 0 < len(given) < len(names):
        raise ValueError(f"The loss needs both {' and '.join(names)}, but the batch has only {given[0]}.")
    return given


def _refuse_packing(model: Any, inputs: TextInputs) -> None:
    if inputs.starts.any():
        raise ValueError(
            f"{type(model).__name__} makes one prediction for each row, but a row holds several documents. "
            "Give each document a row of its own."
        )
