"""Half precision loses no more than on one device, and a backward can be repeated to the last bit."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import planner
import runtime
from tests.support.attention_cases import Case, RelativeBias
from tests.support.determinism import deterministic
from tests.support.grids import STRATEGIES, degree
from tests.support.oracle import dense_attention


def results_of(attend, operands, dout):
    leaves = [x.clone().requires_grad_() for x in operands]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))]


def error_ratios(strategy, dtype, autocast, kernel):
    """The error of the output and of each gradient against float64, over that of one device."""
    cp, sizes = dist.get_world_size(), {"heads": 2, "kv_heads": 2, "head_dim": 32, "value_dim": 32}
    case = Case(cp, strategy, ulysses=degree(strategy, cp), rows=((512,),), topology={"kernel": kernel}, **sizes)
    plan = planner.compile(case.spec())
    *operands, dout = torch.randn(4, 1, 2, 512, 32).to(dtype).to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        local = [runtime.shard(plan, x, 2) for x in (*operands, dout)]
        ours = results_of(lambda *qkv: runtime.attention(plan, *qkv), local[:3], local[3])
        ours = [runtime.gather(plan, x, 2) for x in ours]
        if dist.get_rank():
            return None
        alone = results_of(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), operands, dout)
    assert [x.dtype for x in ours] == [x.dtype for x in alone]
    visible = torch.ones(512, 512, dtype=torch.bool).tril()
    exact = results_of(lambda *qkv: dense_attention(*qkv, visible), [x.double() for x in operands], dout)
    return [
        float((a - x).norm(p) / (b - x).norm(p))
        for a, b, x in zip(ours, alone, exact, strict=True)
        for p in (2, torch.inf)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cp", [2, 4, 8])
def test_the_error_does_not_grow_with_the_ring(ranks, cp, dtype):
    assert max(ranks(cp).run(error_ratios, "ring", dtype, False, "auto")[0]) <= 2.5


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "auto"), (torch.float16, "auto"), (torch.bfloat16, "blockwise")]
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_autocast_gives_the_dtypes_and_the_error_of_one_device(ranks, strategy, dtype, kernel):
    assert max(ranks(4).run(error_ratios, strategy, dtype, True, kernel)[0]) <= 2.5


def repeated(strategy, learned):
    case = Case(4, strategy, ulysses=degree(strategy, 4), rows=((150, 61),))
    *operands, dout = [torch.randn(1, heads, 211, 8) for heads in (4, 2, 2, 4)]
    sinks, bias = torch.randn(4, requires_grad=True), RelativeBias(4, None).float() if learned else None

    def run():
        torch.manual_seed(3)
        plan = planner.compile(case.spec())
        local = [runtime.shard(plan, x, 2).requires_grad_() for x in operands]
        out = runtime.attention(plan, *local, sinks=sinks, bias=bias, dropout=0.1 * learned)
        leaves = [*local, sinks, *([bias.table] if learned else [])]
        return [out, *torch.autograd.grad(out, leaves, runtime.shard(plan, dout, 2))]

    with deterministic():
        first, *others = run(), run(), run()
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_backward_is_bit_identical_under_deterministic_algorithms(ranks, strategy, learned):
    assert all(ranks(4).run(repeated, strategy, learned))
