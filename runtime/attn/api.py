"""`runtime.attention`: check the arguments, and bring them into the form that the executor takes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from planner import Plan
from planner.backend import Compiled, Heads, Row, Shape, compiled_of, documents_between, either
from runtime.attn.arguments import read_bias, read_mask, read_number, read_sinks
from runtime.attn.autograd import Job, attend
from runtime.attn.program import Program
from runtime.base.rng import draw_seed
from runtime.comm.consistency import agreement
from runtime.comm.mesh import ParallelDims, parallel_dims_of
from runtime.comm.sharding import check_local_tokens
from runtime.kernels import check_device
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import ScoreMod

# The permutation from each order to [batch, tokens, heads, dim]. Each is its own inverse.
_ORDERS = {"bhsd": (0, 2, 1, 3), "bshd": (0, 1, 2, 3), "sbhd": (1, 0, 2, 3), "thd": (0, 1, 2, 3)}
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class _Compared(set[str]):
    """The layer types whose arguments the ranks have compared."""


@dataclass
class _AttentionCache:
    """What all layers of one binding share."""

    programs: dict[tuple[str, Heads, int], Program] = field(default_factory=dict)
    masks: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)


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
) -> Tensor:
    """Attention over the whole sequence, from this rank's shards of q, k and v to its shard of the output.

    The result is softmax([softcap * tanh(scale * q.k / softcap) + bias, masked ; sink]) @ v.

    name: the layer type, where the spec has several.
    mask: bool, True = visible, [Sq, Sk] or [batch, heads, Sq, Sk] over the whole sequence.
    bias: shaped like the mask, or a module from (query positions, key positions) to [heads, queries, keys].
    sinks: one logit for each head. Like `bias`, it gets only this rank's part of its gradient.
    order: `bhsd`, `bshd`, `sbhd`, or `thd` for packed tokens without a batch dim.
    cu_seqlens: where the documents of the whole sequence end, after a leading 0.
    keep: an empty dict, made outside a checkpointed function. The recomputation takes the result from it.
    """
    compiled = compiled_of(plan)
    name = compiled.attention_name(name)
    parallel_dims = parallel_dims_of(compiled)
    with _compared_once(compiled, name, parallel_dims) as facts:
        if order not in _ORDERS:
            raise ValueError(f"order is {order!r}. Use {either(_ORDERS)}.")
        if keep is not None and not isinstance(keep, dict):
            raise ValueError(f"keep is {keep!r}. Pass an empty dict that is made outside the checkpointed function.")
        q, k, v = (_canonical(label, tensor, order) for label, tensor in zip("qkv", (q, k, v), strict=True))
        if cu_seqlens is not None:
            compiled = _with_documents(compiled, name, cu_seqlens)
        sizes = _check_operands(compiled, name, q, k, v, order)
        lengths = [compiled.shape(sequence).length for sequence in compiled.sequences_of(name)]
        whole = (len(q), sizes.heads, *lengths)
        if compiled.spec.attention[name].mask == "general" and mask is None and name not in compiled.masks:
            raise ValueError(f"attention.{name} has `mask: general`, but no mask. Give it to plan.bind, or pass mask=.")
        dropout = read_number("dropout", dropout, "a probability from 0 to below 1", lambda p: 0 <= p < 1)
        tiled_bias = read_bias(bias, whole, q.device)
        scores = ScoreMod(
            scale=1 / math.sqrt(sizes.head_dim) if scale is None else read_number("scale", scale, "a finite number"),
            softcap=None if softcap is None else read_number("softcap", softcap, "above 0, or None", lambda c: c > 0),
            bias=tiled_bias,
            bias_is_learned=tiled_bias is not None and any(tensor.requires_grad for tensor in tiled_bias.tensors),
            mask=read_mask(mask, whole, q.device),
            planned_mask=_planned_mask(compiled, name, q.device),
            dropout=dropout,
            seed=draw_seed() if dropout else 0,
        )
        traits = Traits.of(q, v, scores)
        check_device(compiled.spec.topology.kernel, traits)
        sinks = read_sinks(sinks, sizes.heads, q.device)
        if facts is not None:
            facts |= {"the plan": compiled.spec.model_dump_json(exclude={"model"}), "the documents": compiled.shapes}
            facts |= {"the mask": compiled.masks.get(name) and compiled.masks[name].digest, "the heads": sizes}
            facts |= {"the rows": len(q), "the dtype": q.dtype, "the scale": (scores.scale, scores.softcap)}
    programs, key = compiled.binding_state.get(_AttentionCache).programs, (name, sizes, parallel_dims.cp.index)
    if key not in programs:
        programs[key] = Program(compiled, *key)
    program = programs[key]
    out = attend(Job(program, parallel_dims, traits, scores), q, k, v, sinks, keep)
    return out[0] if order == "thd" else out.permute(_ORDERS[order])


@contextmanager
def _compared_once(compiled: Compiled, name: str, parallel_dims: ParallelDims) -> Iterator[dict[str, object] | None]:
    """Until a spec's first call has succeeded, the ranks compare these facts and share their errors."""
    compared = compiled.plan_state.get(_Compared)
    if name in compared:
        yield None
        return
    with agreement(parallel_dims, with_replicas=False, within_cp=True) as agreed:
        yield agreed.facts
    compared.add(name)


def _canonical(label: str, tensor: Tensor, order: str) -> Tensor:
    if type(tensor).__name__ == "DTensor":
        raise ValueError(f"{label} is a DTensor. Pass its local tensor, {label}.to_local().")
    if not isinstance(tensor, Tensor) or tensor.ndim != len(order):
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is {type(tensor).__name__}"
        raise ValueError(f"{label} {found}, but order={order!r} means a tensor of {len(order)} dims.")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{label} is {tensor.dtype}. Use {either(_DTYPES)}.")
    if torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64:
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor[None] if order == "thd" else tensor.permute(_ORDERS[order])


def _check_operands(compiled: Compiled, name: str, q: Tensor, k: Tensor, v: Tensor, order: str) -> Heads:
    for what in ("dtype", "device"):
        if len(found := {str(getattr(tensor, what)) for tensor in (q, k, v)}) > 1:
            raise ValueError(f"q, k and v differ in {what} ({', '.join(sorted(found))}). Give them the same.")
    sizes = Heads(q.shape[2], k.shape[2], q.shape[3], v.shape[3])
    layer, tp = compiled.spec.attention[name], compiled.spec.topology.tp
    stated = (layer.heads, layer.kv_heads or layer.heads, layer.head_dim, layer.value_dim or layer.head_dim)
    labels = ("heads", "kv_heads", "head_dim", "value_dim")
    for key, got, want, share in zip(labels, astuple(sizes), stated, (tp, tp, 1, 1), strict=True):
        if want is not None and got != want // share:
            raise ValueError(
                f"attention.{name}.{key} is {want}{f' over tp {tp}' if share > 1 else ''}, but read in the order "
                f"{order!r} the tensors have {got}. Mend the spec, or pass order=."
            )
    fits = len(q) == len(k) and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]
    if not fits or 0 in (len(q), *astuple(sizes)) or sizes.heads % sizes.kv_heads:
        shapes = ", ".join(f"{label} {list(t.shape)}" for label, t in zip("qkv", (q, k, v), strict=True))
        raise ValueError(
            f"q, k and v do not fit each other: as [batch, tokens, heads, dim] they are {shapes}. They need the same "
            "batch, k needs the dim of q and the tokens and heads of v, and its heads must divide those of q."
        )
    if compiled.batch_size not in (None, len(q)) and not compiled.in_tower(name):
        raise ValueError(f"The plan is bound to {compiled.batch_size} rows, but q has {len(q)}. Bind it to this batch.")
    for label, tensor, sequence in zip("qk", (q, k), compiled.sequences_of(name), strict=True):
        check_local_tokens(compiled, sequence, label, tensor.shape[1])
    return sizes


def _planned_mask(compiled: Compiled, name: str, device: torch.device) -> Tensor | None:
    if name not in compiled.masks:
        return None
    masks = compiled.binding_state.get(_AttentionCache).masks
    if (name, device) not in masks:
        masks[name, device] = torch.from_numpy(compiled.masks[name].visible).to(device)
    return masks[name, device]


def _with_documents(compiled: Compiled, name: str, cu_seqlens: Tensor | Sequence[int]) -> Compiled:
    """The tensors follow the plan's layout already, so only the mask can take the documents."""
    sequence, kv_sequence = compiled.sequences_of(name)
    if sequence != kv_sequence:
        raise ValueError("cu_seqlens describes one sequence. For cross-attention, give the documents to plan.bind.")
    bound, documents = compiled.shape(sequence), documents_between(cu_seqlens, ("cu_seqlens",))
    if all(row.documents == documents for row in bound.rows):
        return compiled
    if bound.rows != (Row((sum(documents),)),):
        raise ValueError(
            f"cu_seqlens gives {len(documents)} documents of {sum(documents)} tokens in all, which are not those that "
            f'the plan is bound to. Before sharding, call plan.bind({{"{sequence}": {{"cu_seqlens": cu_seqlens}}}}).'
        )
    return compiled.with_documents(sequence, Shape((Row(documents),)))
