"""Replace an attribute or a module's `forward`, and find modules by the patterns of a spec."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, cast

from torch import nn

Forward = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_OVERRIDES = "_seqplan_overrides"
OWN_ATTENTION = "_seqplan_own_attention"
"""The attribute in which a module with a transformers config keeps the attention implementation that it had."""

# What torch.compile and torch's checkpoint wrapper add to the name of a module.
_WRAPPER_PARTS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)")


@contextmanager
def patched(obj: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a block. One that `obj` had only from its class is inherited again afterwards."""
    is_own = name in vars(obj)
    before = vars(obj).get(name)
    set_attribute(obj, name, value)
    try:
        yield
    finally:
        if is_own:
            set_attribute(obj, name, before)
        elif isinstance(obj, type):
            delattr(obj, name)
        else:
            vars(obj).pop(name, None)


def set_attribute(obj: object, name: str, value: object) -> None:
    """As `setattr`, but past the `__setattr__` of an instance, with which `nn.Module` would register a submodule."""
    if isinstance(obj, type):
        setattr(obj, name, value)
    else:
        vars(obj)[name] = value


class Override:
    """Stands in for a module's `forward`, and calls `run(original, *args, **kwargs)`.

    Hooks would not do, since wrappers such as PEFT's call `forward` directly. Unlike a closure, this
    follows its module through `copy.deepcopy`, and it shows the signature of the original.
    While `off` is above 0, it calls the original.
    """

    def __init__(self, original: Forward, run: Forward, method: str = "forward") -> None:
        self._original, self.run, self.method, self.off = original, run, method, 0
        owner = getattr(original, "__self__", None)
        self.of_class = owner is not None and getattr(original, "__func__", None) is getattr(type(owner), method, None)

    @property
    def __wrapped__(self) -> Forward:
        """The class's method is looked up at each call, since a library may patch the class later."""
        if not self.of_class:
            return self._original
        owner = cast(MethodType, self._original).__self__
        return MethodType(getattr(type(owner), self.method), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs) if self.off else self.run(self.__wrapped__, *args, **kwargs)


def override_forward(module: nn.Module, run: Forward, method: str = "forward") -> None:
    """The module lists its overrides, since other libraries may wrap the method again."""
    if method == "forward" and "_old_forward" in vars(module):
        # accelerate's offloading takes its own forward off and puts it on again, around this attribute.
        method = "_old_forward"
    override = Override(getattr(module, method), run, method)
    setattr(module, method, override)
    vars(module).setdefault(_OVERRIDES, []).append(override)


def remove_overrides(module: nn.Module) -> None:
    """One that another library has wrapped since cannot be taken out, and is turned off for good."""
    overrides: list[Override] = vars(module).pop(_OVERRIDES, [])
    for override in reversed(overrides):
        override.off += 1
        if vars(module).get(override.method) is override:
            del vars(module)[override.method]
            if not override.of_class:
                vars(module)[override.method] = override.__wrapped__


def overrides_in(model: nn.Module) -> list[Override]:
    return [override for module in model.modules() for override in vars(module).get(_OVERRIDES, ())]


@contextmanager
def overrides_off(model: nn.Module) -> Iterator[None]:
    overrides = overrides_in(model)
    for override in overrides:
        override.off += 1
    try:
        yield
    finally:
        for override in overrides:
            override.off -= 1


def is_wrapped(module: nn.Module) -> bool:
    return _OVERRIDES in vars(module) or isinstance(vars(module).get("forward"), Override)


def by_keyword(forward: Forward, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments of a call by name, without those that are None."""
    named = dict(inspect.signature(forward).bind_partial(*args).arguments) if args else {}
    if twice := named.keys() & kwargs.keys():
        raise TypeError(f"forward() got {twice.pop()} both by position and by keyword.")
    return {name: value for name, value in (named | kwargs).items() if value is not None}


def matching(model: nn.Module, patterns: Iterable[str], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules whose names fit a pattern, in which * stands for one part of a name."""
    wanted = [pattern.split(".") for pattern in patterns]
    found = {}
    for name, module in model.named_modules(prefix=prefix):
        plain = _WRAPPER_PARTS.sub("", name).removeprefix(".")
        parts = plain.split(".")
        if any(len(parts) == len(pattern) and all(map(fnmatchcase, parts, pattern)) for pattern in wanted):
            found[plain] = module
    yield from found.items()
