"""The attention problems that every back end must solve, on stand-ins and on hardware."""

import warnings
from dataclasses import replace

import torch

import planner
import runtime
from tests.support.attention_cases import Case
from tests.support.features import FEATURES
from tests.support.grids import MASKS
from tests.support.oracle import dense_attention

MANY_DOCUMENTS = tuple(1 + 7 * n % 23 for n in range(40))
PROBLEMS = {
    **MASKS,
    **{name: {"rows": ((14, 9), (23,)), "heads": 6, "kv_heads": 3} | options for name, options in FEATURES.items()},
    "many documents": {"rows": (MANY_DOCUMENTS,)},
    "many documents in a window": {"rows": (MANY_DOCUMENTS,), "window": 6},
    "many documents in a two-sided window": {"rows": (MANY_DOCUMENTS,), "window": 6, "mask": "full"},
    "many documents in a window of 1": {"rows": (MANY_DOCUMENTS[:9],), "window": 1},
    "one query a document": {"rows": ((1, 1, 1, 1, 1, 3),), "kv_rows": ((5, 2, 9, 1, 3, 4),), "mask": "full"},
    "odd head dim": {"head_dim": 7, "value_dim": 7, "order": "sbhd", "rows": ((21,), (21,))},
    "one mask for each head": {"rows": ((23,), (23,)), "general": "attention", "seed": 1},
}
PLACEMENTS = {
    "ring": {"strategy": "ring", "layout": "zigzag"},
    "allgather": {"strategy": "allgather", "layout": "per_document"},
    "ulysses": {"strategy": "ulysses", "layout": "contiguous"},
    "direct": {"strategy": "direct", "layout": "balanced"},
}
# The largest absolute errors against float64, for inputs of unit variance.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1.6e-1}


def problem(name, placement="ring", **changes):
    return Case(**PROBLEMS[name] | PLACEMENTS[placement] | changes)


def kernels_of(results):
    return {kernel for result in results for kernel in result["kernels"]}


def needs_the_fallback(vendor, case):
    return bool(case.softcap) or (vendor == "npu" and case.bias in ("dense", "module"))


def dropout_differences(case):
    """On one rank: the errors against the oracle under the dropout that was drawn, and that dropout.

    With one-hot values the output is the matrix of weights, which shows what was dropped.
    """
    case = replace(case, value_dim=case.length)
    plan, dtype, visible = planner.compile(case.spec()), getattr(torch, case.dtype), case.visible()
    batch, generator = len(case.rows), torch.Generator().manual_seed(0)
    q, k, dout = (
        torch.randn(batch, heads, case.length, width, generator=generator).to(dtype).double()
        for heads, width in ((case.heads, case.head_dim), (case.kv_heads, case.head_dim), (case.heads, case.length))
    )
    v = torch.eye(case.length, dtype=torch.float64).repeat(batch, case.kv_heads, 1, 1)
    local = [runtime.shard(plan, t.to(case.device, dtype), 2).requires_grad_() for t in (q, k, v)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = runtime.attention(plan, *local, dropout=0.25, scale=0.1)
    out.backward(runtime.shard(plan, dout.to(case.device, dtype), 2))
    got = [runtime.gather(plan, t, 2).cpu().double() for t in (out.detach(), *(t.grad for t in local))]

    exact, kept = [t.requires_grad_() for t in (q, k, v)], got[0] != 0
    weights = dense_attention(q, k, v.detach(), visible, scale=0.1) * kept / 0.75
    expected = weights @ v.repeat_interleave(case.heads // case.kv_heads, 1)
    expected.backward(dout)
    wanted = (expected.detach(), *(t.grad for t in exact))
    return {
        "error": max(float((ours - theirs).abs().max()) for ours, theirs in zip(got, wanted, strict=True)),
        "share": float(kept.sum() / visible.expand_as(kept).sum()),
        "kept": kept.numpy(),
    }


def check_dropout(pool, case):
    result = pool.run(dropout_differences, case)[0]
    assert result["error"] <= TOLERANCES[case.dtype]
    assert abs(result["share"] - 0.75) < 0.05
    return result["kept"]


DROPOUT_PROBLEMS = {
    "causal": {"rows": ((48,), (48,))},
    "packed": {"rows": ((9, 1, 14, 5, 19), (20, 28)), "layout": "per_document"},
    "window": {"rows": ((48,), (48,)), "window": 11},
}


def padding_bias_differences(cp, dtype, device):
    """On one rank: the errors under a float32 bias that is large, and hides whole tiles with `finfo.min`."""
    case = Case(cp, rows=((32,),), mask="full", layout="contiguous", dtype=dtype)
    plan, generator, dtype = planner.compile(case.spec()), torch.Generator().manual_seed(0), getattr(torch, dtype)
    exact = [torch.randn(1, n, 32, 8, generator=generator).to(dtype).double().requires_grad_() for n in (4, 2, 2)]
    bias = (1000 + torch.arange(32) / 3).masked_fill(torch.arange(32) >= 13, torch.finfo(torch.float32).min)[None]
    expected = dense_attention(*exact, case.visible(), bias=bias.double())
    expected.sum().backward()
    local = [runtime.shard(plan, t.detach().to(device, dtype), 2).requires_grad_() for t in exact]
    out = runtime.attention(plan, *local, bias=bias.to(device))
    out.sum().backward()
    pairs = zip((out.detach(), *(t.grad for t in local)), (expected.detach(), *(t.grad for t in exact)), strict=True)
    errors = [(runtime.gather(plan, ours, 2).cpu() - theirs).abs().max() for ours, theirs in pairs]
    return {"error": float(torch.stack(errors).max())}
