"""Average the parameters' gradients over dp x cp in every backward.

torch's DDP cannot do this job: it is silently wrong for two forwards followed by two backwards, for a second
backward, and for a parameter that is unfrozen later.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.base.patching import overrides_in
from runtime.base.torch_internals import (
    after_backward,
    backward_id,
    forward_hooks,
    gradient_hooks,
    in_backward,
    not_traced,
    parameters_in,
)
from runtime.comm.bad_step import BackwardGuard, tell_of_failure
from runtime.comm.dtensor import axes_within, is_dtensor, is_split_by_expert
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel import engines
from runtime.parallel.fsdp_internals import active_ddp, reset_after_failure, unaveraged
from runtime.parallel.overlap import BucketOrder, Reduction
from runtime.parallel.unused_params import Unused
from runtime.parallel.weak_model import WeakModel

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_seqplan_averager"


def average_gradients(plan: Plan, model: Model) -> Model:
    """Average the model's gradients over dp x cp: those it has now, and from now on in each backward.

    Collective over dp x cp. The averaging lasts as long as the parameters do, so `model` may be a container that is
    made for this call alone.

    Args:
        model: Any module whose weights are the same on all ranks.

    Returns:
        The model, which gains a `no_sync()` context that puts the averaging off.

    Raises:
        ValueError: `topology.weights` is not `replicated`, or a gradient is sparse.

    Example:
        runtime.average_gradients(plan, nn.ModuleList([encoder, head]))
    """
    if (weights := compiled_of(plan).spec.topology.weights) != "replicated":
        raise ValueError(f"topology.weights is {weights}, so another engine averages the gradients. Use replicated.")
    is_new = isinstance(model, nn.Module) and Averager.plan_of(model) is None
    averager = Averager.of(compiled_of(plan).at_home(), model)
    if is_new and not overrides_in(model):
        averager.watch_for_errors(model)
    averager.watch_parameters()
    averager.average()
    return model


class Averager:
    """Where the weights are not replicated, it only makes sure that another engine averages every gradient.

    The hooks on the parameters keep it alive. It holds them and the model weakly, or none would ever be freed.
    """

    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        self._compiled, self._model = compiled, WeakModel(model)
        self._paused, self._unused = 0, Unused()
        # By id. Each forward looks all parameters up, for which a WeakValueDictionary is too slow.
        self._watched: dict[int, weakref.ref[Tensor]] = {}
        self._unstored: set[int] = set()
        self._schedule, self._under_ddp = BucketOrder(), False
        self._reduction: Reduction | None = None
        self._failed: Reduction | None = None
        self._queued_for = -1
        # A model that `apply` has wrapped runs each backward on all ranks of a replica, even under `no_sync`.
        self.guard, self._is_wrapped = BackwardGuard(), False
        self._handled = id(None)
        # Under ZeRO 2 and 3: the parameters whose gradients this backward has made, in their order.
        self._taken: list[int] | None = None
        # The engine drops a callback whose backward failed, and this reference then dies with it.
        self._queued: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, compiled: Compiled, model: nn.Module) -> "Averager":
        """The model's averager, installed if it has none."""
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is {type(model).__name__}. Pass an nn.Module.")
        averager: Averager | None = vars(model).get(_ATTRIBUTE)
        if averager is None:
            averager = vars(model)[_ATTRIBUTE] = cls(compiled, model)
            if compiled.spec.topology.weights == "replicated":
                vars(model).setdefault("no_sync", averager.no_sync)
                for module in _callable_parts(model):
                    module.register_forward_hook(averager._after_forward)
        averager._compiled = compiled
        averager._listen()
        return averager

    @staticmethod
    def plan_of(model: nn.Module) -> Compiled | None:
        averager: Averager | None = vars(model).get(_ATTRIBUTE)
        return None if averager is None else averager._compiled

    def remove(self) -> None:
        """Take out every hook, so that gradients stay as backward leaves them."""
        model = self._model.get()
        assert model is not None, "the caller holds the model"
        tables = [table for module in model.modules() for table in forward_hooks(module)]
        for table in (*tables, *(table for parameter in model.parameters() for table in gradient_hooks(parameter))):
            for key in [key for key, hook in table.items() if _owner_of(hook) is self]:
                del table[key]
        del vars(model)[_ATTRIBUTE]
        if _owner_of(vars(model).get("no_sync")) is self:
            del vars(model)["no_sync"]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied model has new parameters, which its own averager hooks at the next forward."""
        model = self._model.get()
        return type(self), (self._compiled, nn.Module() if model is None else model)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward only accumulates inside. The next one outside averages all that has gathered."""
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    @property
    def is_paused(self) -> bool:
        return self._paused > 0

    def watch_parameters(self) -> None:
        """Hook those that are new or newly unfrozen, for a backward that passes through no output."""
        for name, parameter in self._model.parameters().items():
            if parameter.requires_grad and parameter.is_leaf and id(parameter) not in self._watched:
                is_cut = is_dtensor(parameter) and axes_within(parameter, parallel_dims_of(self._compiled).dp_cp)
                if is_cut and not self._is_expert(parameter):
                    raise ValueError(f"{name} is sharded over dp or cp. Set topology.weights to external.")
                self._watched[id(parameter)] = weakref.ref(parameter, partial(self._watched.pop, id(parameter)))
                parameter.register_hook(partial(self._on_gradient, id(parameter)))
                parameter.register_post_accumulate_grad_hook(self._on_stored)

    def watch_for_errors(self, model: nn.Module) -> None:
        """For a model that calls `runtime.attention` itself: an error in its training forward reaches all ranks."""
        for module in _callable_parts(model):
            module.register_forward_pre_hook(self._before_own_forward)
            module.register_forward_hook(self._after_own_forward, always_call=True)

    def after_failure(self, *, in_backward: bool) -> None:
        """A step has failed on all ranks, each at another point."""
        self._abandon()
        self._schedule = BucketOrder()
        if (model := self._model.get()) is not None and self._compiled.spec.topology.weights != "replicated":
            reset_after_failure(model, self._reopen, drop_gradients=in_backward)

    def watch_outputs(self, outputs: object, module: nn.Module | None = None) -> None:
        """Queue the averaging from the outermost backward, even on a rank whose parameters get no gradient.

        module: the one that made the outputs, if it may be only a part of the model.
        """
        self._listen()
        self._is_wrapped |= module is None
        if not torch.is_grad_enabled():
            return
        weights, hook, model = self._compiled.spec.topology.weights, self._on_output, self._model.get()
        if weights != "replicated" and self._is_under_deepspeed(self._model.parameters()):
            weights = "replicated"
        if weights == "replicated":
            self._under_ddp |= active_ddp() is not None
            part = model if module is None else module
            if part is None or [p for p in parameters_in(part) if id(p) not in self._watched and p.requires_grad]:
                self._model.adopt(module)
                self.watch_parameters()
        if in_backward():
            return
        tensors = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.grad_fn is not None]
        if weights != "replicated" and model is not None:
            engines.refuse_flat_parameters(self._model.parameters())
            if (reason := unaveraged(model, data := parallel_dims_of(self._compiled).dp_cp, weights)) is None:
                for tensor in tensors:
                    tensor.register_hook(self._enter_backward)
                self._unused.watch(model, data, tensors)
                return
            if model.training:
                raise ValueError(reason)
            hook = partial(_refuse, reason)
        for tensor in tensors:
            tensor.register_hook(hook)

    def average(self) -> None:
        """Average whatever has not been yet. Collective over dp x cp."""
        reduction, self._reduction = self._reduction or self._begin(), None
        if reduction is not None:
            reduction.finish()
            if experts := {name: x for name, x in self._model.parameters().items() if self._is_expert(x)}:
                Reduction(parallel_dims_of(self._compiled).of_experts, experts, None).finish()

    def _is_expert(self, parameter: Tensor) -> bool:
        return self._compiled.spec.topology.splits_experts and is_split_by_expert(parameter)

    def _begin(self) -> Reduction | None:
        if self._failed is not None:
            self._failed.join()
            self._failed = None
        parallel_dims = parallel_dims_of(self._compiled)
        if parallel_dims.dp_cp.size == 1 or not (parameters := self._model.parameters()):
            return None
        if self._is_under_deepspeed(parameters):
            self._taken = [] if any(map(engines.takes_gradients_early, parameters.values())) else None
            return None
        engines.refuse_flat_parameters(parameters)
        if parallel_dims.ep > 1:
            # A bucket that went early would have no fixed place among the all-to-alls of the experts.
            return Reduction(parallel_dims, {n: x for n, x in parameters.items() if not self._is_expert(x)}, None)
        # Only one model at a time can send in the background. DDP writes the gradients until backward ends.
        others = () if parallel_dims.domain is None else parallel_dims.domain.models
        is_busy = any(isinstance(other, Averager) and other._sends_early() for other in others)
        return Reduction(parallel_dims, parameters, None if self._under_ddp or is_busy else self._schedule)

    def _sends_early(self) -> bool:
        if self._failed is not None:
            self._failed.join()
        return self._reduction is not None and self._reduction.sends_early

    def _is_under_deepspeed(self, parameters: dict[str, Tensor]) -> bool:
        if found := engines.is_under_deepspeed(self._model.get(), parameters):
            engines.check_deepspeed(parallel_dims_of(self._compiled), self._compiled.spec.topology.weights)
        return found

    @not_traced
    def _after_forward(self, module: nn.Module, arguments: object, outputs: object) -> None:
        self.watch_outputs(outputs, module)

    def _listen(self) -> None:
        if (domain := parallel_dims_of(self._compiled).domain) is not None:
            domain.models.add(self)

    def _reopen(self) -> None:
        if (domain := parallel_dims_of(self._compiled).domain) is not None:
            domain.reopen("begin forward", with_replicas=True)

    def _before_own_forward(self, module: nn.Module, arguments: object) -> None:
        # A forward may run inside the caller's `except`, whose error is not its own.
        self._handled = id(sys.exc_info()[1])
        if module.training and torch.is_grad_enabled():
            self._reopen()

    def _after_own_forward(self, module: nn.Module, arguments: object, outputs: object) -> None:
        error, learns = sys.exc_info()[1], module.training and torch.is_grad_enabled()
        # A checkpoint ends its recomputation by raising.
        if error is not None and id(error) != self._handled and learns and not in_backward():
            tell_of_failure(parallel_dims_of(self._compiled), error)

    def _enter_backward(self, *_: object) -> None:
        model = self._model.get()
        with_replicas = not self._paused or (model is not None and model.training)
        self.guard.enter(parallel_dims_of(self._compiled), with_replicas=with_replicas, meets=self._is_wrapped)

    def _on_output(self, gradient: Tensor) -> None:
        if self._queued() is None or self._queued_for != backward_id():
            self._queue()

    def _on_gradient(self, parameter: int, gradient: Tensor | None) -> None:
        if self._queued() is None:
            self._queue()
        if gradient is not None:
            self._unstored.add(parameter)
            if self._reduction is not None:
                self._reduction.before_store(parameter)

    def _on_stored(self, parameter: Tensor) -> None:
        # Autograd calls the hook also where a backward has returned None for the parameter.
        if id(parameter) not in self._unstored:
            return
        self._unstored.remove(id(parameter))
        if self._taken is not None:
            self._taken.append(id(parameter))
        if self._reduction is not None:
            self._reduction.after_store(parameter)

    def _queue(self) -> None:
        # Queued twice over, so that it runs after the callback of any wrapper that writes `.grad`, as DDP's does.
        def last() -> None:
            after_backward(finish)

        def finish() -> None:
            self._finish()

        if self._queued() is None:
            self._abandon()
        self._enter_backward()
        self._unstored.clear()
        self._queued, self._queued_for = weakref.ref(finish, self._abandon), backward_id()
        if self._reduction is None and not self._paused:
            self._reduction = self._begin()
        after_backward(last)

    def _abandon(self, *_: object) -> None:
        """A backward has failed. What it began to send must not land in gradients that the caller now clears."""
        if self._reduction is not None:
            self._failed, self._reduction = self._reduction, None
            self._failed.cancel()

    def _finish(self) -> None:
        self._queued = lambda: None
        if self._unstored and parallel_dims_of(self._compiled).dp_cp.size > 1:
            self._abandon()
            raise RuntimeError(
                "torch.autograd.grad gives only this rank's part of a parameter's gradient, since the averaging "
                "over ranks works on .grad. Call backward() and read .grad."
            )
        if self._taken is not None:
            names = {id(parameter): name for name, parameter in self._model.parameters().items()}
            taken, self._taken = self._taken, None
            engines.check_order(parallel_dims_of(self._compiled), [names[each] for each in taken])
        elif self._reduction is not None or not self._paused:
            self.average()


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or if it is a container without a forward, the outermost modules in it that have one."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _owner_of(hook: object) -> object:
    return getattr(getattr(hook, "func", hook), "__self__", None)


def _refuse(reason: str, gradient: Tensor) -> None:
    raise ValueError(reason)
