"""FSDP2 gives zeros to a parameter that no rank used. One device leaves None, which an optimizer skips."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from runtime.base.torch_internals import after_backward, backward_id
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import ShardedParameter, sharded_parameters


class Unused:
    def __init__(self) -> None:
        self._watched = WeakIdKeyDictionary()
        self._used: set[int] = set()
        self._queued_for = -1

    def watch(self, model: nn.Module, data: Group, outputs: Iterable[Tensor]) -> None:
        """Call this at the end of a forward. Its backward then drops those zeros."""
        parameters = sharded_parameters(model)
        for index, parameter in enumerate(parameters):
            for form in (parameter.shard, parameter.whole):
                if form is not None and form.requires_grad and form not in self._watched:
                    self._watched[form] = True
                    form.register_hook(partial(_note, self._used, index))
        for tensor in outputs if parameters else ():
            tensor.register_hook(partial(self._begin, parameters, data))

    def _begin(self, parameters: list[ShardedParameter], data: Group, gradient: Tensor) -> None:
        if self._queued_for != backward_id():
            self._queued_for = backward_id()
            self._used.update(index for index, each in enumerate(parameters) if each.shard.grad is not None)
            # Queued twice over, so that it runs after FSDP2's own callback.
            after_backward(partial(after_backward, partial(self._finish, parameters, data)))

    def _finish(self, parameters: list[ShardedParameter], data: Group) -> None:
        if not all(parameter.is_reduced() for parameter in parameters):
            return
        marks = torch.tensor([index in self._used for index in range(len(parameters))], dtype=torch.int64, device="cpu")
        self._used.clear()
        for parameter, users in zip(parameters, data.all_reduce(marks).tolist(), strict=True):
            if not users:
                parameter.shard.grad = None


def _note(used: set[int], index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        used.add(index)
