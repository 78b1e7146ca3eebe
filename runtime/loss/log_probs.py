"""The log-probability of each target, a chunk of tokens at a time, without the full logits."""

from functools import partial
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from planner import Plan
from planner.backend import compiled_of
from runtime.attn.arguments import read_number
from runtime.base.online_softmax import accum_dtype
from runtime.base.readback import select_rows, to_device
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import check_local_tokens, gather
from runtime.loss.cross_entropy import count_out_of_range, read_head, refuse_out_of_range, without_repeats
from runtime.loss.linear_cross_entropy import Head, Projection, chunk_size


@overload
def log_probs(
    plan: Plan,
    x: Tensor,
    targets: Tensor,
    *,
    weight: Tensor | None = None,
    temperature: float = 1.0,
    entropy: Literal[False] = False,
    sequence: str | None = None,
) -> Tensor: ...
@overload
def log_probs(
    plan: Plan,
    x: Tensor,
    targets: Tensor,
    *,
    weight: Tensor | None = None,
    temperature: float = 1.0,
    entropy: Literal[True],
    sequence: str | None = None,
) -> tuple[Tensor, Tensor]: ...
def log_probs(
    plan: Plan,
    x: Tensor,
    targets: Tensor,
    *,
    weight: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    sequence: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-probability of each target under softmax(logits / temperature): whole, in order and differentiable.

    Collective over the CP group.

    Args:
        x: This rank's logits [..., vocabulary], or its hidden states [..., dim] if `weight` is given.
        targets: This rank's class indices, [batch, tokens] or [tokens], shifted before they were sharded.
        weight: The output projection [vocabulary, dim]. The logits are then made a chunk at a time.
        temperature: What the logits are divided by.
        entropy: Also return each position's entropy.
        sequence: Which of the spec's sequences. Optional where there is only one.

    Returns:
        [batch, length] or [length], the same on every rank of the group; with `entropy`, two of them. Both are 0
        where the target is `loss.ignore_index`.

    Raises:
        ValueError: The shapes do not fit the plan, or a target on any rank is no class.

    Example:
        scores = runtime.log_probs(plan, hidden, runtime.shard(plan, targets, 1), weight=head.weight).sum(-1)
    """
    compiled = compiled_of(plan)
    sequence, temperature = compiled.sequence_name(sequence), read_temperature(temperature)
    head, classes = read_head(x, targets, weight)
    if targets.ndim not in (1, 2):
        raise ValueError(f"targets must be [batch, tokens] or [tokens], not {list(targets.shape)}.")
    check_local_tokens(compiled, sequence, "targets", targets.shape[-1])
    targets, ignore_index = targets.to("cpu", torch.int64), compiled.spec.loss.ignore_index
    out_of_range = parallel_dims_of(compiled).cp.all_reduce(count_out_of_range(targets, classes, ignore_index)[None])
    refuse_out_of_range(int(out_of_range), classes, ignore_index)
    local = local_log_probs(x, head, targets, ignore_index=ignore_index, temperature=temperature, entropy=entropy)
    return unstacked(gather(plan, local, -2, sequence=sequence))


def read_temperature(temperature: object) -> float:
    return read_number("temperature", temperature, "a number above 0", lambda t: t > 0)


def local_log_probs(
    x: Tensor,
    head: Head,
    targets: Tensor,
    *,
    ignore_index: int,
    temperature: float,
    entropy: bool,
    same: Tensor | None = None,
) -> Tensor:
    """[*targets.shape, 1], or 2 with the entropy. With no target it still depends on `x` and on the head.

    same: as for `global_loss`.
    """
    targets = targets.cpu()
    counted = targets != ignore_index
    copies = None
    if same is not None:
        counted, copies = without_repeats(counted, same, targets)
    of_chunk = partial(_of_chunk, head, temperature, entropy)
    rows, wanted = select_rows(x, counted), to_device(targets[counted], x.device)
    chunks = zip(rows.split(chunk_size(x)), wanted.split(chunk_size(x)), strict=True)
    found = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    index, width = to_device(counted.flatten().nonzero()[:, 0], x.device), found.shape[1]
    found = found.new_zeros(targets.numel(), width).index_copy(0, index, found)
    return (found if copies is None else found[to_device(copies, x.device)]).view(*targets.shape, width)


def unstacked(result: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    first, *second = (part.contiguous() for part in result.unbind(-1))
    return (first, second[0]) if second else first


def _of_chunk(head: Head, temperature: float, entropy: bool, x: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(x, head.weight, head.bias) if isinstance(head, Projection) else x if head is None else head(x)
    logits = logits.to(accum_dtype(logits.dtype))
    every = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    wanted = every.gather(1, targets[:, None])
    if not entropy:
        return wanted
    # A class that is ruled out adds nothing, where 0 x -inf would be nan.
    spread = -(every.exp() * every.masked_fill(every.isneginf(), 0)).sum(-1, keepdim=True)
    return torch.cat([wanted, spread], dim=1)
