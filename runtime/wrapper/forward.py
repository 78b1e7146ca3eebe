"""The one forward of every wrapped model: the ranks agree on the batch, run the model, and return whole tensors."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import Tensor, nn

from planner.backend import Compiled, Keys
from runtime.base.patching import Args, Forward, Kwargs, remove_overrides
from runtime.base.torch_internals import (
    compiler_stance,
    in_backward,
    next_node_number,
    running_node_number,
    suspended_compiler,
)
from runtime.base.trees import map_tensors, tensors_in
from runtime.comm.bad_step import guarded_forward
from runtime.comm.consistency import agreement
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import first_ranks_rng
from runtime.parallel.grad_sync import Averager
from runtime.parallel.weight_sync import WeightSync
from runtime.sharded_tensor.boundary import as_input, as_output
from runtime.sharded_tensor.monitor import Monitor
from runtime.wrapper import module_modes
from runtime.wrapper.batch_metadata import batch_device
from runtime.wrapper.context import CPContext, ForwardState, Parameters, current_context
from runtime.wrapper.module_modes import ModuleModes, Policy
from runtime.wrapper.offload import saving_local_parts
from runtime.wrapper.parameter_hooks import refuse_parameter_hooks, remove_parameter_hooks, serve_parameter_hooks
from runtime.wrapper.proof import Proof
from runtime.wrapper.replicated import compare_ranks
from runtime.wrapper.report import add_memory_note, disagreement, is_out_of_memory, plan_as_run, report
from runtime.wrapper.rng_streams import Streams
from runtime.wrapper.steps import Step, StepLog, autocast_dtype, logger

_ATTRIBUTE = "_seqplan_wrapper"


class _State:
    """What a copy of the model must not inherit."""

    def __init__(self) -> None:
        self.modes = ModuleModes()
        self.nodes = WeakKeyDictionary[CPContext, range]()
        """For each context that a graph keeps alive, the numbers of the autograd nodes that were made in it."""
        self.plumbing_hooks: set[int] = set()
        self.is_fresh = False
        self.reported = self.is_predicted = False
        self.steps = StepLog()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


Context = TypeVar("Context", bound=CPContext)


class ModelCall(ABC, Generic[Context]):
    """One call of a wrapped model. An adapter supplies the steps, and `Wrapper.forward` runs them in this order."""

    outer: CPContext | None = None
    """The context of the model's unfinished forward, if this call is part of one."""
    compares_weights = True
    arguments: Mapping[str, object]
    """By name, once they are read. The ranks compare the floats among them."""

    def __init__(self, wrapper: "Wrapper", module: nn.Module, original: Forward, args: Args, kwargs: Kwargs) -> None:
        self.wrapper = wrapper
        self.module = module
        self.original = original
        self.given = (args, kwargs)
        self.training = module.training and torch.is_grad_enabled()
        self.with_replicas = self.training
        """A loss or a backward will follow, so the other replicas must hear of a failure."""

    @abstractmethod
    def read_inputs(self) -> dict[str, object]:
        """Check the batch, and return what must be equal on all ranks. One rank may raise here alone."""

    @abstractmethod
    def make_context(self, forward: ForwardState) -> Context: ...

    def call_model(self, ctx: Context) -> object:
        """The model's output, which may hold shards."""
        args, kwargs = map_tensors(as_input, self.given)
        return self.original(*args, **kwargs)

    @abstractmethod
    def finish(self, ctx: Context, output: object) -> object:
        """What the caller gets."""


class Wrapper:
    """The base of the wrappers of transformers models, diffusers models and plain modules."""

    draws_elsewhere = True
    """The model's stock code may use Python's or numpy's generator."""

    def __init__(self, compiled: Compiled, model: nn.Module, root: nn.Module | None = None) -> None:
        self.compiled = compiled
        self.model = model
        self.root = model if root is None else root
        """The module in the model whose code meets shards."""
        self.state = _State()
        self.weights = WeightSync(compiled, model)
        self.written = compiled
        """The plan as the caller gave it, before the model filled it in."""
        self.trainer_keys: Keys = {}
        """What a trainer's arguments say of the spec's `training` section."""

    def forward(self, call: ModelCall[Context]) -> object:
        """Collective."""
        parallel_dims = parallel_dims_of(self.compiled)
        outer = call.outer
        if parallel_dims.is_local:
            # As under DDP, a rank may evaluate alone.
            call.with_replicas = torch.is_grad_enabled()
        with agreement(parallel_dims, with_replicas=call.with_replicas and outer is None) as agreed:
            if outer is None and not self.state.is_fresh:
                self.refresh()
            self.state.is_fresh = False
            if call.training and self.compiled.spec.topology.weights == "sharded":
                refuse_parameter_hooks(self.model)
            agreed.facts |= {"the plan": self.fingerprint, **call.read_inputs()}
        with self._forward_state(call, agreed.seed) if outer is None else nullcontext(outer.forward) as forward:
            ctx = call.make_context(forward)
            if ctx.compiled.shapes:
                self.note_batch(forward.step, ctx.compiled)
            with self.using(ctx):
                return call.finish(ctx, call.call_model(ctx))

    @cached_property
    def fingerprint(self) -> str:
        masks = {name: mask.digest for name, mask in self.compiled.masks.items()}
        return f"{self.compiled.spec.model_dump_json(exclude={'model'})} {self.compiled.shapes} {masks}"

    def install(self) -> None:
        """Give all ranks the first one's weights, and average their gradients from now on. Collective."""
        self.policy(Proof())  # A model that does not fit the spec is refused before anything changes.
        self.weights.share()
        self.averager = Averager.of(self.compiled, self.model)
        vars(self.model)[_ATTRIBUTE] = self

    def remove(self) -> None:
        module_modes.undo(self.root)
        remove_parameter_hooks(self.model)
        self.averager.remove()
        for module in self.model.modules():
            remove_overrides(module)
        del vars(self.model)[_ATTRIBUTE]

    @staticmethod
    def within(model: nn.Module) -> "list[Wrapper]":
        return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]

    def policy(self, proof: Proof) -> Policy:
        """Find the model's parts as they are now. It raises on all ranks alike if the spec does not fit them."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Take account of modules, patches and hooks that have changed since the last forward."""
        if not self.state.modes.is_current():
            self.state.modes = ModuleModes.take(self, self.compiled, self.root, self.policy)

    def refresh_quietly(self) -> None:
        """For code that reads the modes before the ranks meet. `forward` raises the error again, on all of them."""
        self.state.is_fresh = False
        with suppress(ValueError):
            self.refresh()
            self.state.is_fresh = True

    def job_keys(self) -> Keys:
        """The keys of a spec that describe this model and how it is trained."""
        return self.trainer_keys

    def plan_as_run(self, step: Step) -> Compiled | None:
        sizes: Counter[torch.dtype] = Counter()
        for parameter in self.model.parameters():
            sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
        return plan_as_run(step, max(sizes, key=sizes.__getitem__, default=torch.float32), self.job_keys())

    def note_batch(self, step: Step, bound: Compiled) -> None:
        step.batch = bound
        parallel_dims = parallel_dims_of(bound)
        # What a rank needs follows from its group's batches, which are noted later.
        if self.state.is_predicted or not step.is_training or parallel_dims.movers is not parallel_dims.cp:
            return
        self.state.is_predicted = True
        if parallel_dims.world.index == 0:
            real = self.plan_as_run(step)
            if real is not None and (text := disagreement(self.written, real)):
                logger.warning(text)

    def _note_failure(self, error: BaseException) -> None:
        steps = self.state.steps.recent
        if steps and is_out_of_memory(error) and (real := self.plan_as_run(steps[-1])) is not None:
            add_memory_note(error, real)

    def running(self) -> CPContext | None:
        """The context of this model's unfinished forward, if the caller is inside one."""
        ctx = current_context()
        return ctx if ctx is not None and ctx.forward.owner is self else None

    def recomputed_context(self) -> CPContext | None:
        """Autograd numbers its nodes as it makes them, so a recomputation belongs to the context that made its node."""
        if not in_backward():
            return None
        number = running_node_number()
        nodes = self.state.nodes
        return min((ctx for ctx in nodes if number in nodes[ctx]), key=lambda ctx: len(nodes[ctx]), default=None)

    @contextmanager
    def _forward_state(self, call: ModelCall[Context], seed: int) -> Iterator[ForwardState]:
        parallel_dims = parallel_dims_of(self.compiled)
        modes = self.state.modes
        device = batch_device(call.module, call.arguments)
        compared = compare_ranks(
            parallel_dims, call.arguments, has_user_code=modes.has_user_code, with_replicas=call.with_replicas
        )
        if call.compares_weights:
            self.weights.keep_equal(with_replicas=call.with_replicas)
        if torch.is_grad_enabled() and self.compiled.spec.topology.weights != "sharded":
            serve_parameter_hooks(self.model, parallel_dims.dp_cp, self.state.plumbing_hooks)
        monitor = Monitor(
            parallel_dims.cp, guarded=compared.has_user_code, sequence=next(iter(self.compiled.spec.sequences))
        )
        streams = Streams(seed, parallel_dims.dp_cp.index, device)
        step = Step(device, autocast_dtype(device), call.training)
        meter = parallel_dims.cp.meter
        forward = ForwardState(self, monitor, streams, modes.labels, Parameters(self.model), self._report, step)
        try:
            with guarded_forward(parallel_dims, with_replicas=call.with_replicas), ExitStack() as stack:
                self.state.steps.begin(step, parallel_dims.cp_tp)
                meter.start(step.costs)
                if compared.generators_differ and (compared.has_user_code or self.draws_elsewhere):
                    stack.enter_context(first_ranks_rng(parallel_dims.cp_tp, device))
                stack.enter_context(streams.shared())
                stack.enter_context(saving_local_parts())
                # The compiler cannot trace shards. Regions go back to the caller's stance.
                forward.stance = stack.enter_context(compiler_stance())
                forward.compiler = suspended_compiler()
                yield forward
                monitor.check_in("the end of forward")
                monitor.check_lent()
        except RuntimeError as error:
            self._note_failure(error)
            raise
        finally:
            meter.stop()
            monitor.finished = True
            monitor.mean_losses.clear()
        if not call.training:
            self._report(forward)

    @contextmanager
    def using(self, ctx: CPContext) -> Iterator[None]:
        """The modules that are called inside run in this context."""
        start = next_node_number()
        try:
            with ctx.activate():
                yield
        finally:
            self.state.nodes[ctx] = range(start, next_node_number())

    def whole_outputs(
        self, ctx: CPContext, value: object, check: Callable[[object], None] | None = None, also: Sequence[Tensor] = ()
    ) -> object:
        """A model's results as plain whole tensors, in whatever it returns them. also: results that are so already."""
        copies: dict[int, Tensor] = {}

        def convert(value: object) -> object:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = as_output(ctx, value)
                return copies[id(value)]
            if check is not None:
                check(value)
            return _map_fields(convert, value)

        output = convert(value)
        outputs = [*copies.values(), *also]
        # The graph keeps the context alive, for the recomputations that look it up.
        for node in {x.grad_fn for x in outputs} - {None}:
            node.metadata[ctx] = None  # type: ignore[union-attr,index]
        self.averager.guard.on_error = WeakMethod(self._note_failure)
        self.averager.watch_outputs(outputs)
        return output

    def _report(self, forward: ForwardState) -> None:
        forward.step.is_finished = True
        parallel_dims = parallel_dims_of(self.compiled)
        if not self.state.reported and parallel_dims.world.index == 0 and parallel_dims.cp.size > 1:
            logger.warning(report(self.root, self.state.modes, forward.monitor, forward.saw_shards))
        self.state.reported = True


def facts_of(model: nn.Module, arguments: Mapping[str, object]) -> dict[str, object]:
    """What the ranks compare before a forward. Other objects have no text that is the same in every process."""
    facts: dict[str, object] = {"training mode": model.training, "grad mode": torch.is_grad_enabled()}
    for name, value in sorted(arguments.items()):
        facts[name] = value if isinstance(value, Tensor | bool | int | float | str) else type(value).__name__
        if not isinstance(value, Tensor):
            facts |= {f"{name}[{index}]": x for index, x in enumerate(tensors_in(value))}
    return facts


def _map_fields(change: Callable[[object], object], value: object) -> object:
    if isinstance(value, (list, tuple)):
        items: list[Any] = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in list(value):
            value[key] = change(value[key])
    elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = [*vars(value)] if isinstance(value, SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
        value = copy.copy(value)
        for name in names:
            object.__setattr__(value, name, change(getattr(value, name)))
    return value
