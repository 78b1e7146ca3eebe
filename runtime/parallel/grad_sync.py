"""Average the parameters' gradients over dp x cp at the end of every backward.

torch's DDP cannot do this job: it is silently wrong for two forwards followed by two backwards, for a second
backward, and for a parameter that is unfrozen later.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.base.online_softmax import accum_dtype
from runtime.base.torch_internals import after_backward, backward_id, in_backward, traced
from runtime.comm.dtensor import axes_within, is_dtensor, own_part
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import unaveraged
from runtime.parallel.unused_params import Unused

Model = TypeVar("Model", bound=nn.Module)

_BUCKET_ELEMENTS = 1 << 23
_ATTRIBUTE = "_seqplan_averager"


def average_gradients(plan: Plan, model: Model) -> Model:
    """Average the model's gradients over dp x cp: those it has now, and from now on after each backward.

    It returns the model, which gains a `no_sync()` context that puts the averaging off.
    """
    if (weights := compiled_of(plan).spec.topology.weights) != "replicated":
        raise ValueError(f"topology.weights is {weights}, so another engine averages the gradients. Use replicated.")
    averager = Averager.of(compiled_of(plan), model)
    averager.watch_parameters()
    averager.average()
    return model


class Averager:
    """Where the weights are not replicated, it only makes sure that another engine averages every gradient."""

    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        self._compiled, self._model = compiled, model
        self._paused, self._unused = 0, Unused()
        self._watched = WeakIdKeyDictionary()
        self._unstored: set[int] = set()
        self._queued_for = -1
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
                model.register_forward_hook(averager._after_forward)
        averager._compiled = compiled
        return averager

    @staticmethod
    def plan_of(model: nn.Module) -> Compiled | None:
        averager: Averager | None = vars(model).get(_ATTRIBUTE)
        return None if averager is None else averager._compiled

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied model has new parameters, which its own averager hooks at the next forward."""
        return type(self), (self._compiled, self._model)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward only accumulates inside. The next one outside averages all that has gathered."""
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    def watch_parameters(self) -> None:
        """Hook those that are new or newly unfrozen, for a backward that passes through no output."""
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and parameter not in self._watched:
                if is_dtensor(parameter) and axes_within(parameter, parallel_dims_of(self._compiled).dp_cp):
                    raise ValueError(f"{name} is sharded over dp or cp. Set topology.weights to external.")
                self._watched[parameter] = True
                parameter.register_hook(partial(_call_weakly, weakref.WeakMethod(self._on_gradient), id(parameter)))
                parameter.register_post_accumulate_grad_hook(partial(_call_weakly, weakref.WeakMethod(self._on_stored)))

    def watch_outputs(self, outputs: object) -> None:
        """Queue the averaging from the outermost backward, even on a rank whose parameters get no gradient."""
        if in_backward() or not torch.is_grad_enabled():
            return
        weights, hook = self._compiled.spec.topology.weights, self._on_output
        tensors = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.grad_fn is not None]
        if weights == "replicated":
            self.watch_parameters()
        elif (reason := unaveraged(self._model, data := parallel_dims_of(self._compiled).dp_cp, weights)) is None:
            self._unused.watch(self._model, data, tensors)
            return
        elif self._model.training:
            raise ValueError(reason)
        else:
            hook = partial(_refuse, reason)
        for tensor in tensors:
            tensor.register_hook(hook)

    def average(self) -> None:
        group = parallel_dims_of(self._compiled).dp_cp
        named = dict(self._model.named_parameters())
        if group.size == 1 or not named:
            return
        marks = [(p.grad is not None, p.grad is not None and p.grad.is_sparse) for p in named.values()]
        used = []
        counts = group.all_reduce(torch.tensor(marks, dtype=torch.int64, device="cpu")).tolist()
        for (name, parameter), (holders, sparse) in zip(named.items(), counts, strict=True):
            if sparse:
                raise ValueError(f"{name} has a sparse gradient, which cannot be averaged. Use sparse=False.")
            if holders and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if is_dtensor(parameter) and is_dtensor(parameter.grad):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            if holders and parameter.grad is not None:
                used.append(own_part(parameter.grad))
        with traced("average gradients"):
            in_buckets(used, lambda flat: group.all_reduce(flat.to(accum_dtype(flat.dtype))).div_(group.size))

    def _after_forward(self, module: nn.Module, arguments: object, outputs: object) -> None:
        self.watch_outputs(outputs)

    def _on_output(self, gradient: Tensor) -> None:
        if self._queued() is None or self._queued_for != backward_id():
            self._queue()

    def _on_gradient(self, parameter: int, gradient: Tensor | None) -> None:
        if self._queued() is None:
            self._queue()
        if gradient is not None:
            self._unstored.add(parameter)

    def _on_stored(self, parameter: Tensor) -> None:
        self._unstored.discard(id(parameter))

    def _queue(self) -> None:
        # Queued twice over, so that it runs after the callback of any wrapper that writes `.grad`, as DDP's does.
        def last() -> None:
            after_backward(self._finish)

        self._unstored.clear()
        self._queued, self._queued_for = weakref.ref(last), backward_id()
        after_backward(last)

    def _finish(self) -> None:
        self._queued = lambda: None
        if self._unstored and parallel_dims_of(self._compiled).dp_cp.size > 1:
            raise RuntimeError(
                "torch.autograd.grad gives only this rank's part of a parameter's gradient, since the averaging "
                "over ranks works on .grad. Call backward() and read .grad."
            )
        if not self._paused:
            self.average()


def _refuse(reason: str, gradient: Tensor) -> None:
    raise ValueError(reason)


def _call_weakly(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    """A strong reference from a parameter's hook would keep the whole model alive."""
    if (bound := method()) is not None:
        bound(*arguments)


def broadcast(group: Group, tensors: Iterable[Tensor]) -> None:
    """Give every rank the first rank's values."""
    if group.size > 1:
        in_buckets(tensors, lambda flat: group.broadcast(flat.view(torch.uint8)).view(flat.dtype))


@torch.no_grad()
def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor by its part of the collective's result, with few calls of bounded size."""

    def flush(bucket: list[Tensor]) -> None:
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))

    bucket: list[Tensor] = []
    elements = 0
    for whole in tensors:
        for tensor in whole.view(-1).split(_BUCKET_ELEMENTS) if whole.is_contiguous() else (whole,):
            alike = bucket and (bucket[0].dtype, bucket[0].device) == (tensor.dtype, tensor.device)
            if bucket and (not alike or elements + tensor.numel() > _BUCKET_ELEMENTS):
                flush(bucket)
                bucket, elements = [], 0
            bucket.append(tensor)
            elements += tensor.numel()
    if bucket:
        flush(bucket)
