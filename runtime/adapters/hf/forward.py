"""The forwards that stand in for those of a transformers model, its base model and its stacks."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from runtime.adapters.hf.calls import Entry, KnownCall, Mode, OwnCodeCall
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.heads import RowHead, leaves_loss_to_model
from runtime.adapters.hf.masks import is_dense
from runtime.adapters.hf.moves import moving
from runtime.adapters.hf.packed_scores import unpacked
from runtime.base.patching import Args, Forward, Kwargs, by_keyword
from runtime.base.torch_internals import not_traced
from runtime.base.trees import tensors_in
from runtime.comm.mesh import parallel_dims_of
from runtime.sharded_tensor.monitor import Event
from runtime.wrapper.context import warn_once
from runtime.wrapper.gathered import by_document
from runtime.wrapper.stock import has_transformers_forward

MODE_KEYWORD = "seqplan_mode"
"""Takes a `Mode` through whatever has wrapped the model since."""


class CacheKeeper(Protocol):
    def why_not(self, original: Forward, args: Args, kwargs: Kwargs, mode: Mode | None) -> str | None:
        """Why this call keeps no KV cache, or None if it may."""

    def forward(self, original: Forward, arguments: Kwargs) -> object: ...

    def without_cache(self, output: object, reason: str) -> object: ...


@dataclass(eq=False)
class ModelForward(Entry):
    """Of a model or a base model. Where its family describes it, the whole batch is read before it runs."""

    cache: CacheKeeper | None = None

    @not_traced
    def forward(self, original: Forward, /, *args: object, **kwargs: Any) -> object:
        mode = kwargs.pop(MODE_KEYWORD, None)
        outer = self.wrapper.running()
        if isinstance(outer, HFContext) and self.module in outer.stacks.pending:
            outer.stacks.pending.remove(self.module)
            return self.run_inside(outer, original, by_keyword(original, args, kwargs))
        if isinstance(outer, HFContext) and outer.stacks.document_starts is not None:
            self._yield_to_users_mask(outer, by_keyword(original, args, kwargs))
        if outer is None:
            self.wrapper.refresh_quietly()
            if self._scores_only_rows() and (rows := unpacked(self.module, by_keyword(original, args, kwargs))):
                args, kwargs = (), rows
        if self.cache is None:
            return self.dispatch(original, args, kwargs, mode or Mode())
        if (reason := self.cache.why_not(original, args, kwargs, mode)) is None:
            return self.cache.forward(original, by_keyword(original, args, kwargs))
        output = self.dispatch(original, args, kwargs, mode or Mode())
        return self.cache.without_cache(output, reason) if kwargs.get("use_cache") else output

    def _yield_to_users_mask(self, outer: HFContext, arguments: Kwargs) -> None:
        """A dense mask from the user's code decides alone. One that stock code builds knows nothing of a pack."""
        running = (module for module in reversed(outer.forward.modules) if module is not self.module)
        caller = next(running, self.wrapper.pretrained)
        if is_dense(arguments.get("attention_mask")) and not has_transformers_forward(caller):
            outer.stacks.document_starts = None

    def _scores_only_rows(self) -> bool:
        """Whether it is a sequence classifier whose own code would pool a whole pack."""
        if not any(each.__name__.endswith("ForSequenceClassification") for each in type(self.module).__mro__):
            return False
        scores_documents = isinstance(self.head, RowHead) and self.head.reads == "last" and self.is_stock
        return not scores_documents or bool(self.wrapper.family and self.wrapper.family.mixing)

    def dispatch(self, original: Forward, args: Args, kwargs: Kwargs, mode: Mode) -> Any:
        if mode.patched_forward is not None:
            return self.wrapper.forward(OwnCodeCall(self, mode.patched_forward, args, kwargs, is_patch=True))
        if self.is_stack or self.is_stock:
            arguments = by_keyword(original, args, kwargs)
            if self.head is None or not leaves_loss_to_model(arguments):
                return self.wrapper.forward(KnownCall(self, original, arguments, mode))
        if self.wrapper.running() is not None:
            return original(*args, **kwargs)
        return self.wrapper.forward(OwnCodeCall(self, original, args, kwargs))


class StackForward(ModelForward):
    """Of a stack of layers. It reads its own arguments, unless the model around it has read them already."""

    is_stack = True

    def run_inside(self, ctx: HFContext, original: Forward, arguments: Kwargs) -> object:
        found = self.stacks[0]
        event = self.wrapper.crossing.get(found) if ctx.is_packed(found.stack.sequence) else None
        output: Any = None
        if ctx.stacks.run_folded is not None:
            output, event = ctx.stacks.run_folded(ctx, original, arguments), None
        elif event is None and ctx.compiled.spec.inputs == "local":
            output, event = self._with_moves(ctx, original, arguments)
        elif event is None:
            output, event = found.crossing_documents(ctx, partial(found.forward, ctx, original, arguments))
        if ctx.stacks.unserved is not None:
            message = f"{ctx.stacks.unserved}, so it runs its own attention on gathered keys."
            warn_once(ctx.compiled, "attention", message)
            self.wrapper.configs.switch_back(self.wrapper.pretrained)
            ctx.stacks.unserved = None
            return self.run_inside(ctx, original, arguments)
        if event is not None:
            return self._by_document(ctx, original, arguments, event)
        if found.known and found.stack.sequence == ctx.last:
            output["last_hidden_state"] = ctx.head.last_hidden = ctx.result(output["last_hidden_state"])
        return output

    def _with_moves(self, ctx: HFContext, original: Forward, arguments: Kwargs) -> tuple[object, Event | None]:
        found = self.stacks[0]
        family = self.wrapper.family
        with moving(self.wrapper, found, ctx, arguments) as mover:
            run = partial(found.forward, ctx, original, arguments)
            if not found.known or (family and family.mixing):
                return found.crossing_documents(ctx, run)
            # The caller's own code may look across a rank's documents, as it does under DDP.
            return run() if mover is None else mover.finish(run()), None

    def _by_document(self, ctx: HFContext, original: Forward, arguments: Kwargs, event: Event) -> object:
        """Unknown code that looks across tokens is given one packed document at a time."""
        found = self.stacks[0]
        compiled = ctx.compiled
        sequence = found.stack.sequence
        size = ctx.batch.inputs[found.stack.sequence].real.shape
        arguments = found.arguments(ctx, arguments)

        def piece(name: str, x: Any, rows: slice, tokens: slice) -> object:
            if name == "position_ids":
                return x[..., rows if x.shape[-2] > 1 else slice(None), tokens]
            return x[rows, tokens].contiguous() if isinstance(x, Tensor) else x

        def of_document(rows: slice, tokens: slice) -> object:
            pieces = {name: piece(name, x, rows, tokens) for name, x in arguments.items()}
            output = self.dispatch(original, (), pieces, Mode())
            if any(x.ndim < 3 or x.shape[1] != tokens.stop - tokens.start for x in tensors_in(output)):
                raise ValueError(f"{refusal}, and returns more than a value for each token. {advice}")
            return output

        refusal = f"{event.module} mixes tokens outside attention, in {event.op}"
        advice = "Give each document a row of its own."
        others = [x for name, x in arguments.items() if name != "position_ids" and list(tensors_in(x))]
        by_token = all(isinstance(x, Tensor) and x.shape[:2] == size for x in others)
        parallel_dims = parallel_dims_of(compiled)
        is_collective = compiled.spec.topology.weights != "replicated" or parallel_dims.lockstep
        if self.wrapper.family is not None and not self.wrapper.family.mixing:
            raise ValueError(
                f"{refusal}, and so across packed documents. Name it in sequences.{sequence}.gather, to run it on "
                "each alone."
            )
        if not by_token or (is_collective and parallel_dims.dp > 1):
            raise ValueError(f"{refusal}, and so across packed documents. {advice}")
        self.wrapper.crossing[found] = event
        message = f"{event} may look across packed documents, so the model runs on one document at a time."
        warn_once(compiled, "documents", message)
        output = by_document(compiled.shape(sequence).rows, of_document, 1, 0)
        ctx.stacks.latest = None
        return output
