"""Keep a model's weights equal on all the ranks that hold them."""

from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.base.torch_internals import parameters_in
from runtime.comm.dtensor import axes_within, is_dtensor, own_part
from runtime.comm.mesh import parallel_dims_of
from runtime.parallel.buckets import broadcast


class WeightSync:
    """Call `share` when wrapping, and before each forward that learns: adapters may have been added since."""

    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        self._compiled, self._model = compiled, model
        self._shared, self._begun = WeakValueDictionary[int, Tensor](), False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied model has new parameters, which have not been shared."""
        return type(self), (self._compiled, self._model)

    def share(self) -> None:
        """Give all ranks the first rank's values of new parameters, and the first time of the buffers too."""
        model, parallel_dims = self._model, parallel_dims_of(self._compiled)
        if self._begun and self._compiled.spec.topology.weights != "replicated":
            return
        if self._begun and not {*map(id, parameters_in(model))}.difference(self._shared):
            return
        self._begun = True
        tensors = model.parameters() if self._shared else chain(model.parameters(), model.buffers())
        fresh = [tensor for tensor in tensors if id(tensor) not in self._shared and not tensor.is_meta]
        broadcast(parallel_dims.world, (tensor.data for tensor in fresh if not is_dtensor(tensor)))
        broadcast(
            parallel_dims.dp_cp,
            (own_part(x) for x in fresh if is_dtensor(x) and not axes_within(x, parallel_dims.dp_cp)),
        )
        self._shared.update((id(tensor), tensor) for tensor in fresh)
