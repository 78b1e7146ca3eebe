"""Change the behaviour of one object of another library, and of no other object of its class."""

from typing import Any

from torch import Tensor


def mix_in(instance: object, mixin: type) -> None:
    """Put the mixin's methods and properties in front of those of the object's class. It still pickles."""
    # accelerate's loaders have a `__class__` property of their own.
    vars(object)["__class__"].__set__(instance, _mixed(type(instance), mixin))


def _mixed(base: type, mixin: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new, (base, mixin), state

    # Python changes an object's class only for one whose first base has the same layout in memory.
    first = type(base.__name__, (base,), {"__module__": base.__module__})
    return type(
        base.__name__, (first, *mixin.__mro__[:-1], base), {"__module__": base.__module__, "__reduce_ex__": reduce}
    )


def _new(base: type, mixin: type) -> Tensor:
    return object.__new__(_mixed(base, mixin))
