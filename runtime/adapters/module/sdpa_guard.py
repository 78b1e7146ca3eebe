"""Attention on whole tensors never reaches a shard's rules, and so would not keep to the plan's documents."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from runtime.adapters.module.op_call import tensors_in
from runtime.adapters.module.placement import Run
from runtime.adapters.module.sharded_tensor import Shard


def guard(run: Run, gathered: Collection[nn.Module]) -> AbstractContextManager[Any]:
    """Where the plan hides no more than the model does, such attention is only slow, and is let be."""
    compiled = run.batch.compiled
    lengths = {shape.length for name, shape in compiled.shapes.items() if run.hides_more(name)}
    return _Guard(run, lengths, gathered) if lengths else nullcontext()


class _Guard(TorchFunctionMode):
    def __init__(self, run: Run, lengths: set[int], gathered: Collection[nn.Module]) -> None:
        self._run, self._lengths, self._gathered = run, lengths, gathered

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention or func is F.multi_head_attention_forward:
            operands = list(tensors_in((args, kwargs)))[:3]
            dim = -2 if func is F.scaled_dot_product_attention else 0
            unsplit = not any(isinstance(x, Shard) for x in operands) and operands[1].shape[dim] in self._lengths
            if unsplit and not any(module in self._gathered for module in self._run.modules()):
                raise ValueError(
                    f"{self._run.where()} attends over the whole sequence, and would ignore the documents, padding or "
                    "masks of the batch. Begin the split before it, and gather around any module that mixes tokens."
                )
        return func(*args, **kwargs or {})
