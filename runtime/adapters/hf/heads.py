"""The heads of transformers models. The model makes the logits, and the loss is computed here for all ranks.

Its own loss knows nothing of packed documents, takes the mean over one replica, and needs all the logits at once.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from planner.backend import Logits
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.internals import kept_logits
from runtime.adapters.hf.lazy_logits import Project, lazy_logits
from runtime.adapters.hf.packed_scores import last_tokens
from runtime.base.online_softmax import accum_dtype
from runtime.base.patching import Kwargs
from runtime.base.readback import select_rows, to_device
from runtime.base.torch_internals import forward_hooks
from runtime.comm.mesh import parallel_dims_of
from runtime.loss import linear_cross_entropy
from runtime.loss.auxiliary import balance_loss, joined_mean
from runtime.loss.cross_entropy import Count, global_loss
from runtime.loss.linear_cross_entropy import Projection
from runtime.loss.log_probs import local_log_probs
from runtime.parallel.fsdp_internals import is_fully_sharded, sharded_linear
from runtime.sharded_tensor.boundary import from_local, to_local, to_whole
from runtime.wrapper.batch_metadata import Flags, TextInputs, check_range, check_shape
from runtime.wrapper.proof import Proof
from runtime.wrapper.stock import has_caller_hooks, is_tokenwise, package_of


@dataclass(frozen=True)
class Task:
    """What a batch asks of a head. reads_padding: the result depends on the outputs at padded positions.

    chunked: where the head is proved, the loss makes the logits a chunk at a time.
    defers_logits: the output's are built when read.
    reads_alone: one rank may read those without the others.
    withheld: the arguments that the head serves in the model's place.
    """

    targets: tuple[Tensor, ...] = ()
    reads_padding: bool = False
    predicting_padding: Flags | None = None
    """The masked positions that have a target or give the next token, and so must be computed."""
    chunked: bool = False
    defers_logits: bool = False
    reads_alone: bool = False
    withheld: Kwargs = field(default_factory=dict)
    count: Count = None
    """The caller's `num_items_in_batch`."""
    pooled: Tensor | None = None
    """For a pack, [2, documents]: the row and the token from which each document's score is made."""


class Head(Protocol):
    @property
    def labels(self) -> tuple[str, ...]:
        """The arguments that hold its targets. The model never gets them."""

    @property
    def options(self) -> tuple[str, ...]:
        """Its other arguments."""

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        """Check the labels. Nothing is sent here, so one rank may raise alone."""

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
        """The fields that replace those of the model's output."""


def leaves_loss_to_model(arguments: Kwargs) -> bool:
    """Labels for the kept logits alone have no place among the tokens, so the model's own loss takes them."""
    labels, tokens = arguments.get("labels"), arguments.get("input_ids", arguments.get("inputs_embeds"))
    has_both = isinstance(labels, Tensor) and isinstance(tokens, Tensor)
    return has_both and _keeps_some(arguments) and labels.shape[1:2] != tokens.shape[1:2]  # type: ignore[union-attr]


def _keeps_some(arguments: Kwargs) -> bool:
    kept = arguments.get("logits_to_keep", 0)
    return isinstance(kept, Tensor) or bool(kept)


def _padding_that_generates(arguments: Kwargs, inputs: TextInputs) -> Flags | None:
    """`generate` keeps the logits of each row's last token, even where that is padding."""
    kept = arguments.get("logits_to_keep")
    if isinstance(kept, Tensor) or kept != 1 or inputs.real[:, -1].all():
        return None
    padding = ~inputs.real
    padding[:, :-1] = False
    return padding


def can_chunk(model: PreTrainedModel, proof: Proof) -> bool:
    """Whether the projection to the vocabulary may be called on any number of tokens, any number of times."""
    parts = model.get_output_embeddings().modules()
    return all(is_tokenwise(part) and proof(part) and not has_caller_hooks(part) for part in parts)


def token_loss(
    ctx: HFContext, x: Tensor, head: linear_cross_entropy.Head, targets: Tensor, classes: int, count: Count
) -> Tensor:
    """The loss of all ranks. x: this rank's logits, or with a head its hidden states. targets: whole."""
    own = ctx.local_tokens(targets)
    same = ctx.head.same_tokens
    return global_loss(ctx.compiled, x, own, head=head, classes=classes, count=count, sequence=ctx.last, same=same)


def _projection(model: PreTrainedModel) -> Projection | nn.Module:
    head = model.get_output_embeddings()
    if any(map(is_fully_sharded, head.modules())):
        return Projection(*sharded_linear(head))
    is_plain = type(head) is nn.Linear and not any(forward_hooks(head)) and "forward" not in vars(head)
    return Projection(head.weight, head.bias) if is_plain and package_of(head.weight) == "torch" else head


@dataclass(frozen=True)
class _Rescaled:
    """A projection, and what the model does to its result."""

    head: Projection | Callable[[Tensor], Tensor]
    factor: float = 1
    cap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        head = self.head
        logits = F.linear(hidden, head.weight, head.bias) if isinstance(head, Projection) else head(hidden)
        logits = logits if self.factor == 1 else logits * self.factor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def _as_function(head: linear_cross_entropy.Head) -> tuple[Project, list[Tensor]]:
    """A head as a function of the hidden states and of its weights, and those weights."""
    if head is None:
        return lambda logits: logits, []
    whole = head if isinstance(head, _Rescaled) else _Rescaled(head)
    inner = whole.head
    named = dict(inner.named_parameters()) if isinstance(inner, nn.Module) else vars(inner)
    named = {name: x for name, x in named.items() if x is not None and x.is_floating_point()}

    def project(hidden: Tensor, *weights: Tensor) -> Tensor:
        given = dict(zip(named, weights, strict=True))
        bound = partial(functional_call, inner, given) if isinstance(inner, nn.Module) else Projection(**given)
        return replace(whole, head=bound)(hidden)

    return project, list(named.values())


@dataclass(frozen=True)
class TokenHead:
    """A class for each token, made on the shards.

    shifts: a token predicts the label of the next. balanced: it adds the balance loss of its experts.
    is_language: its classes are the vocabulary, so its loss does without all the logits at once.
    logits: what the model does to them after its projection. skips_padding: a padded token is no target.
    """

    shifts: bool = False
    is_language: bool = False
    logits: Logits = field(default_factory=Logits)
    balanced: bool = False
    skips_padding: bool = False
    field: str = "logits"

    @property
    def labels(self) -> tuple[str, ...]:
        return ("labels", "shift_labels") if self.shifts else ("labels",)

    @property
    def options(self) -> tuple[str, ...]:
        return ("logits_to_keep",) if self.shifts else ()

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        if self.skips_padding and "labels" in arguments:
            check_shape("labels", labels := arguments["labels"], inputs.real.shape)
            padding = torch.from_numpy(~inputs.real).to(labels.device)
            arguments = arguments | {"labels": labels.masked_fill(padding, ignore_index)}
        targets = inputs.targets(arguments, shift=self.shifts, ignore_index=ignore_index, classes=self._classes(model))
        if targets is None:
            return Task(predicting_padding=_padding_that_generates(arguments, inputs))
        predicting = ~inputs.real & (targets != ignore_index).cpu().numpy()
        task = Task((targets,), predicting_padding=predicting if predicting.any() else None)
        if _keeps_some(arguments):
            return replace(task, withheld={"logits_to_keep": arguments["logits_to_keep"]})
        return replace(task, chunked=self.is_language, defers_logits=self.is_language, reads_alone=not model.training)

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
        logits, loss = output[self.field], None
        if task.targets:
            x, head = self.local_input(model, ctx, logits)
            with ctx.on_own_tokens():
                loss = token_loss(ctx, x, head, task.targets[0], self._classes(model), task.count)
        if task.withheld:
            logits = kept_logits(logits, task.withheld["logits_to_keep"])
        elif task.defers_logits and (ctx.head.hidden is not None or not task.reads_alone):
            logits = lazy_logits(ctx, x, *_as_function(head), logits, read_alone=task.reads_alone)
        fields = {"loss": loss, self.field: logits}
        if self.balanced and output.get("router_logits") and not ctx.replicated:
            fields["aux_loss"] = balance = self._balance(model, ctx, output["router_logits"], joined=loss is not None)
            weight = getattr(model, "router_aux_loss_coef", None)
            weight = model.config.get_text_config().router_aux_loss_coef if weight is None else weight
            fields["loss"] = None if loss is None else loss + weight * balance
        return fields

    def local_input(
        self, model: PreTrainedModel, ctx: HFContext, logits: Tensor
    ) -> tuple[Tensor, linear_cross_entropy.Head]:
        """This rank's hidden states and what makes logits of them, or else its logits and None."""
        if ctx.head.hidden is None:
            return ctx.local(logits, 1, ctx.last), None
        config = model.config.get_text_config()
        multiply, divide, cap = (getattr(config, key) if key else None for key in astuple(self.logits))
        factor = (1 if multiply is None else multiply) / (divide or 1)
        head = _projection(model)
        return ctx.head.hidden, head if factor == 1 and cap is None else _Rescaled(head, factor, cap)

    def _classes(self, model: Any) -> int:
        classes: int = model.config.get_text_config().vocab_size if self.is_language else model.config.num_labels
        return classes

    def _balance(self, model: PreTrainedModel, ctx: HFContext, routers: tuple[Tensor, ...], *, joined: bool) -> Tensor:
        parallel_dims = parallel_dims_of(ctx.compiled)
        real = ctx.local_tokens(torch.from_numpy(ctx.batch.inputs[ctx.last].real))
        joined |= model.training and torch.is_grad_enabled()
        flat = ctx.placement(ctx.last).tiled(len(real))
        routers = to_local(ctx, [x.flatten(0, -2) for x in routers], [(0, flat)] * len(routers))
        top_k = getattr(model, "num_experts_per_tok", None) or model.config.get_text_config().num_experts_per_tok
        logits = [select_rows(layer, real.flatten()) for layer in routers]
        return balance_loss(parallel_dims.loss_group if joined else parallel_dims.cp, logits, top_k)


@dataclass(frozen=True)
class LogProbHead(TokenHead):
    """A language head that gives the log-probabilities of the labels, in place of the loss and the logits."""

    temperature: float = 1.0
    entropy: bool = False

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        task = super().read(model, arguments, inputs, ignore_index)
        if not task.targets:
            raise ValueError("model_log_probs needs labels. Pass labels=input_ids to score every token.")
        return Task(task.targets, predicting_padding=task.predicting_padding, chunked=True)

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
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


@dataclass(frozen=True)
class RowHead:
    """A prediction for each row, made on the whole result by every rank alike.

    reads: the token that it pools. The `last` is the last that is not the config's padding token, and
        is read from each document of a pack.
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

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        ids, real, pad = arguments.get("input_ids"), inputs.real, getattr(model.config, "pad_token_id", None)
        if self.reads != "last":
            _refuse_packing(model, inputs)
        pooled = last_tokens(inputs, ids, pad) if inputs.starts.any() else None
        rows = len(real) if pooled is None else pooled.shape[1]
        rows //= self._classes(model, arguments) if self.choices else 1
        given = [name for name in self.labels if name in arguments]
        targets = tuple(self._targets(model, arguments, name, rows, ignore_index) for name in given)
        if pooled is not None:
            return Task(targets, pooled=pooled)
        reads_padding = not (real[:, 0] if self.reads == "first" else real).all()
        if self.reads == "last" and ids is not None and pad is not None:
            reads_padding = bool((ids.cpu().numpy()[~real] != pad).any())
        return Task(targets, reads_padding=reads_padding)

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
        fields: Kwargs = {}
        if task.pooled is not None and (hidden := ctx.head.last_hidden) is not None:
            rows, tokens = to_device(task.pooled, hidden.device)
            fields[self.field] = model.get_submodule("score")(to_whole(hidden[rows, tokens]))
        if not task.targets:
            return fields
        logits, problem = to_whole(fields.get(self.field, output[self.field])), self._problem(model)
        logits, targets = logits.to(accum_dtype(logits.dtype)), task.targets[0]
        if problem == "single_label_classification":
            losses = _class_losses(logits, targets, ctx.compiled.spec.loss.ignore_index)
        else:
            function = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
            losses = function(logits, targets.to(logits), reduction="none")
        # transformers' own head takes the mean whatever count its Trainer passes.
        is_trainers = parallel_dims_of(ctx.compiled).losses.averages_replicas
        return fields | {"loss": joined_mean(ctx.compiled, losses, None if is_trainers else task.count)}

    def _problem(self, model: PreTrainedModel) -> str:
        return str(model.config.problem_type) if self.any_problem else "single_label_classification"

    def _classes(self, model: Any, arguments: Kwargs) -> int:
        if self.choices:
            return int(arguments["input_ids" if "input_ids" in arguments else "inputs_embeds"].shape[1])
        return self.classes or int(model.config.num_labels)

    def _targets(self, model: Any, arguments: Kwargs, name: str, rows: int, ignore_index: int) -> Tensor:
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

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        _refuse_packing(model, inputs)
        given = _all_or_none(self.labels, arguments)
        targets = tuple(_one_for_each_row(name, arguments[name], (len(inputs.real),)).long() for name in given)
        return Task(targets, reads_padding=not inputs.real.all())

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
        if not task.targets:
            return {}
        length = output["start_logits"].shape[1]
        start, end = (
            joined_mean(ctx.compiled, _class_losses(to_whole(logits), targets.clamp(0, length), length), task.count)
            for logits, targets in zip((output["start_logits"], output["end_logits"]), task.targets, strict=True)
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

    def read(self, model: PreTrainedModel, arguments: Kwargs, inputs: TextInputs, ignore_index: int) -> Task:
        _all_or_none(self.labels, arguments)
        if "num_items_in_batch" in arguments:
            raise ValueError(f"{type(model).__name__} has two losses, which num_items_in_batch cannot both count.")
        tokens, rows = (head.read(model, arguments, inputs, ignore_index) for head in (self.tokens, self.rows))
        return replace(tokens, targets=tokens.targets + rows.targets, reads_padding=rows.reads_padding)

    def finish(self, model: PreTrainedModel, ctx: HFContext, output: ModelOutput, task: Task) -> Kwargs:
        fields = self.tokens.finish(model, ctx, output, replace(task, targets=task.targets[:1]))
        if task.targets:
            fields["loss"] = fields["loss"] + self.rows.finish(model, ctx, output, Task(task.targets[1:]))["loss"]
        return fields


def _class_losses(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    counted = targets != ignore_index
    logits = select_rows(logits, counted).to(accum_dtype(logits.dtype))
    return F.cross_entropy(logits, to_device(targets[counted], logits.device), reduction="none")


def _one_for_each_row(name: str, labels: object, size: tuple[int, ...]) -> Tensor:
    if not isinstance(labels, Tensor) or labels.squeeze().shape != tuple(n for n in size if n != 1):
        found = f"has shape {list(labels.shape)}" if isinstance(labels, Tensor) else f"is {type(labels).__name__}"
        raise ValueError(f"{name} {found}, but the head predicts {list(size)}. Pass a tensor of that shape.")
    return labels.reshape(size)


def _all_or_none(names: tuple[str, ...], arguments: Kwargs) -> list[str]:
    given = [name for name in names if name in arguments]
    if 0 < len(given) < len(names):
        raise ValueError(f"The loss needs both {' and '.join(names)}, but the batch has only {given[0]}.")
    return given


def _refuse_packing(model: PreTrainedModel, inputs: TextInputs) -> None:
    if inputs.starts.any():
        raise ValueError(
            f"{type(model).__name__} makes one prediction for each row, but a row holds several documents. "
            "Give each document a row of its own."
        )
