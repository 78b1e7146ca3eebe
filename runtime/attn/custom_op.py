"""Split attention as a pair of `torch.library` ops, for compiled graphs.

A graph must not depend on the binding, or each batch would compile it again. So the binding comes in as a handle, and
what only backward needs, whose shapes follow from the binding, goes out on a ticket: a one-element tensor whose storage
carries the job. Eager calls use an autograd function instead, which takes less of the host's time.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from planner.backend import Compiled, owner_of
from runtime.attn.arguments import ORDERS, canonical, in_order
from runtime.attn.job import Saved, Wanted
from runtime.attn.prepare import Options, prepare
from runtime.base.online_softmax import accum_dtype
from runtime.base.rng import SEEDS
from runtime.kernels.score_mod import DenseBias


def takes(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Any other call leaves the graph, where it runs or is refused as an eager one."""
    return (
        options.keep is None
        and options.cu_seqlens is None
        and options.order in ORDERS
        and all(isinstance(t, Tensor) and t.ndim == len(options.order) and t.is_floating_point() for t in (q, k, v))
        and all(t is None or isinstance(t, Tensor) for t in (options.mask, options.bias, options.sinks))
        and all(n is None or isinstance(n, (int, float)) for n in (options.scale, options.softcap))
        and isinstance(options.dropout, (int, float))
        and isinstance(options.return_lse, bool)
    )


def attend(compiled: Compiled, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    """The output and the log-sum-exp, as [batch, tokens, heads, dim]."""
    q, k, v = (canonical(label, tensor, options.order) for label, tensor in (("q", q), ("k", k), ("v", v)))
    sinks, bias = (t.to(q.device) if isinstance(t, Tensor) else None for t in (options.sinks, options.bias))
    seed = torch.randint(SEEDS, (), device="cpu") if options.dropout else None
    out, lse, _ = _forward(
        *(q, k, v, sinks, bias, options.mask, torch.from_numpy(compiled.handle), seed),
        *(options.name, options.scale, options.softcap, options.dropout, options.order, options.return_lse),
        bias is not None and bias.requires_grad,
    )
    return out, lse if options.return_lse else None


@torch.library.custom_op("seqplan::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    handle: Tensor,
    seed: Tensor | None,
    name: str | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    order: str,
    return_lse: bool,
    bias_is_learned: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    bias = None if bias is None else bias.detach().requires_grad_(bias_is_learned)
    options = Options(name, scale, mask, bias, sinks, softcap, dropout, order, None, None, return_lse)
    options = options._replace(seed=None if seed is None else int(seed))
    q, k, v = (in_order(tensor, order) for tensor in (q, k, v))
    job, tensors = prepare(owner_of(int(handle)), q, k, v, options)
    out, saved = job.forward(*tensors)
    ticket = torch.zeros(1, device="cpu")
    # The compiler may reuse the memory of any tensor that it does not save itself, so the ticket holds none of those.
    head_shards = saved[:4] if job.program.schedule.enter else None
    job.scores = replace(job.scores, mask=None, bias=None)
    ticket.untyped_storage().seqplan_call = (job, head_shards, saved.lse)  # type: ignore[attr-defined]
    return out.contiguous(), job.lse(saved).contiguous() if return_lse else saved.lse.new_empty(0), ticket


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty((*q.shape[:3], 1) if arguments[-2] else (0,), dtype=accum_dtype(q.dtype))
    return q.new_empty((*q.shape[:3], v.shape[3])), lse, torch.empty(1, device="cpu")


@torch.library.custom_op("seqplan::attention_backward", mutates_args=())
def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    ticket: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    wants_dsinks: bool,
    wants_dbias: bool,
) -> list[Tensor]:
    call = getattr(ticket.untyped_storage(), "seqplan_call", None)
    if call is None:
        raise RuntimeError("A saved-tensor hook has copied compiled attention's ticket. Leave CPU tensors as they are.")
    job, head_shards, lse = call
    tiled_bias = None if bias is None else DenseBias((bias[(None,) * (4 - bias.ndim)],))
    mask = None if mask is None else mask[(None,) * (4 - mask.ndim)].to(q.device)
    job = replace(job, scores=replace(job.scores, mask=mask, bias=tiled_bias))
    wanted = Wanted(wants_dsinks, [] if bias is None else [wants_dbias])
    gradients = job.backward(Saved._make([*(head_shards or (q, k, v, out)), lse]), sinks, dout, dlse, wanted)
    pairs = zip(gradients, (q, k, v, sinks, bias), strict=False)
    return [g.to(like.dtype).view_as(like).contiguous() for g, like in pairs if g is not None and like is not None]


@_backward.register_fake
def _(dout: Tensor, dlse: Tensor | None, ticket: Tensor, out: Tensor, *arguments: Any) -> list[Tensor]:
    *tensors, _, wants_dsinks, wants_dbias = arguments
    wanted = zip(tensors, (True, True, True, wants_dsinks, wants_dbias), strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wants in wanted if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    out, _, ticket = output
    ctx.save_for_backward(ticket, out, *inputs[:6])
    ctx.returns_lse = inputs[-2]
    ctx.mark_non_differentiable(ticket)


def _gradients(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wants_dsinks, wants_dbias = ctx.needs_input_grad[3:5]
    dq, dk, dv, *rest = _backward(
        dout, dlse if ctx.returns_lse else None, *ctx.saved_tensors, wants_dsinks, wants_dbias
    )
    return dq, dk, dv, rest[0] if wants_dsinks else None, rest[-1] if wants_dbias else None, *[None] * 10


_forward.register_autograd(_gradients, setup_context=_save)
