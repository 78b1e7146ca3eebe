"""Between whole tensors, token shards and head shards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from planner import Plan
from planner.backend import Compiled, all_to_all_step, compiled_of, gather_step
from runtime.base.torch_internals import traced
from runtime.comm.collectives import Route, move
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.wire import local_size


@dataclass
class _ShardingCache:
    """The positions and routes of one binding. Each key begins with the sequence, and includes the CP rank."""

    positions: dict[tuple[str, int, torch.device], Tensor] = field(default_factory=dict)
    gathers: dict[tuple[str, int], Route] = field(default_factory=dict)
    to_heads: dict[tuple[str, int, int, int], Route] = field(default_factory=dict)
    to_tokens: dict[tuple[str, int, int], tuple[Route, tuple[int, int]]] = field(default_factory=dict)


@dataclass
class LayoutCheck:
    """Where another framework cuts a plan's tokens, this refuses a binding that would cut them otherwise."""

    check: Callable[[Compiled, str], None] | None = None


@dataclass
class RunningForward:
    """The binding of the wrapped model whose forward, or its backward, is running under a plan."""

    compiled: Compiled | None = None


def _in_force(plan: Plan, sequence: str | None) -> Compiled:
    """Inside a wrapped model, as in a hook, the tensors follow the layout that `apply` chose for this batch."""
    compiled = compiled_of(plan)
    running = compiled.plan_state.get(RunningForward).compiled
    if running is None or (name := sequence or next(iter(running.spec.sequences))) not in running.shapes:
        return compiled
    other_length = name in compiled.shapes and compiled.shape(name).length != running.shape(name).length
    return compiled if other_length else running


def positions(plan: Plan, *, sequence: str | None = None) -> Tensor:
    """Give the global index of each of this rank's tokens. Not collective.

    Args:
        plan: A plan that is bound to the batch.
        sequence: The sequence, where the spec has several.

    Returns:
        [local tokens], ascending, as int64 on the CPU.

    Raises:
        SpecError: The plan has no length for the sequence.

    Example:
        >>> cos, sin = rotary(runtime.positions(plan))
    """
    compiled = _in_force(plan, sequence)
    return local_positions(compiled, compiled.sequence_name(sequence), torch.device("cpu")).clone()


def shard(plan: Plan, x: Tensor, dim: int, *, sequence: str | None = None) -> Tensor:
    """Take this rank's tokens of a tensor that holds the whole sequence. Differentiable, and not collective.

    Args:
        plan: A plan that is bound to the batch.
        x: Any tensor with all tokens along `dim`.
        dim: The dim of the tokens.
        sequence: The sequence, where the spec has several.

    Returns:
        A copy with the local tokens along `dim`, in the order of `positions`.

    Raises:
        ValueError: `x` has another length than the plan's.

    Example:
        >>> local = runtime.shard(plan, hidden, 1)
    """
    compiled = _in_force(plan, sequence)
    sequence = compiled.sequence_name(sequence)
    dim, length = _dim(x, dim), compiled.shape(sequence).length
    if x.shape[dim] != length:
        raise ValueError(
            f"x has {x.shape[dim]} tokens along dim {dim}, but the plan's sequence {sequence} has {length}. "
            "Pass the whole tensor, or bind the plan to this batch."
        )
    with traced(f"split {sequence}"):
        return x.index_select(dim, local_positions(compiled, sequence, x.device))


def gather(plan: Plan, x: Tensor, dim: int, *, sequence: str | None = None) -> Tensor:
    """Join each rank's tokens into the whole sequence, in its own order.

    Collective over the CP group, forward and backward.

    Args:
        plan: A plan that is bound to the batch.
        x: Any tensor with this rank's tokens along `dim`.
        dim: The dim of the tokens.
        sequence: The sequence, where the spec has several.

    Returns:
        The tensor with all tokens along `dim`, on every rank.

    Raises:
        ValueError: `x` does not have this rank's number of tokens.

    Example:
        >>> whole = runtime.gather(plan, local, 1)
    """
    compiled = _in_force(plan, sequence)
    sequence, dim, group = compiled.sequence_name(sequence), _dim(x, dim), parallel_dims_of(compiled).cp
    check_local_tokens(compiled, sequence, "x", x.shape[dim])
    routes, key = compiled.binding_state.get(_ShardingCache).gathers, (sequence, group.index)
    if key not in routes:
        routes[key] = Route(gather_step(compiled, sequence), group.index)
    route = routes[key]
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    whole = move(route, group, x.reshape(prod(before), x.shape[dim], 1, prod(after)))
    return whole.view(*before, whole.shape[1], *after)


def to_head_shards(
    plan: Plan, x: Tensor, dim: int, head_dim: int, *, query_heads: int | None = None, sequence: str | None = None
) -> Tensor:
    """Trade this rank's tokens with all heads for the whole sequence with its own heads, as Ulysses does.

    Collective over the CP group, forward and backward.

    Args:
        plan: A plan that is bound to the batch.
        x: Any tensor with this rank's tokens along `dim` and all heads along `head_dim`.
        dim: The dim of the tokens.
        head_dim: The dim of the heads. They are divided as by `torch.tensor_split`.
        query_heads: For grouped keys or values. The rank then gets the KV heads that its query heads read.
        sequence: The sequence, where the spec has several.

    Returns:
        The tensor with all tokens, in order, and the rank's heads.

    Raises:
        ValueError: `x` does not have this rank's tokens, or its heads do not divide `query_heads`.

    Example:
        >>> k = runtime.to_head_shards(plan, k, 2, 1, query_heads=32)
    """
    compiled = compiled_of(plan)
    sequence = compiled.sequence_name(sequence)
    check_local_tokens(compiled, sequence, "x", x.shape[_dim(x, dim)])
    heads = x.shape[_dim(x, head_dim)]
    if query_heads is not None and (query_heads < heads or query_heads % heads):
        raise ValueError(f"query_heads is {query_heads}, which is not a multiple of the {heads} heads of x.")
    rank, query_heads = parallel_dims_of(compiled).cp.index, query_heads or heads
    routes, key = compiled.binding_state.get(_ShardingCache).to_heads, (sequence, heads, query_heads, rank)
    if key not in routes:
        routes[key] = Route(all_to_all_step(compiled, sequence, heads=heads, query_heads=query_heads), rank)
    return _all_to_all(compiled, routes[key], x, dim, head_dim)


def to_token_shards(
    plan: Plan, x: Tensor, dim: int, head_dim: int, *, heads: int, sequence: str | None = None
) -> Tensor:
    """Undo `to_head_shards`.

    Collective over the CP group, forward and backward.

    Args:
        plan: A plan that is bound to the batch.
        x: Any tensor with all tokens along `dim` and this rank's heads along `head_dim`.
        dim: The dim of the tokens.
        head_dim: The dim of the heads.
        heads: How many there are on all ranks together.
        sequence: The sequence, where the spec has several.

    Returns:
        The tensor with this rank's tokens and all heads.

    Raises:
        ValueError: `x` is not shaped like a result of `to_head_shards`.

    Example:
        >>> out = runtime.to_token_shards(plan, out, 2, 1, heads=32)
    """
    compiled = compiled_of(plan)
    sequence, rank = compiled.sequence_name(sequence), parallel_dims_of(compiled).cp.index
    routes, key = compiled.binding_state.get(_ShardingCache).to_tokens, (sequence, heads, rank)
    if key not in routes:
        step = all_to_all_step(compiled, sequence, heads=heads, query_heads=heads)
        routes[key] = Route(step.adjoint(step.name, step.tensors, "copy"), rank), local_size(step.target, rank)
    route, size = routes[key]
    if (found := (x.shape[_dim(x, dim)], x.shape[_dim(x, head_dim)])) != size:
        raise ValueError(
            f"x has {found[0]} tokens and {found[1]} heads, but CP rank {rank} holds {size[0]} tokens and "
            f"{size[1]} of {heads} heads. Pass a tensor shaped like the result of to_head_shards."
        )
    return _all_to_all(compiled, route, x, dim, head_dim)


def local_positions(compiled: Compiled, sequence: str, device: torch.device) -> Tensor:
    if (check := compiled.plan_state.get(LayoutCheck).check) is not None:
        compiled.derived(check, sequence)
    rank = parallel_dims_of(compiled).cp.index
    cached, key = compiled.binding_state.get(_ShardingCache).positions, (sequence, rank, device)
    if key not in cached:
        with torch.inference_mode(False):
            cached[key] = torch.from_numpy(compiled.layout(sequence).positions(rank)).to(device, non_blocking=True)
    return cached[key]


def check_local_tokens(compiled: Compiled, sequence: str, label: str, tokens: int) -> None:
    rank, length = parallel_dims_of(compiled).cp.index, compiled.shape(sequence).length
    held = len(local_positions(compiled, sequence, torch.device("cpu")))
    if tokens != held:
        mend = "Pass it through runtime.shard first" if tokens == length else "Shard it with the same bound plan"
        raise ValueError(
            f"{label} has {tokens} tokens, but CP rank {rank} holds {held} of {length} in {sequence}. {mend}."
        )


def _all_to_all(compiled: Compiled, route: Route, x: Tensor, dim: int, head_dim: int) -> Tensor:
    dims = (_dim(x, dim), _dim(x, head_dim))
    if dims[0] == dims[1]:
        raise ValueError(f"dim and head_dim are both {dims[0]}. Name the dim of the tokens and the dim of the heads.")
    x = x.movedim(dims, (0, 1))
    moved = move(route, parallel_dims_of(compiled).cp, x.reshape(1, *x.shape[:2], prod(x.shape[2:])))
    return moved.view(*moved.shape[1:3], *x.shape[2:]).movedim((0, 1), dims)


def _dim(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise ValueError(f"x is {type(x).__name__}. Pass a tensor.")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"There is no dim {dim!r} in a tensor of shape {list(x.shape)}.")
    return dim % x.ndim
