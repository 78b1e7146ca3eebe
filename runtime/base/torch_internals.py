"""The private calls into torch's autograd engine, all in one place."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def backward_id() -> int:
    """A number for the running backward, or -1. A reentrant checkpoint's inner backward has its own."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward has finished. If it fails, the engine drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def saved_tensor_hooks() -> list[Callable[..., Any]]:
    """The pack hooks in force, outermost first. Only the top one can be read, so they are taken off and put back."""
    engine: Any = torch._C._autograd
    pairs = []
    while (pair := engine._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        engine._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        engine._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in reversed(pairs)]


def subclasses_off() -> AbstractContextManager[None]:
    """Inside, a tensor subclass acts as a plain tensor."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def version_witness(x: torch.Tensor) -> torch.Tensor:
    """A tensor whose `_version` counts the writes to `x`, without keeping its memory."""
    witness = x.detach()
    witness.data = x.new_empty(0)
    return witness


def under_compile() -> bool:
    """Inside a call that torch.compile has wrapped, traced or not."""
    frames: Any = torch._C._dynamo.eval_frame
    return frames.get_eval_frame_callback() is not None


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Hide some work from the caller's modes, such as the one that records ops for selective checkpointing."""
    context: AbstractContextManager[object] = torch.utils._python_dispatch._disable_current_modes()
    return context


def outside_the_graph(function: F) -> F:
    """As `torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(F, torch._compile._disable_dynamo(function))


def traced(name: str) -> AbstractContextManager[object]:
    """Name a stretch of a profiler's trace. It costs nothing while no profiler runs."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else nullcontext()


def op_has_argument(op: Any, name: str) -> bool:
    """Whether the schema of an op in `torch.ops` has an argument of this name."""
    return any(argument.name == name for argument in op.default._schema.arguments)


def version_of(x: torch.Tensor) -> int:
    """How often the tensor has been written in place. A write through `.data` is not counted."""
    return x._version


def graph_is_retained() -> bool:
    """Whether the running backward was asked to keep its graph, so that another may follow."""
    engine: Any = torch._C._autograd
    return bool(engine._get_current_graph_task_keep_graph())
