"""What every wrapped model does around its forward: agree on the batch, share random numbers, return whole tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.base.patching import remove_overrides
from runtime.base.torch_internals import (
    compiler_stance,
    in_backward,
    next_node_number,
    running_node_number,
    suspended_compiler,
)
from runtime.base.trees import tensors_in
from runtime.comm.bad_step import guarded_forward
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.rng import first_ranks_rng
from runtime.parallel.grad_sync import Averager
from runtime.parallel.weight_sync import WeightSync
from runtime.sharded_tensor.boundary import as_output
from runtime.sharded_tensor.monitor import Monitor
from runtime.wrapper import module_modes
from runtime.wrapper.context import CURRENT, Batch, ForwardPass, Parameters
from runtime.wrapper.module_modes import Policy, Survey
from runtime.wrapper.offload import saving_local_parts
from runtime.wrapper.parameter_hooks import remove_parameter_hooks, serve_parameter_hooks
from runtime.wrapper.replicated import compare_ranks
from runtime.wrapper.report import logger, report
from runtime.wrapper.rng_streams import Streams

_ATTRIBUTE = "_seqplan_wrapper"


class _State:
    """What a copy of the model must not inherit. batches: those that autograd graphs keep alive."""

    def __init__(self) -> None:
        self.survey, self.batches, self.reported = Survey(), WeakSet[Batch](), False
        self.plumbing_hooks: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Wrapper:
    """The base of the wrappers of transformers models, diffusers models and plain modules.

    root: the module in the model whose code meets shards.
    draws_elsewhere: its stock code may use Python's or numpy's generator.
    """

    draws_elsewhere = True

    def __init__(self, compiled: Compiled, model: nn.Module, root: nn.Module | None = None) -> None:
        self.compiled, self.model, self.root, self.state = compiled, model, model if root is None else root, _State()
        self.weights = WeightSync(compiled, model)

    def install(self) -> None:
        """Give all ranks the first one's weights, and average their gradients from now on. Collective."""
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

    def policy(self) -> Policy:
        """Find the model's parts as they are now. It raises on all ranks alike if the spec does not fit them."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Take account of modules, patches and hooks that have changed since the last forward."""
        if not self.state.survey.is_current():
            self.state.survey = Survey.take(self, self.compiled, self.root, self.policy())

    def running(self) -> Batch | None:
        """The batch of this model's unfinished forward, if the caller is inside one."""
        batch = CURRENT.get()
        return batch if batch is not None and batch.forward.owner is self else None

    def batch_without_shards(self) -> Batch | None:
        """Autograd numbers its nodes as it makes them, so a recomputation belongs to the batch that made its node."""
        if not in_backward():
            return None
        number = running_node_number()
        found = (batch for batch in self.state.batches if number in batch.nodes)
        return min(found, key=lambda batch: len(batch.nodes), default=None)

    @contextmanager
    def forward_pass(
        self, seed: int, arguments: Mapping[str, Any], device: torch.device, *, with_replicas: bool, training: bool
    ) -> Iterator[ForwardPass]:
        """Run one forward inside, after `refresh` and `agreement`, which gives the seed. Collective."""
        parallel_dims, found = parallel_dims_of(self.compiled), self.state.survey
        compared = compare_ranks(parallel_dims, arguments, foreign=found.foreign, with_replicas=with_replicas)
        if training:
            self.weights.share()
        if torch.is_grad_enabled() and self.compiled.spec.topology.weights != "sharded":
            serve_parameter_hooks(self.model, parallel_dims.dp_cp, self.state.plumbing_hooks)
        monitor = Monitor(parallel_dims.cp, guarded=compared.foreign, sequence=next(iter(self.compiled.spec.sequences)))
        streams = Streams(seed, parallel_dims.dp_cp.index, device)
        forward = ForwardPass(self, monitor, streams, found.labels, Parameters(self.model), self._report)
        monitor.on_mixing = forward.note_mixing
        try:
            with guarded_forward(parallel_dims, with_replicas=with_replicas), ExitStack() as stack:
                if compared.generators_differ and (compared.foreign or self.draws_elsewhere):
                    stack.enter_context(first_ranks_rng(parallel_dims.cp_tp, device))
                stack.enter_context(streams.shared())
                stack.enter_context(saving_local_parts())
                # The compiler cannot trace shards. Regions go back to the caller's stance.
                forward.stance, forward.compiler = stack.enter_context(compiler_stance()), suspended_compiler()
                yield forward
                monitor.check_in("the end of forward")
        finally:
            monitor.finished, monitor.on_mixing, monitor.on_row_position = True, None, None
            monitor.mean_losses.clear()
        if not training:
            self._report(forward)

    @contextmanager
    def using(self, batch: Batch) -> Iterator[None]:
        """The modules that are called inside run on this batch."""
        start = next_node_number()
        self.state.batches.add(batch)
        try:
            with batch.in_force():
                yield
        finally:
            batch.nodes = range(start, next_node_number())

    def whole_outputs(
        self, batch: Batch, value: Any, check: Callable[[Any], None] | None = None, also: Sequence[Tensor] = ()
    ) -> Any:
        """A model's results as plain whole tensors, in whatever it returns them. also: results that are so already."""
        copies: dict[int, Tensor] = {}

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = as_output(batch, value)
                return copies[id(value)]
            if check is not None:
                check(value)
            return _map_fields(convert, value)

        output = convert(value)
        self.keep_for_backward(batch, [*copies.values(), *also])
        return output

    def keep_for_backward(self, batch: Batch, outputs: list[Tensor]) -> None:
        """The graph keeps the batch alive, for the recomputations that look it up."""
        for node in {x.grad_fn for x in outputs} - {None}:
            node.metadata[batch] = None  # type: ignore[union-attr,index]
        self.averager.watch_outputs(outputs)

    def _report(self, forward: ForwardPass) -> None:
        parallel_dims = parallel_dims_of(self.compiled)
        if (
            not self.state.reported
            and parallel_dims.rank == parallel_dims.world.members[0]
            and parallel_dims.cp.size > 1
        ):
            logger.warning(report(self.root, self.state.survey, forward.monitor, forward.saw_shards))
        self.state.reported = True


def facts_of(model: nn.Module, arguments: Mapping[str, Any]) -> dict[str, object]:
    """What the ranks compare before a forward. Other objects have no text that is the same in every process."""
    facts: dict[str, object] = {"training mode": model.training, "grad mode": torch.is_grad_enabled()}
    for name, value in sorted(arguments.items()):
        facts[name] = value if isinstance(value, Tensor | bool | int | float | str) else type(value).__name__
        if not isinstance(value, Tensor):
            facts |= {f"{name}[{index}]": x for index, x in enumerate(tensors_in(value))}
    return facts


def _map_fields(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        items = [change(item) for item in value]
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
