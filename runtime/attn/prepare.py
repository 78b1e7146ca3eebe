"""From the arguments of `runtime.attention` to a job: check them, and find the program that runs it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from planner.backend import Compiled, Heads, Row, Shape, SpecError, documents_between, either, verify_layer_type
from runtime.attn.arguments import ORDERS, canonical, read_bias, read_mask, read_number, read_sinks
from runtime.attn.job import AttentionJob
from runtime.attn.program import Program
from runtime.attn.rank_schedule import RankSchedule
from runtime.attn.selection import select_kernels
from runtime.base.rng import draw_seed
from runtime.comm.consistency import agreement
from runtime.comm.mesh import ParallelDims, parallel_dims_of
from runtime.comm.sharding import check_local_tokens
from runtime.kernels.base import Traits
from runtime.kernels.score_mod import ScoreMod

_MOST_VERIFIED_RANKS = 64


class Options(NamedTuple):
    """The keyword arguments of `runtime.attention`, unchecked. seed: for dropout, where it is drawn already.

    up_projection: for latent attention, whose k and v are then the latent and the rotary key.
    """

    name: str | None
    scale: float | None
    mask: Tensor | None
    bias: Tensor | nn.Module | None
    sinks: Tensor | None
    softcap: float | None
    dropout: float
    order: str
    cu_seqlens: Tensor | Sequence[int] | None = None
    keep: dict[str, Any] | None = None
    return_lse: bool = False
    seed: int | None = None
    up_projection: Tensor | None = None


class _Compared(set[str]):
    """The layer types whose arguments the ranks have compared."""


@dataclass
class _AttentionCache:
    """What all layers of one binding share. checked: the sizes of operands that have passed the checks."""

    checked: dict[Hashable, Heads] = field(default_factory=dict)
    schedules: dict[Hashable, RankSchedule] = field(default_factory=dict)
    programs: dict[Hashable, Program] = field(default_factory=dict)
    masks: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)


def prepare(
    compiled: Compiled, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[AttentionJob, tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """The job, and its q, k, v and sinks. The first three are [batch, tokens, heads, dim]."""
    name, order = compiled.attention_name(options.name), options.order
    parallel_dims = parallel_dims_of(compiled)
    with _compared_once(compiled, name, parallel_dims) as facts:
        if order not in ORDERS:
            raise ValueError(f"order is {order!r}. Use {either(ORDERS)}.")
        if not isinstance(keep := options.keep, dict | None):
            raise ValueError(f"keep is {keep!r}. Pass an empty dict that is made outside the checkpointed function.")
        if not isinstance(options.return_lse, bool):
            raise ValueError(f"return_lse is {options.return_lse!r}. Pass True or False.")
        q, k, v = canonical("q", q, order), canonical("k", k, order), canonical("v", v, order)
        if options.cu_seqlens is not None:
            compiled = _with_documents(compiled, name, options.cu_seqlens)
        cache = compiled.binding_state.get(_AttentionCache)
        operands = (name, parallel_dims.cp.index, *((t.shape, t.dtype, t.device) for t in (q, k, v)))
        if (up_projection := options.up_projection) is not None:
            operands += (up_projection.shape,)
        if operands not in cache.checked:
            check = _check_operands if up_projection is None else partial(_check_latents, len(up_projection))
            cache.checked[operands] = check(compiled, name, q, k, v, order)
        sizes = cache.checked[operands]
        scores, sinks = _score_mod(compiled, name, q, options), read_sinks(options.sinks, sizes.heads, q.device)
        traits = Traits.of(q, v, scores, sinks)
        traits = replace(traits, value_dim=sizes.value_dim) if sizes.latent_dim else traits
        program = program_of(compiled, name, sizes, len(q), traits)
        if facts is not None:
            _verify_first_binding(compiled, name, sizes)
            facts |= {"the plan": compiled.spec.model_dump_json(exclude={"model"}), "the documents": compiled.shapes}
            facts |= {"the mask": compiled.masks.get(name) and compiled.masks[name].digest, "the heads": sizes}
            facts |= {"the rows": len(q), "the dtype": q.dtype, "the scale": (scores.scale, scores.softcap)}
            facts |= {"return_lse": options.return_lse}
    return AttentionJob(program, parallel_dims.cp, parallel_dims.rank, scores), (q, k, v, sinks)


def program_of(compiled: Compiled, name: str, sizes: Heads, rows: int, traits: Traits) -> Program:
    """It is made once for a binding."""
    cache, key = compiled.binding_state.get(_AttentionCache), (name, sizes, parallel_dims_of(compiled).cp.index)
    program = cache.programs.get((key, rows, traits))
    if program is None:
        kernels = select_kernels(compiled, traits)
        if key not in cache.schedules:
            cache.schedules[key] = RankSchedule(compiled, *key)
        program = cache.programs[key, rows, traits] = Program(cache.schedules[key], kernels, traits, rows)
    return program


def _verify_first_binding(compiled: Compiled, name: str, sizes: Heads) -> None:
    """The verifier reads the tables of all ranks, which is too slow for every batch, or for a very large plan."""
    if compiled.spec.topology.cp <= _MOST_VERIFIED_RANKS:
        with suppress(SpecError):  # Those tables may pass their size limit where one rank's do not.
            verify_layer_type(compiled, name, sizes)


def _score_mod(compiled: Compiled, name: str, q: Tensor, options: Options) -> ScoreMod:
    scale, softcap, bias, mask = options.scale, options.softcap, None, None
    if options.mask is None and name not in compiled.masks and compiled.spec.attention[name].mask == "general":
        raise ValueError(f"attention.{name} has `mask: general`, but no mask. Give it to plan.bind, or pass mask=.")
    dropout = read_number("dropout", options.dropout, "a probability from 0 to below 1", lambda p: 0 <= p < 1)
    if options.bias is not None or options.mask is not None:
        whole = (len(q), q.shape[2], *(compiled.shape(sequence).length for sequence in compiled.sequences_of(name)))
        bias, mask = read_bias(options.bias, whole, q.device), read_mask(options.mask, whole, q.device)
    return ScoreMod(
        scale=1 / math.sqrt(q.shape[3]) if scale is None else read_number("scale", scale, "a finite number"),
        softcap=None if softcap is None else read_number("softcap", softcap, "above 0, or None", lambda c: c > 0),
        bias=bias,
        bias_is_learned=bias is not None and any(tensor.requires_grad for tensor in bias.tensors),
        mask=mask,
        planned_mask=_planned_mask(compiled, name, q.device),
        dropout=dropout,
        seed=0 if not dropout else draw_seed() if options.seed is None else options.seed,
    )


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


def _check_operands(compiled: Compiled, name: str, q: Tensor, k: Tensor, v: Tensor, order: str) -> Heads:
    for what in ("dtype", "device"):
        if len(found := {str(getattr(tensor, what)) for tensor in (q, k, v)}) > 1:
            raise ValueError(f"q, k and v differ in {what} ({', '.join(sorted(found))}). Give them the same.")
    sizes = Heads(q.shape[2], k.shape[2], q.shape[3], v.shape[3])
    layer, tp = compiled.spec.attention[name], compiled.spec.topology.tp
    stated = (layer.heads, layer.kv_heads or layer.heads, layer.head_dim, layer.value_dim or layer.head_dim)
    labels = ("heads", "kv_heads", "head_dim", "value_dim")
    for key, got, want, share in zip(labels, astuple(sizes)[:4], stated, (tp, tp, 1, 1), strict=True):
        if want is not None and got != want // share:
            raise ValueError(
                f"attention.{name}.{key} is {want}{f' over tp {tp}' if share > 1 else ''}, but read in the order "
                f"{order!r} the tensors have {got}. Fix the spec, or pass order=."
            )
    fits = len(q) == len(k) and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]
    if not fits or 0 in (len(q), *astuple(sizes)[:4]) or sizes.heads % sizes.kv_heads:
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


def _check_latents(
    expanded_width: int, compiled: Compiled, name: str, q: Tensor, latent: Tensor, rope: Tensor, order: str
) -> Heads:
    heads, head_dim, rope_dim = *q.shape[2:], rope.shape[3]
    k, v = (
        latent[..., :1].expand(-1, -1, heads, dim) for dim in (head_dim, expanded_width // heads - head_dim + rope_dim)
    )
    return replace(_check_operands(compiled, name, q, k, v, order), latent_dim=latent.shape[3], rope_dim=rope_dim)


def _planned_mask(compiled: Compiled, name: str, device: torch.device) -> Tensor | None:
    if (dense := compiled.dense_mask(name)) is None:
        return None
    masks = compiled.binding_state.get(_AttentionCache).masks
    if (name, device) not in masks:
        masks[name, device] = torch.from_numpy(dense.visible).to(device)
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
