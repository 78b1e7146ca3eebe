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
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import check_local_tokens, gather
from runtime.loss.cross_entropy import read_head, refuse_strays, strays_among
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

    x: this rank's logits, or its hidden states when `weight` [vocabulary, dim] is the output projection.
    targets: this rank's, [batch, tokens] or [tokens], shifted before they were sharded.
    entropy: return (log-probabilities, entropies). Both are 0 where the target is `loss.ignore_index`.
    """
    compiled = compiled_of(plan)
    sequence, temperature = compiled.sequence_name(sequence), read_temperature(temperature)
    head, classes = read_head(x, targets, weight)
    if targets.ndim not in (1, 2):
        raise ValueError(f"targets must be [batch, tokens] or [tokens], not {list(targets.shape)}.")
    check_local_tokens(compiled, sequence, "targets", targets.shape[-1])
    targets, ignore_index = targets.to(x.device, torch.int64), compiled.spec.loss.ignore_index
    out_of_range = parallel_dims_of(compiled).cp.all_reduce(strays_among(targets, classes, ignore_index)[None])
    refuse_strays(int(out_of_range), classes, ignore_index)
    own = local_log_probs(x, head, targets, ignore_index=ignore_index, temperature=temperature, entropy=entropy)
    return unstacked(gather(plan, own, -2, sequence=sequence))


def read_temperature(temperature: object) -> float:
    return read_number("temperature", temperature, "a number above 0", lambda t: t > 0)


def local_log_probs(
    x: Tensor, head: Head, targets: Tensor, *, ignore_index: int, temperature: float, entropy: bool
) -> Tensor:
    """[*targets.shape, 1], or 2 with the entropy. With no target it still depends on `x` and on the head."""
    counted = targets != ignore_index
    of_chunk = partial(_of_chunk, head, temperature, entropy)
    chunks = zip(x[counted].split(chunk_size(x)), targets[counted].split(chunk_size(x)), strict=True)
    found = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    return found.new_zeros(*targets.shape, found.shape[1]).index_put((counted,), found)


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
