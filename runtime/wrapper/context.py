"""The context of a wrapped model's forward, its mutable state, and how code in the model finds them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled, RangeTable
from runtime.attn.api import attention
from runtime.attn.latent import latent_attention
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.torch_internals import after_backward, backward_id, without_function_mode
from runtime.comm.sharding import RunningForward
from runtime.parallel.fsdp_internals import sharded_parameters
from runtime.sharded_tensor.boundary import GuardData, distribute, to_local
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placement, Placements
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.rng_streams import Streams
from runtime.wrapper.steps import Step

_RUNNING: "ContextVar[CPContext | None]" = ContextVar("seqplan_context", default=None)


def current_context(carriers: Iterable[object] = ()) -> "CPContext | None":
    """The context that some code runs in. carriers: arguments of that code, which may be shards or contexts.

    In forward, the running context would do. But a checkpoint runs code again in backward, when none is running. Then
    a shard knows the context that made it, and a layer that gets only plain tensors is handed it as an argument.
    A module that is recomputed with neither asks `Wrapper.recomputed_context`.
    """
    for each in carriers:
        if isinstance(ctx := each.context if isinstance(each, ShardedTensor) else each, CPContext):
            return ctx
    return _RUNNING.get()


class _Tables(dict[str, Placements]):
    """For each sequence of a plan."""


class _Layouts(dict[str, Placement]):
    """For each sequence of a binding."""


class _Warned(set[str]):
    """The subjects on which a plan has warned."""


def warn_once(compiled: Compiled, subject: str, message: str) -> None:
    warned = compiled.plan_state.get(_Warned)
    if subject not in warned:
        warned.add(subject)
        warnings.warn(message, stacklevel=3)


class Parameters:
    """A model's parameters, with what FSDP2 puts in their places."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @cached_property
    def ids(self) -> set[int]:
        return {*map(id, self._model.parameters()), *(id(each.whole) for each in sharded_parameters(self._model))}

    @cached_property
    def shapes(self) -> set[Sequence[int]]:
        return {parameter.shape for parameter in self._model.parameters()}


class LayerMover(Protocol):
    """Under `inputs: local`, it runs layers on other ranks' tokens."""

    def takes(self, module: nn.Module) -> bool: ...

    def call(self, ctx: "CPContext", module: nn.Module, call: Forward, args: Args, kwargs: Kwargs) -> object: ...


class PlannedCall(NamedTuple):
    """An attention call as a layer type of a plan, with its options for `runtime.attention`."""

    compiled: Compiled
    name: str
    options: Kwargs


@dataclass(eq=False)
class ForwardState:
    """What changes during one forward of a wrapped model, and its backward. All contexts of that forward share it."""

    owner: object
    """The model's wrapper."""
    monitor: Monitor
    streams: Streams
    labels: Mapping[nn.Module, str]
    """Each module's name and class."""
    parameters: Parameters
    after_backward: Callable[["ForwardState"], None]
    step: Step
    modules: list[nn.Module] = field(default_factory=list)
    """Those that are running and see shards."""
    attended: set[nn.Module | None] = field(default_factory=set)
    """The modules in which attention has run."""
    saw_shards: set[nn.Module] = field(default_factory=set)
    local_depth: int = 0
    """Above 0 in code that runs on plain tensors, where no module is intercepted."""
    run_next_layer: Callable[[nn.Module, Forward, Args, Kwargs], object] | None = None
    """Set between two layers of a chain, which hand each other plain local tensors."""
    stance: object = None
    """torch.compile's stance from before the forward, which regions go back to."""
    compiler: object = None
    """The torch.compile that regions run under."""
    kept: dict[nn.Module, dict[str, object]] = field(default_factory=dict)
    """Attention's results, for their recomputation."""
    backward: int = -1

    @contextmanager
    def on_plain_tensors(self) -> Iterator[None]:
        self.local_depth += 1
        try:
            with without_function_mode(GuardData):
                yield
        finally:
            self.local_depth -= 1


class CPContext(ShardContext):
    """A plan bound to the lengths and documents of one batch. It is built once, and not changed.

    It is no frozen dataclass, since FSDP2's mixed precision copies each dataclass among a module's arguments.
    """

    mover: LayerMover | None = None

    def __init__(self, forward: ForwardState, compiled: Compiled, layer_types: Mapping[nn.Module, str]) -> None:
        super().__init__(forward.monitor, tuple(shape.length for shape in compiled.shapes.values()))
        self.forward: Final = forward
        self.compiled: Final = compiled
        self.layer_types: Final = layer_types
        """The layer type that the spec gives a module."""

    def placements(self, sequence: str) -> Placements:
        tables = self.compiled.plan_state.get(_Tables)
        if sequence not in tables or tables[sequence].group is not self.group:
            tables[sequence] = Placements(self.group, sequence)
        return tables[sequence]

    def placement(self, sequence: str) -> Placement:
        """The plan's layout of a sequence."""
        layouts = self.compiled.binding_state.get(_Layouts)
        if sequence not in layouts or layouts[sequence].table.group is not self.group:
            layouts[sequence] = self.placement_of(sequence, self.compiled.layout(sequence))
        return layouts[sequence]

    def placement_of(self, sequence: str, table: RangeTable) -> Placement:
        order = np.argsort(table.start)
        return self.placements(sequence).of(table.row[order].repeat((table.stop - table.start)[order]))

    def distribute(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        """A whole tensor as a shard."""
        return distribute(self, x, dim % x.ndim, self.placement(sequence))

    @contextmanager
    def on_own_tokens(self) -> Iterator[None]:
        """For code that is handed this rank's plain tensors."""
        with self.forward.on_plain_tensors(), self.rank_stream():
            yield

    def recorded_outputs(self) -> list[list[object]]:
        """The lists in which a library's hooks collect what modules return."""
        return []

    def local(self, x: Tensor, dim: int, sequence: str) -> Tensor:
        """This rank's tokens of a shard or of a whole tensor, as a plain tensor."""
        local: Tensor = to_local(self, [x], [(dim, self.placement(sequence))])[0]
        return local

    def is_packed(self, sequence: str) -> bool:
        return sequence in self.compiled.shapes and self.compiled.shape(sequence).packed

    def hides_pairs(self, sequence: str) -> bool:
        """Whether the plan hides pairs of which the model knows nothing."""
        rows = self.compiled.shapes[sequence].rows if sequence in self.compiled.shapes else ()
        return bool(self.compiled.masks) or any(row.padding or row.documents[1:] for row in rows)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Inside, this is the running context, and `runtime.shard` uses its layout."""
        running = self.compiled.plan_state.get(RunningForward)
        token = _RUNNING.set(self)
        outer = running.compiled
        running.compiled = self.compiled
        try:
            yield
        finally:
            _RUNNING.reset(token)
            running.compiled = outer

    def attend(self, module: nn.Module | None, planned: PlannedCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`runtime.attention` for a module, on this rank's [batch, heads, tokens, dim] tensors."""
        self.monitor.check_in(f"the attention of {self.forward.labels.get(module, 'the model')}")  # type: ignore[arg-type]
        compiled, name, options = planned
        attend: Forward = latent_attention if "up_projection" in options else attention
        out: Tensor = attend(Plan(compiled), q, k, v, name=name, keep=self._keep(module), **options)
        self.forward.step.attention[name] = compiled
        self.forward.attended.update((module, *self.forward.modules))
        return out

    def warn_of_gathering(self, sequence: str) -> None:
        """Warn only of gathers that precede an attention layer. They cost the memory of one device."""
        if (event := self.monitor.gathered.pop(sequence, None)) is not None:
            advice = f"Name the module in sequences.{sequence}.gather if that is meant."
            warn_once(self.compiled, "gathering", f"{event} runs on the gathered sequence. {advice}")

    def rank_stream(self) -> AbstractContextManager[None]:
        return self.forward.streams.of_rank()

    def is_averaged(self, leaf: Tensor) -> bool:
        return id(leaf) in self.forward.parameters.ids

    def is_weight_shape(self, shape: Sequence[int]) -> bool:
        return shape in self.forward.parameters.shapes

    def entering_backward(self, *, communicates: bool) -> None:
        forward = self.forward
        running = self.compiled.plan_state.get(RunningForward)
        if forward.backward == -1:
            forward.backward = backward_id()
            self.group.meter.start(forward.step.costs)
            after_backward(_EndOfBackward(forward, running))
        # A checkpoint inside a region runs its hooks again, past every interceptor.
        running.compiled = self.compiled
        if communicates:
            self.monitor.check_in("backward")

    def _keep(self, module: nn.Module | None) -> dict[str, object] | None:
        kept = self.forward.kept
        if module is None or not (self.compiled.spec.topology.keep_attention and module.training):
            return None
        if self.monitor.finished:
            # Dropped at its first use, so that each layer's result is freed as backward passes it.
            return kept.pop(module, None)
        # A module that runs twice in one forward is recomputed, since its calls cannot be told apart.
        if module in self.forward.attended:
            kept.pop(module, None)
        else:
            kept[module] = {}
        return kept.get(module)


@dataclass
class _EndOfBackward:
    """The engine drops the callbacks of a backward that fails, so the state is put back when this is freed."""

    forward: ForwardState
    running: RunningForward

    def __call__(self) -> None:
        self.__del__()
        self.forward.monitor.check_in("the end of backward")
        self.forward.after_backward(self.forward)

    def __del__(self) -> None:
        self.forward.backward = -1
        self.running.compiled = None
        if (meter := self.forward.monitor.group.meter).costs is self.forward.step.costs:
            meter.stop()
