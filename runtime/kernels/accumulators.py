"""The tensors of one pass, and the sums that kernels and transfers add to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from planner.backend import Value
from runtime.base.online_softmax import Partial, accum_dtype


@dataclass(eq=False)
class Workspace:
    """A sum of one term stays in the dtype of that term. It is widened when a second one comes."""

    tensors: dict[Value, Tensor]
    shape: Callable[[Value], tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device
    # For a sum that is written in the order of its tokens, the first token that holds nothing yet.
    _unwritten: dict[Value, int] = field(default_factory=dict)

    def new(self, value: Value, dtype: torch.dtype) -> Tensor:
        self.tensors[value] = torch.empty(self.shape(value), dtype=dtype, device=self.device)
        return self.tensors[value]

    def free(self, value: Value) -> None:
        self.tensors.pop(value, None)
        self._unwritten.pop(value, None)

    def read(self, value: Value) -> Tensor:
        """A value that nothing has written yet is an empty sum."""
        if value not in self.tensors:
            self.new(value, accum_dtype(self.dtype)).fill_(-torch.inf if value.tensor == "part_lse" else 0)
        elif value in self._unwritten:
            self.tensors[value][:, self._unwritten.pop(value) :].zero_()
        return self.tensors[value]

    def writable(self, value: Value, index: tuple[slice, slice, slice]) -> tuple[Tensor, bool]:
        """Some rows, tokens and heads of a running sum, and whether they hold nothing yet and must be overwritten.

        That spares filling them with zeros and reading those again.
        """
        if value not in self.tensors:
            self.new(value, accum_dtype(self.dtype))
            self._unwritten[value] = 0
        if value not in self._unwritten:
            return self.running(value)[index], False
        total, first, tokens = self.tensors[value], self._unwritten[value], index[1]
        part = total[index]
        blank = tokens.start >= first and part.shape[::2] == total.shape[::2]
        if (last := tokens.start if blank else tokens.stop) > first:
            total[:, first:last].zero_()
        self._unwritten[value] = max(first, tokens.stop)
        return part, blank

    def running(self, value: Value) -> Tensor:
        """The sum so far, in float32 or wider, to be added to in place."""
        self.tensors[value] = self.read(value).to(accum_dtype(self.dtype))
        return self.tensors[value]


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Some heads of a running sum. Indexing it gives a view to add to."""

    workspace: Workspace
    value: Value
    heads: slice

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return self.workspace.running(self.value)[:, :, self.heads][index]

    def writable(self, rows: slice, tokens: slice) -> tuple[Tensor, bool]:
        """A view, and whether it holds nothing yet. The caller must then write all of it, and else add to it."""
        return self.workspace.writable(self.value, (rows, tokens, self.heads))

    def start_with(self, term: Tensor) -> bool:
        """Keep a term as the sum, if it is the first and leaves nothing out. Its tokens must be in order.

        That spares filling the sum with zeros, adding to it and rounding it.
        """
        shape = self.workspace.shape(self.value)
        if self.value in self.workspace.tensors or term.numel() != prod(shape):
            return False
        self.workspace.tensors[self.value] = term.contiguous().view(shape).detach()
        return True


class PartialResult(NamedTuple):
    """The partial result of some heads, into which kernels merge their tiles."""

    out: Accumulator
    lse: Accumulator

    def part(self, *index: slice) -> Partial:
        return Partial(self.out[index], self.lse[index])

    def start_with(self, out: Tensor, lse: Tensor) -> bool:
        return self.out.start_with(out) and self.lse.start_with(lse)
