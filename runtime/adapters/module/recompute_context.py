"""Find the batch for a module whose inputs are whole, and so do not carry it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from runtime.adapters.module.placement import Run
from runtime.base.torch_internals import in_backward, next_node_number, running_node_number


class RecomputeContext:
    """Autograd numbers its nodes as it makes them, so a recomputation belongs to the forward that made its node."""

    def __init__(self) -> None:
        self.count = 0
        self._running: Run | None = None
        self._spans: WeakSet[Run] = WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @contextmanager
    def running(self, run: Run) -> Iterator[None]:
        outer, self._running, self.count = self._running, run, self.count + 1
        start = next_node_number()
        try:
            yield
        finally:
            self._running, run.finished, run.nodes = outer, True, range(start, next_node_number())
            self._spans.add(run)

    def current(self) -> Run | None:
        """None for a module that is called on its own, outside the model's forward."""
        if self._running is not None or not in_backward():
            return self._running
        number = running_node_number()
        return next((run for run in self._spans if number in run.nodes), None)
