"""Check each layer type of a spec against dense attention, on a small pack of uneven documents."""

from collections.abc import Iterator

import torch

from planner import Plan
from planner.backend import Compiled
from runtime.attn.api import attention
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import shard
from runtime.kernels import kernels_used
from runtime.tools.checking.dense import dense_attention, visible_pairs
from runtime.tools.checking.report import Finding, difference, tolerance, worst


def uneven_documents(tokens: int) -> list[int]:
    shorter = [size for size in (tokens // 5, tokens // 16) if size]
    return [*shorter[:1], tokens - sum(shorter), *shorter[1:]]


def check_attention(compiled: Compiled, device: torch.device, dtype: torch.dtype, tokens: int) -> Iterator[Finding]:
    documents = uneven_documents(tokens)
    small = _shrunk(compiled, max(documents))
    for name, layer in small.spec.attention.items():
        generator = torch.Generator().manual_seed(0)
        general = torch.rand(tokens, tokens, generator=generator) < 0.5 if layer.mask == "general" else None
        bound = small.bind(dict.fromkeys(small.spec.sequences, documents), {} if general is None else {name: general})
        plan, sizes, (queries, keys) = Plan(bound), bound.heads(name), bound.sequences_of(name)
        shapes = [(sizes.heads, sizes.head_dim), (sizes.kv_heads, sizes.head_dim), (sizes.kv_heads, sizes.value_dim)]
        *whole, dout = (
            torch.randn(1, heads, tokens, dim, generator=generator).to(dtype)
            for heads, dim in (*shapes, (sizes.heads, sizes.value_dim))
        )
        visible = visible_pairs(layer, documents, bound.shape(queries).rows[0].prefixes)
        expected = dense_attention(whole, dout, visible if general is None else visible & general)
        sequences = {"out": queries, "dq": queries, "dk": keys, "dv": keys}
        q, k, v = (
            shard(plan, tensor.to(device), 2, sequence=sequence).requires_grad_()
            for tensor, sequence in zip(whole, (queries, keys, keys), strict=True)
        )
        out = attention(plan, q, k, v, name=name)
        results = (out, *torch.autograd.grad(out, (q, k, v), shard(plan, dout.to(device), 2, sequence=queries)))
        differences = {
            label: difference(got, shard(plan, want, 2, sequence=sequence), floor=float(want.abs().max()))
            for (label, sequence), got, want in zip(sequences.items(), results, expected, strict=True)
        }
        label, size = worst(parallel_dims_of(bound).dp_cp, differences)
        how = f"{bound.spec.attention[name].strategy}, {' and '.join(kernels_used(plan).get(name, ['no']))} kernel"
        subject = f"attention {name}, {str(dtype).removeprefix('torch.')}"
        yield Finding(subject, f"differs by {size:.1e} at most, in {label} ({how})", size <= tolerance(dtype))


def _shrunk(compiled: Compiled, longest: int) -> Compiled:
    """The spec with the choices that it has settled, and with masks small enough to matter."""
    spec, reach = compiled.spec, max(longest // 3, 1)
    attention = {
        name: layer.model_copy(
            update={key: _at_most(size, reach) for key in ("window", "chunk") if (size := getattr(layer, key))}
        )
        for name, layer in spec.attention.items()
    }
    prefixed = {layer.sequence for layer in attention.values() if layer.mask == "prefix_lm"}
    unbound = dict.fromkeys(("length", "documents", "padding", "parents", "padded_documents"))
    sequences = {
        name: sequence.model_copy(update=unbound | {"prefix": reach if name in prefixed else None})
        for name, sequence in spec.sequences.items()
    }
    return compiled.with_spec(spec.model_copy(update={"attention": attention, "sequences": sequences, "batch": None}))


def _at_most(size: int | tuple[int, int], limit: int) -> int | tuple[int, ...]:
    return min(size, limit) if isinstance(size, int) else tuple(min(side, limit) for side in size)
