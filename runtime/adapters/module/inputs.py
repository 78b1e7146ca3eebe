"""Read the lengths and documents of a batch from the arguments that the spec's `tensors` describe."""

from itertools import pairwise

import torch
from torch import Tensor

from planner.backend import Compiled, documents_between


def token_dims(compiled: Compiled, name: str) -> dict[int, str]:
    """The dims of an argument that count the tokens of a sequence."""
    dims = compiled.spec.tensors[name].dims
    return {dim: label for dim, label in enumerate(dims) if label in compiled.spec.sequences}


def bind(compiled: Compiled, arguments: dict[str, object]) -> Compiled:
    """The plan for a batch. Documents come from the batch where it marks them, and else from the plan."""
    lengths = _lengths(compiled, arguments)
    given: dict[str, object] = {}
    for sequence, length in lengths.items():
        bound, rows = compiled.shapes.get(sequence), _documents(compiled, arguments, sequence, length, len(lengths))
        if rows is None and bound is not None and bound.length == length:
            continue
        hides_pairs = bound is not None and any(row.padding or row.documents[1:] for row in bound.rows)
        if bound is not None and (compiled.masks or (rows is None and hides_pairs)):
            raise ValueError(
                f"The plan's documents, padding or masks are for {bound.length} tokens of {sequence}, and cannot "
                f"serve this batch of {length}. Leave them out of the plan, and mark documents with position_ids."
            )
        given[sequence] = length if rows is None else rows
    return compiled.bind(given, {}) if given else compiled


def _lengths(compiled: Compiled, arguments: dict[str, object]) -> dict[str, int]:
    found: dict[str, tuple[int, str]] = {}
    for name, entry in compiled.spec.tensors.items():
        if (x := arguments.get(name)) is None:
            continue
        if not isinstance(x, Tensor) or x.ndim != len(entry.dims) or not x.numel():
            actual = f"has shape {list(x.shape)}" if isinstance(x, Tensor) else f"is {type(x).__name__}"
            raise ValueError(
                f"{name} {actual}, but tensors.{name}.dims is [{', '.join(entry.dims)}]. "
                "Pass a tensor with these dims, none of them empty."
            )
        for dim, sequence in token_dims(compiled, name).items():
            length, other = found.setdefault(sequence, (x.shape[dim], name))
            if length != x.shape[dim]:
                raise ValueError(
                    f"{name} has {x.shape[dim]} tokens of {sequence}, but {other} has {length}. "
                    "Pass whole tensors of one length."
                )
    return {sequence: length for sequence, (length, _) in found.items()}


def _documents(compiled: Compiled, arguments: dict[str, object], sequence: str, length: int, sequences: int) -> object:
    """The document lengths, or a list of them for each row. None where the batch marks no boundary."""
    if sequences == 1 and "cu_seq_lens_q" in arguments:
        documents = documents_between(arguments["cu_seq_lens_q"], ("cu_seq_lens_q",))
        if sum(documents) != length:
            raise ValueError(f"cu_seq_lens_q ends at {sum(documents)}, but a row has {length} tokens. Pack one row.")
        return list(documents)
    for name, x in arguments.items():
        if not (name.endswith("position_ids") and isinstance(x, Tensor)):
            continue
        if name != "position_ids" and not _counts_tokens(x):
            continue
        unlisted = {x.ndim - 1: sequence} if sequences == 1 and x.shape[-1:] == (length,) else {}
        dims = token_dims(compiled, name) if name in compiled.spec.tensors else unlisted
        if not dims:
            raise ValueError(f"{name} marks packed documents, but its sequence is not known. Add it to `tensors`.")
        if list(dims.values()) == [sequence] and x.ndim <= 2:
            restarts = torch.atleast_2d(x.movedim(next(iter(dims)), -1)).diff() <= 0
            if restarts.any():
                edges = ([0, *(row.nonzero()[:, 0] + 1).tolist(), length] for row in restarts)
                rows = [[stop - start for start, stop in pairwise(row)] for row in edges]
                return rows if any(row != rows[0] for row in rows) else rows[0]
    return None


def _counts_tokens(positions: Tensor) -> bool:
    """Other ids end in the same word, such as GLM's `block_position_ids`. They repeat above 0, or never rise."""
    steps = torch.atleast_1d(positions).diff()
    return bool((steps > 0).any() and not ((steps == 0) & (torch.atleast_1d(positions)[..., 1:] > 0)).any())
