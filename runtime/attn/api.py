"""`runtime.attention`."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from planner import Plan
from planner.backend import compiled_of
from runtime.attn import custom_op
from runtime.attn.arguments import in_order
from runtime.attn.autograd import attend
from runtime.attn.head_rounds import attend_in_rounds
from runtime.attn.prepare import Options, prepare
from runtime.base.torch_internals import outside_the_graph


class _Keywords(TypedDict, total=False):
    name: str | None
    scale: float | None
    mask: Tensor | None
    bias: Tensor | nn.Module | None
    sinks: Tensor | None
    softcap: float | None
    dropout: float
    order: str
    cu_seqlens: Tensor | Sequence[int] | None
    keep: dict[str, Any] | None


@overload
def attention(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **keywords: Unpack[_Keywords]
) -> Tensor: ...


@overload
def attention(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...


def attention(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    name: str | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | nn.Module | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    order: str = "bhsd",
    cu_seqlens: Tensor | Sequence[int] | None = None,
    keep: dict[str, Any] | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend over the whole sequence, from this rank's shards of q, k and v to its shard of the output.

    The result is softmax([softcap * tanh(scale * q.k / softcap) + bias, masked ; sink]) @ v. Collective over the CP
    group, forward and backward. It compiles with `fullgraph=True`, but for `keep`, `cu_seqlens`, a bias module
    and `memory.head_rounds`.

    Args:
        plan: A plan that is bound to the batch.
        q: [batch, heads, local tokens, head_dim], or as `order` says.
        k: [batch, kv_heads, local tokens, head_dim]. The KV heads divide the heads.
        v: [batch, kv_heads, local tokens, value_dim].
        name: The layer type, where the spec has several.
        scale: Default: 1 / sqrt(head_dim).
        mask: bool, True = visible, [Sq, Sk] or [batch, heads, Sq, Sk] over the whole sequence.
        bias: Shaped like the mask, or a module from (query positions, key positions) to [heads, queries, keys].
        sinks: One logit for each head. Like `bias`, it gets only this rank's part of its gradient.
        softcap: The bound on the scores, as in Gemma 2.
        dropout: The probability of dropping a weight.
        order: `bhsd`, `bshd`, `sbhd`, or `thd` for packed tokens without a batch dim.
        cu_seqlens: Where the documents of the whole sequence end, after a leading 0.
        keep: An empty dict, made outside a checkpointed function. The recomputation takes the result from it.
        return_lse: Also return each query's log-sum-exp, sinks included. Its gradient costs a second backward pass.

    Returns:
        The output, shaped like `q` with `value_dim` last. With `return_lse`, a pair of that and the log-sum-exp, which
        is float32 (float64 for float64), lacks the last dim, and is -inf where a query sees nothing.

    Raises:
        ValueError: An argument does not fit the plan or the others. On a first call every rank raises.

    Example:
        >>> plan = planner.compile("spec.yaml").bind({"text": 4096})
        >>> q, k, v = (runtime.shard(plan, x, 2) for x in (q, k, v))
        >>> out = runtime.attention(plan, q, k, v)
    """
    options = Options(name, scale, mask, bias, sinks, softcap, dropout, order, cu_seqlens, keep, return_lse)
    if not torch.compiler.is_compiling():
        out, lse = _eager(plan, q, k, v, options)
    elif custom_op.takes(q, k, v, options) and compiled_of(plan).spec.memory.head_rounds == 1:
        out, lse = custom_op.attend(compiled_of(plan), q, k, v, options)
    else:
        out, lse = _eager_outside_the_graph(plan, q, k, v, options)
    return in_order(out, order) if lse is None else (in_order(out, order), in_order(lse, order)[..., 0])


def _eager(plan: Plan, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    job, tensors = prepare(compiled_of(plan), q, k, v, options)
    if (rounds := compiled_of(plan).spec.memory.head_rounds) > 1:
        return attend_in_rounds(job, *tensors, options.keep, rounds=rounds, return_lse=options.return_lse)
    return attend(job, *tensors, options.keep, return_lse=options.return_lse)


_eager_outside_the_graph = outside_the_graph(_eager)
