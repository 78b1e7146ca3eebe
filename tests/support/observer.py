"""Spies that the wrapper takes for its own plumbing, so that they change no module's mode."""

from runtime.base.trees import map_tensors
from runtime.sharded_tensor.tensor import split_dim


class Trusted:
    """Stands in for a function of a library."""

    __module__ = "runtime"

    def __init__(self, function):
        self._function = function

    def __call__(self, *args, **kwargs):
        return self._function(*args, **kwargs)


class Observer(Trusted):
    """A module hook that only looks, and sees what the rank holds."""

    __module__ = "runtime"

    def __call__(self, module, *values):
        self._function(module, *map_tensors(lambda x: x if split_dim(x) is None else x.local, values))
