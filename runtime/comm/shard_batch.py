"""`runtime.shard_batch`: this rank's part of a whole batch, for a loop that keeps its own model code."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.comm.sharding import shard

# Attention needs these whole: they describe the sequence, and hold no value for each token of a shard.
_WHOLE = ("attention_mask", "cu_seq", "max_seqlen")


def shard_batch(plan: Plan, batch: Mapping[str, Any], *, sequence: str | None = None) -> dict[str, Any]:
    """Take this rank's tokens of each tensor of a batch. Not collective.

    Args:
        plan: A plan that is bound to the batch.
        batch: Tensors are cut along dim 1, unless the spec's `tensors` says otherwise. Labels are not shifted.
            `attention_mask`, `cu_seqlens`, tensors without a dim 1 and other values pass through.
        sequence: That of the tensors which `tensors` does not list, where the spec has several.

    Returns:
        A new dict.

    Raises:
        ValueError: A tensor's length is not that of its sequence.

    Example:
        >>> local = runtime.shard_batch(plan, {"input_ids": ids, "labels": targets})
    """
    compiled = compiled_of(plan)
    if not isinstance(batch, Mapping):
        raise ValueError(f"batch is {type(batch).__name__}. Pass a dict from names to tensors.")
    if sequence is not None:
        compiled.sequence_name(sequence)
    own = dict(batch)
    for name, x in batch.items():
        if not isinstance(x, Tensor) or str(name).startswith(_WHOLE):
            continue
        for dim, along in _token_dims(compiled, name, x, sequence).items():
            if x.shape[dim] != (length := compiled.shape(along).length):
                raise ValueError(
                    f"{name} has {x.shape[dim]} tokens along dim {dim}, but the plan's sequence {along} has {length}. "
                    f"Bind the plan to this batch, give the dims in tensors.{name}, or leave {name} out of the dict."
                )
            own[name] = shard(plan, own[name], dim, sequence=along)
    return own


def _token_dims(compiled: Compiled, name: str, x: Tensor, sequence: str | None) -> dict[int, str]:
    spec = compiled.spec
    if name in spec.tensors:
        dims = spec.tensors[name].dims
        if len(dims) != x.ndim:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but tensors.{name}.dims is [{', '.join(dims)}]. Make them agree."
            )
        found = {dim: label for dim, label in enumerate(dims) if label in spec.sequences}
        if not found:
            raise ValueError(
                f"tensors.{name}.dims names no sequence. Call the dim to split {next(iter(spec.sequences))}."
            )
        return found
    if x.ndim > 1:
        return {1: compiled.sequence_name(sequence)}
    for along, shape in compiled.shapes.items():
        if x.shape == (shape.length,) and shape.length > 1:
            raise ValueError(
                f"{name} has no dim 1, but is as long as the sequence {along}. To split it, add "
                f"`tensors: {{{name}: {{dims: [{along}]}}}}` to the spec. Otherwise leave it out of the dict."
            )
    return {}
