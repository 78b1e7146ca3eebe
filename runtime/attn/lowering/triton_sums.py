"""The results and gradients of a Triton program, and the launches that add messages or library results to them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.backend import Ints, Value
from runtime.attn.lowering.base import Frame
from runtime.base.online_softmax import accum_dtype
from runtime.base.upload import upload
from runtime.comm.wire import Format, WireLayout, message_bytes, new_buffer, planes_of
from runtime.kernels.triton import sums as kernels
from runtime.kernels.triton.config import padded

# The elements that one program adds.
_PROGRAM_SIZE = 4096
# The writer that gives zeros to the tokens that nothing else writes, such as padding.
_FILL = 0

Add = Callable[[Frame, Sequence[Tensor]], None]
"""A launch that adds some tensors to a sum."""


class Tensors(NamedTuple):
    """The float32 sums, and the results in their final dtype."""

    sums: tuple[Tensor, ...]
    outs: tuple[Tensor, ...]


class RunningSum:
    """dq, or dk and dv, or a partial result and its lse. See `runtime.kernels.triton.sums` for the rule of writers.

    All writers register while a pass is lowered, in the order in which they run.
    wanted: the tokens that anything reads later. A ring rank holds keys that it only passes on.
    """

    def __init__(self, values: Sequence[Value], size: tuple[int, int], form: Format, device: torch.device) -> None:
        self.values, self._form, self._device = values, form, device
        self.tokens, self.heads = form.batch * size[0], size[1]
        self.wanted: Ints | slice = slice(None)
        self.is_partial = values[0].tensor == "part"
        self.is_remote = values[0].shard_spec.remote is not None
        self._planes, self._nbytes = planes_of(size, form), message_bytes(size, form)
        self._first, self._last = np.full((2, self.tokens), _FILL, dtype=np.int32)
        self._writers = _FILL

    def add_writer(self, tokens: Ints | slice) -> int:
        self._writers += 1
        self._first[tokens] = np.where(self._first[tokens] == _FILL, self._writers, self._first[tokens])
        self._last[tokens] = self._writers
        return self._writers

    @cached_property
    def writers(self) -> Tensor:
        return upload(np.stack([self._first, self._last], axis=1), self._device)

    def open(self, frame: Frame) -> None:
        """Allocate the tensors. What goes back to its owner is written straight into a message."""
        if self.is_remote:
            buffer = new_buffer(self._nbytes, self._device)
            outs = tuple(plane.of(buffer) for plane in self._planes)
        else:
            outs = tuple(torch.empty(plane.shape, dtype=plane.dtype, device=self._device) for plane in self._planes)
        dtype = accum_dtype(self._form.dtypes[0])
        sums = tuple(torch.empty(shape, dtype=dtype, device=self._device) for shape in self._sum_shapes)
        frame.scratch[self] = Tensors(sums, outs)
        frame.workspace.tensors.update(zip(self.values, outs, strict=True))
        if self._fill is not None:
            self._fill(frame, outs)

    def close(self, frame: Frame) -> None:
        del frame.scratch[self]

    def target(self, frame: Frame) -> tuple[Tensor | None, ...]:
        """A partial result, as `store_partial` takes it."""
        sums, outs = frame.scratch[self]
        return sums[0], *outs, frame.sinks

    def adds_tokens(self, tokens: slice) -> Add:
        """For contiguous tensors that cover these tokens."""
        cells = (tokens.stop - tokens.start) * self.heads
        return self._launch(self.add_writer(tokens), None, cells, tokens.start * self.heads, self.heads, 1, 1)

    def adds_packed(self, tokens: Ints) -> Add:
        """For contiguous [tokens, heads, width] tensors of these tokens, which may come several times."""
        widths = self._form.widths
        unit = gcd(8, *widths[: 1 if self.is_partial else None])
        places = np.arange(len(tokens))[:, None] * self.heads * np.array(widths)
        return self._adds_lines(tokens * self.heads, places, self.heads, unit)

    def adds_messages(self, layout: WireLayout) -> Add:
        """For the buffer of some messages, viewed as each tensor's dtype."""
        segments, widths, local_tokens = layout.segments, self._form.widths, layout.size[0]
        line = gcd(self.heads, *(edge for segment in segments for edge in (segment.heads.start, segment.heads.stop)))
        aligned = range(1 if self.is_partial else len(widths))
        unit = gcd(8, *(gcd(widths[i], planes[i].offset) for planes in layout.planes for i in aligned))
        cells, places = [], []
        for segment, planes in zip(segments, layout.planes, strict=True):
            tokens = (np.arange(self._form.batch)[:, None] * local_tokens + segment.token_list()).reshape(-1, 1)
            cells.append((tokens * self.heads + np.arange(segment.heads.start, segment.heads.stop, line)).ravel())
            ahead = np.arange(len(cells[-1]))[:, None] * line
            places.append(np.array([plane.offset for plane in planes]) + ahead * np.array(widths))
        return self._adds_lines(np.concatenate(cells), np.concatenate(places), line, unit)

    def _adds_lines(self, cell: Ints, place: Ints, line: int, unit: int) -> Add:
        """cell: the first of each line of cells. place: [lines, tensors], where its term lies in each source."""
        place[:, : 1 if self.is_partial else None] //= unit
        order = np.argsort(cell, kind="stable")
        cell, place, index = cell[order], place[order], np.arange(len(order))
        opens = np.append(True, cell[1:] != cell[:-1])
        row, term = opens.cumsum() - 1, index - np.maximum.accumulate(np.where(opens, index, 0))
        terms = np.full((row[-1] + 1, term.max() + 1, place.shape[1]), -1)
        terms[row, term] = place
        table = np.column_stack([cell[opens], terms.reshape(len(terms), -1)])
        writer = self.add_writer(cell[opens] // self.heads)
        return self._launch(writer, table, len(table) * line, 0, line, terms.shape[1], unit)

    @cached_property
    def _sum_shapes(self) -> list[tuple[int, ...]]:
        """Kernels need a pointer even where no token has two writers. The lse needs no sum of its own."""
        needed = bool((self._first < self._last).any())
        return [plane.shape if needed else (1,) for plane in self._planes[: 1 if self.is_partial else None]]

    @cached_property
    def _fill(self) -> Add | None:
        wanted = np.arange(self.tokens)[self.wanted]
        unwritten = wanted[self._first[wanted] == _FILL]
        if not len(unwritten) * self.heads:
            return None
        table = unwritten[:, None] * self.heads
        return self._launch(_FILL, table, len(table) * self.heads, 0, self.heads, 0, gcd(8, *self._form.widths))

    def _launch(self, writer: int, table: Ints | None, cells: int, start: int, line: int, terms: int, unit: int) -> Add:
        widths, on_device = self._form.widths, None if table is None else upload(table, self._device)
        each = _PROGRAM_SIZE // max(map(padded, widths))
        grid = (-(-cells // each),)
        fixed: dict[str, Any] = {"writer": writer, "cells": cells, "start": start, "heads": self.heads, "terms": terms}
        fixed |= {"TABLE": on_device, "UNIT": unit, "CELLS": each, "WIDTH": widths[0], "PADDED": padded(widths[0])}
        if self.is_partial:
            fixed |= {"closes": int(not self.is_remote)}
        else:
            fixed |= {"line": line, "DV": widths[-1], "DV_PADDED": padded(widths[-1])}

        def launch(frame: Frame, sources: Sequence[Tensor]) -> None:
            if self.is_partial:
                kernels.merge_kernel[grid](tuple(sources), self.target(frame), self.writers, **fixed)
            else:
                kernels.add_kernel[grid](tuple(sources), *frame.scratch[self], self.writers, **fixed)

        return launch
