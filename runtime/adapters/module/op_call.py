"""One torch call that was given a shard, and the ways to run it."""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.adapters.module.placement import Place
from runtime.adapters.module.sharded_tensor import Shard, local, placed, split, whole
from runtime.adapters.module.stack_inspection import caller, custom_function
from runtime.base.torch_internals import subclasses_off, version_witness

_UPDATES = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


class NeedsWholeError(Exception):
    """A rule cannot run its call on a shard. That must follow from whole shapes, so that all ranks agree."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same lists, tuples and dicts, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, list | tuple | dict):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    items = [mapped(change, item) for item in before]
    if all(map(operator.is_, items, before)):
        return value
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in zip(value, items, strict=True):
            changed[key] = item
        return changed
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


@dataclass(frozen=True)
class Call:
    func: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        """An argument that is given by position or under one of some names."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    @property
    def shards(self) -> list[Shard]:
        return [x for x in tensors_in((self.args, self.kwargs)) if isinstance(x, Shard)]

    @property
    def first(self) -> Shard:
        """The first argument, for a rule that lets no other be a shard."""
        shards = self.shards
        if shards[1:] or id(shards[0]) != id(self.get(0, "input")):
            raise NeedsWholeError
        return shards[0]

    @property
    def in_place(self) -> bool:
        marked = self.name.endswith("_") and not self.name.endswith("__")
        return marked or self.name in _UPDATES or self.name == "__setitem__" or bool(self.kwargs.get("inplace"))

    def on(self, *args: Any, **kwargs: Any) -> "Call":
        return Call(self.func, self.name, args, kwargs)

    def changed(self, change: Callable[[Tensor], Any]) -> "Call":
        return Call(self.func, self.name, mapped(change, self.args), mapped(change, self.kwargs))

    def raw(self) -> Any:
        """Run on the tokens that the shards hold."""
        with subclasses_off():
            return self.func(*self.args, **self.kwargs)

    def giving(self, place: Place) -> Any:
        """Run on the tokens that the shards hold, for a result whose tokens lie at `place`."""
        return mapped(lambda x: x if isinstance(x, Shard) else placed(x, place), self.raw())

    def refuse_in_watcher(self) -> None:
        frame = caller()
        if any(x.place.run.watcher == (id(frame), frame.f_code) for x in self.shards):
            raise ValueError(
                f"The hook {frame.f_code.co_name} reads the shape of a shard, and then calls {self.name}, which works "
                "on the whole sequence. Do that in a module's forward, where shapes are whole."
            )

    def gathering(self) -> Any:
        """Run on the whole sequence. That is right for any operation."""
        shards = self.shards
        self.refuse_in_watcher()
        if function := custom_function():
            raise ValueError(
                f"{shards[0].place.run.where()} runs the autograd function {function[0]}, whose {self.name} cannot "
                f"work on a shard. Name the module in sequences.{shards[0].place.sequence}.gather."
            )
        wholes = {key: whole(x) for key, x in {id(x): x for x in shards}.items()}
        call = self.changed(lambda x: wholes.get(id(x), x))
        result = call.func(*call.args, **call.kwargs)
        if any(x.ndim for x in tensors_in(result)) or self.in_place:
            for x in shards:
                note_mixing(x, self.name)
        targets = tensors_in((self.args[:1] if self.in_place else (), self.kwargs.get("out")))
        for target in targets:
            if isinstance(target, Shard):
                local(target).copy_(local(split(wholes[id(target)], target.place)))
                result = target if result is wholes[id(target)] else result
        if self.in_place:
            return result
        shard, source = shards[0], wholes[id(shards[0])]
        run, plain = shard.place.run, [x for x in tensors_in(result) if type(x) is Tensor and x.layout == torch.strided]
        views = [x for x in plain if x.untyped_storage() is source.untyped_storage()]
        if views and not (run.finished or source.is_inference()):
            witness = version_witness(views[0])
            run.borrowed.append((witness, witness._version, run.where()))
        fits = not views and plain and plain[0] is result and result.shape == source.shape
        return split(result, shard.place) if fits else result


def note_mixing(x: Shard, operation: str) -> None:
    """Whole numbers are ids, positions and masks, which are cheap to gather and are the model's to mix."""
    run = x.place.run
    with subclasses_off():
        counts = x.is_floating_point() or x.is_complex()
    if counts and not run.finished and x.place.sequence not in run.mixed:
        run.mixed[x.place.sequence] = f"{operation.strip('_')} in {run.where()}"
