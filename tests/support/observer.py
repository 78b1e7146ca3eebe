"""A module hook that only looks. Unlike a caller's hook it changes no module's mode, and sees what the rank holds."""

from runtime.base.trees import map_tensors
from runtime.sharded_tensor.tensor import split_dim


class Observer:
    # The wrapper takes hooks from its own package for plumbing.
    __module__ = "runtime"

    def __init__(self, look):
        self._look = look

    def __call__(self, module, *values):
        self._look(module, *map_tensors(lambda x: x if split_dim(x) is None else x.local, values))
