"""Run a module that mixes tokens outside attention: on the gathered sequence, a document at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.backend import Row
from runtime.base.patching import Args, Forward, Kwargs
from runtime.base.readback import to_device
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import as_input, distribute, to_whole
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.context import CPContext


class GatheredModule:
    """Every rank runs the module on plain whole tensors, which any kernel takes, and keeps its part of the result."""

    def __init__(self, sequence: str) -> None:
        self.sequence = sequence

    def __call__(self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs) -> object:
        shards: list[Any] = [x for x in tensors_in((args, kwargs)) if split_dim(x) is not None]
        label, packed = ctx.monitor.where(), ctx.is_packed(self.sequence)
        if packed and not (shards and all(x.placement.size == ctx.placement(self.sequence).size for x in shards)):
            raise ValueError(
                f"{label} must run on each packed document, but is not given shards of {self.sequence} with the tokens "
                "in a dim of their own. Gather around a module that contains it, and begin the split before that."
            )
        for x in shards:
            ctx.monitor.traffic[ctx.monitor.event("gather")] += x.nbytes
        copies = {id(x): to_whole(x) for x in tensors_in((args, kwargs))}
        args, kwargs = map_tensors(lambda x: copies[id(x)], (args, kwargs))
        with ctx.forward.on_plain_tensors():
            if packed:
                dims = {id(copies[id(x)]): x.axis for x in shards}
                result = self._by_document(ctx, call, args, kwargs, dims, shards[0])
            else:
                result = call(*args, **kwargs)

        def split_again(y: Tensor) -> Tensor:
            y = as_input(y)  # Its backward may call raw kernels too.
            alike = shards and y.ndim == shards[0].ndim and y.shape[shards[0].axis] == shards[0].placement.size
            return distribute(ctx, y, shards[0].axis, shards[0].placement) if alike else y

        return map_tensors(split_again, result)

    def _by_document(
        self, ctx: CPContext, call: Forward, args: Args, kwargs: Kwargs, dims: dict[int, int], lead: Any
    ) -> object:
        label, rows, dim = ctx.monitor.where(), ctx.compiled.shape(self.sequence).rows, lead.axis
        if ctx.compiled.shape(self.sequence).is_tree:
            raise ValueError(f"{label} runs on each document alone, so it cannot follow a tree. Unfold the batch.")
        row_dim = None if lead.ndim < 3 else int(dim == 0)
        if row_dim is None and len({row.documents for row in rows}) > 1:
            raise ValueError(f"{label} takes no batch dim, but the rows of {self.sequence} hold different documents.")

        def run(row: slice, tokens: slice) -> object:
            def piece(x: Tensor) -> Tensor:
                if id(x) not in dims:
                    return x
                x = x.narrow(dims[id(x)], tokens.start, tokens.stop - tokens.start)
                return x if row_dim is None or x.shape[row_dim] == 1 else x[(slice(None),) * row_dim + (row,)]

            given = map_tensors(piece, kwargs)
            if "attention_mask" in given:
                given = given | {"attention_mask": _padding_mask(rows, row, tokens, lead)}
            result = call(*map_tensors(piece, args), **given)
            for y in tensors_in(result):
                if y.ndim != lead.ndim or y.shape[dim] != tokens.stop - tokens.start:
                    raise ValueError(
                        f"{label} returned shape {list(y.shape)} for {tokens.stop - tokens.start} tokens in dim {dim}. "
                        "A gathered module must return as many tokens as it took. Gather around a module that "
                        "contains it."
                    )
            return result

        return by_document(rows, run, dim, row_dim or 0)


def by_document(rows: Sequence[Row], run: Callable[[slice, slice], object], dim: int, row_dim: int) -> object:
    """Call `run(rows, tokens)` for each document, and join the results. Rows with the same documents go together."""
    alike = len({row.documents for row in rows}) == 1
    results = []
    for index, row in enumerate(rows[:1] if alike else rows):
        chosen = slice(None) if alike else slice(index, index + 1)
        spans = pairwise(accumulate(row.documents, initial=0))
        results.append(_joined([run(chosen, slice(start, stop)) for start, stop in spans], dim))
    return _joined(results, row_dim)


def _joined(results: list[object], dim: int) -> object:
    if len(results) == 1:
        return results[0]
    columns = zip(*map(tensors_in, results), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns), dim), results[0])


def _padding_mask(rows: Sequence[Row], chosen: slice, tokens: slice, like: Tensor) -> Tensor | None:
    """[rows, tokens], False at the padding, or None where there is none."""
    if not any(row.padding or row.unseen for row in rows):
        return None
    real = torch.from_numpy(np.stack([row.real_tokens() for row in rows]))
    return to_device(real.expand(len(like), -1)[chosen, tokens], like.device)
