"""Who is calling. A tensor subclass is told nothing of that, so it is read from the stack."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

_OWN = "runtime.adapters.module"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _source(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller() -> FrameType:
    """The nearest frame outside this package."""
    return next(frame for frame in _frames() if not _source(frame).startswith(_OWN))


def is_autograd(frame: FrameType) -> bool:
    """torch's own bookkeeping, which compares a tensor with its gradient."""
    return _source(frame).startswith(("torch.autograd", "torch.utils.checkpoint", "torch.utils.hooks"))


def is_compiler(frame: FrameType) -> bool:
    return _source(frame).startswith(("torch._dynamo", "torch._subclasses"))


def is_hook(frame: FrameType) -> bool:
    outer = frame.f_back
    if outer is None or outer.f_code.co_name != "inner" or _source(outer) != nn.Module.__module__:
        return False
    return getattr(outer.f_locals.get("hook"), "__code__", None) is frame.f_code


def running_modules() -> Iterator[nn.Module]:
    """Innermost first."""
    for frame in _frames():
        if frame.f_code.co_name in ("forward", "_call_impl") and isinstance(m := frame.f_locals.get("self"), nn.Module):
            yield m


def custom_function() -> tuple[str, bool] | None:
    """The name of the running `autograd.Function`, and whether it is in its backward. A checkpoint is none."""
    if torch.is_grad_enabled():
        return None
    for frame in _frames():
        source, name = _source(frame), frame.f_code.co_name
        if source == "torch.utils.checkpoint":
            return None
        if source == "torch.autograd.function" and name in ("apply", "apply_boxed"):
            own = frame.f_locals
            function = own.get("cls") or own["self"]._forward_cls
            return None if "checkpoint" in function.__name__.lower() else (function.__name__, "cls" not in own)
    return None


def in_checkpoint() -> bool:
    """In the first run of a checkpoint of the reentrant kind."""
    return not torch.is_grad_enabled() and any(
        _source(frame) == "torch.autograd.function"
        and "checkpoint" in getattr(frame.f_locals.get("cls"), "__name__", "").lower()
        for frame in _frames()
    )
