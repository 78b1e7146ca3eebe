"""CPU implementations of torch's low-level CUDA attention ops. The schemas are torch's own."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.support.vendors import dense
from tests.support.vendors.dense import Problem, require

HALVES = (torch.float16, torch.bfloat16)


@cache
def register():
    library = torch.library.Library("aten", "IMPL")
    flash = (flash_attention_forward, flash_attention_backward)
    for op in (*flash, efficient_attention_forward, efficient_attention_backward):
        library.impl(f"_{op.__name__}", op, "CPU")
    return library


def flash_attention_forward(q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, debug, **keywords):
    dense.CALLS.append(("flash", "dense" if cum_q is None else "varlen"))
    seed, outs, lses = dense.new_seed() if dropout else 0, [], []
    for _, problem in _flash_problems(q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, seed, **keywords):
        out, peak, total = problem.forward()
        outs.append(out.transpose(-2, -3))
        lses.append(torch.where(total > 0, peak + total.log(), torch.inf).to(dense.statistics_dtype(q)))
    return torch.cat(outs, -3), torch.cat(lses, -1), torch.tensor([seed, 0]), torch.empty(()), torch.empty(0)


def flash_attention_backward(
    dout, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, causal, state, _, **keywords
):
    dense.CALLS.append(("flash backward", "dense" if cum_q is None else "varlen"))
    dense.require_dtype(HALVES, q, out, dout)
    require(out.shape == dout.shape == q.shape, "out and its gradient must have the shape of the query")
    require(lse.shape == q.shape[:-3] + q.shape[-2:-4:-1], "the log-sum-exp must be [batch, heads, tokens]")
    require(lse.is_contiguous() and lse.dtype == dense.statistics_dtype(q), "it must be contiguous float32")
    problems = _flash_problems(q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, int(state[0]), **keywords)
    parts = [problem.backward(_cut(dout, own), _cut(out, own), lse[..., own])[:3] for own, problem in problems]
    return tuple(torch.cat(column, -2).transpose(-2, -3) for column in zip(*parts, strict=True))


def _flash_problems(
    q,
    k,
    v,
    cum_q,
    cum_k,
    max_q,
    max_k,
    dropout,
    causal,
    seed,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    dense.require_dtype(HALVES, q, k, v)
    require(q.ndim == (4 if cum_q is None else 3), "tensors are [B, S, N, D], or [T, N, D] with boundaries")
    require(q.shape[-1] == k.shape[-1] == v.shape[-1] <= 256, "the head dims must be equal, and at most 256")
    require(q.shape[-1] % 8 == 0, "the head dim must be a multiple of 8")
    require(q.shape[-2] % k.shape[-2] == 0, "the KV heads must divide the heads")
    _require_aligned(q, k, v)
    longest = k.shape[1] if cum_q is None else max_k
    left, right = (None if w is None or not 0 <= w < longest else w for w in (window_size_left, window_size_right))
    right = 0 if causal else right
    if left is not None and right is None:
        right = longest
    for number, (queries, keys) in enumerate(sequences(q, k, cum_q, cum_k, max_q, max_k)):
        offset = dense.offsets(queries.stop - queries.start, keys.stop - keys.start, bottom_right=True)
        visible = (offset >= -(1 << 30 if left is None else left)) & (offset <= (1 << 30 if right is None else right))
        factor = q.shape[-1] ** -0.5 if scale is None else scale
        tensors = (_cut(q, queries), _cut(k, keys), _cut(v, keys))
        yield queries, Problem(*tensors, visible, factor, None, dropout, seed + number)


def efficient_attention_forward(q, k, v, bias, cum_q, cum_k, max_q, max_k, dropout, kind, with_lse=False, **keywords):
    dense.CALLS.append(("efficient", "dense" if cum_q is None else "varlen"))
    seed, outs, lses = dense.new_seed() if dropout else 0, [], []
    width = _padded(q.shape[1] if cum_q is None else max_q) if with_lse else 0
    for _, problem in _efficient_problems(q, k, v, bias, cum_q, cum_k, max_q, max_k, dropout, kind, seed, **keywords):
        out, peak, total = problem.forward()
        outs.append(out.transpose(1, 2))
        lse = torch.where(total > 0, peak + total.log(), 0).to(dense.statistics_dtype(q))
        lses.append(F.pad(lse, (0, width - lse.shape[-1]), value=torch.inf))
    return torch.cat(outs, 1), torch.cat(lses), torch.tensor(seed), torch.tensor(0), max_q, max_k


def efficient_attention_backward(
    dout, q, k, v, bias, out, cum_q, cum_k, max_q, max_k, lse, dropout, seed, offset, kind, wants_dbias, **keywords
):
    dense.CALLS.append(("efficient backward", "dense" if cum_q is None else "varlen"))
    dense.require_dtype((*HALVES, torch.float32), q, out, dout)
    require(out.shape == dout.shape == (*q.shape[:3], v.shape[3]), "out and its gradient have the wrong shape")
    require(cum_q is None or bias is None, "the variable-length backward takes no bias")
    require(bias is not None or not wants_dbias, "there is no bias to differentiate")
    shape = (len(q) if cum_q is None else len(cum_q) - 1, q.shape[2], _padded(max_q))
    require(lse.shape == shape and lse.dtype == dense.statistics_dtype(q), f"the log-sum-exp must be float32 {shape}")
    require(lse.stride(2) == 1 and lse.stride(1) % 8 == lse.stride(0) % 8 == 0, "the log-sum-exp is not aligned")
    problems = _efficient_problems(q, k, v, bias, cum_q, cum_k, max_q, max_k, dropout, kind, int(seed), **keywords)
    problems = list(problems)
    squares = all(problem.q.shape[2] == problem.k.shape[2] for _, problem in problems)
    require(squares or not keywords.get("window_size"), "backward would count the window from the top left")
    parts = [
        problem.backward(_cut(dout, own), _cut(out, own), own_lse[..., : own.stop - own.start])
        for (own, problem), own_lse in zip(problems, lse.split(len(q)), strict=True)
    ]
    *columns, dbias = zip(*parts, strict=True)
    return *(torch.cat(column, 2).transpose(1, 2) for column in columns), dbias[0] if wants_dbias else None


def _efficient_problems(q, k, v, bias, cum_q, cum_k, max_q, max_k, dropout, kind, seed, scale=None, window_size=None):
    dense.require_dtype((*HALVES, torch.float32), q, k, v, bias)
    require(q.ndim == 4 and (cum_q is None or len(q) == 1), "tensors are [B, S, N, D], or [1, T, N, D] with boundaries")
    require(q.shape[2] == k.shape[2] == v.shape[2], "the KV heads must be repeated")
    require(q.shape[3] == k.shape[3], "queries and keys differ in width")
    require(all(t.shape[3] % (4 if t.dtype == torch.float32 else 8) == 0 for t in (q, v)), "a head dim is not aligned")
    require(kind in (0, 1, 2) and (kind or not window_size), "a window must be causal")
    _require_aligned(q, k, v)
    if bias is not None:
        require(bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]), "the bias must be [B, N, Sq, Sk]")
        _require_aligned(bias)
    for number, (queries, keys) in enumerate(sequences(q, k, cum_q, cum_k, max_q, max_k)):
        offset = dense.offsets(queries.stop - queries.start, keys.stop - keys.start, bottom_right=kind == 2)
        visible = (offset <= (0 if kind else 1 << 30)) & (offset > -(window_size or 1 << 30))
        factor = q.shape[-1] ** -0.5 if scale is None else scale
        tensors = (_cut(q, queries), _cut(k, keys), _cut(v, keys))
        yield queries, Problem(*tensors, visible, factor, bias, dropout, seed + number)


def sequences(q, k, cum_q, cum_k, max_q, max_k):
    if cum_q is None:
        require(cum_k is None and len(q) == len(k), "queries and keys differ in their batch")
        return [(slice(0, q.shape[1]), slice(0, k.shape[1]))]
    sides = []
    for edges, tensor, longest in ((cum_q, q, max_q), (cum_k, k, max_k)):
        require(edges.dtype == torch.int32 and edges.is_contiguous(), "boundaries must be contiguous int32")
        require(edges[0] == 0 and edges[-1] == tensor.shape[-3], "boundaries run from 0 to the number of tokens")
        require(0 <= edges.diff().min() <= edges.diff().max() <= longest, "a sequence is longer than the maximum")
        sides.append([slice(*pair) for pair in pairwise(edges.tolist())])
    require(len(cum_q) == len(cum_k), "queries and keys differ in their number of sequences")
    return list(zip(*sides, strict=True))


def _require_aligned(*tensors):
    for tensor in tensors:
        require(tensor.stride(-1) == 1, "the last dim must have stride 1")
        steps = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
        require(
            all(s * tensor.itemsize % 16 == 0 for s in (tensor.storage_offset(), *steps)), "a tensor is not aligned"
        )


def _cut(tensor, tokens):
    return tensor[..., tokens, :, :].transpose(-2, -3)


def _padded(size):
    return (size + 31) // 32 * 32
