"""Trees against their unfolded rows, and slices against a mask that is drawn pair by pair."""

import random
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from planner.plan import compiled_of
from planner.verify import verify
from tests.support.interpreter import Interpreted, needs_interpreter
from tests.support.oracle import dense_attention, dense_mask
from tests.support.spies import computed_pairs
from tests.support.sweeps import more_when_slow
from tests.support.vendors import StandIns

HEADS = 4
STRATEGIES = ("ring", "ulysses", "allgather", "direct", "auto")
LAYOUTS = ("contiguous", "zigzag", "per_document", "balanced", "auto")


def plan_for(draw, **mask):
    topology = {"cp": dist.get_world_size(), "strategy": draw.choice(STRATEGIES)}
    layer = {"heads": HEADS, "kv_heads": 2, "head_dim": 8, **mask}
    spec = {"topology": topology, "sequences": {"text": {"layout": draw.choice(LAYOUTS)}}, "dtype": "float64"}
    return planner.compile(spec | {"attention": {"decoder": layer}})


def operands(length, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(1, heads, length, 8) for heads in (HEADS, 2, 2)] + [(HEADS,), (1, HEADS, length, 8)]
    *whole, dout = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    return [tensor.requires_grad_() for tensor in whole], dout


def compared(plan, whole, dout, expected):
    """The largest error of the output and of each gradient, and the pairs that this rank computed."""
    verify(compiled_of(plan))
    with computed_pairs() as pairs:
        out = runtime.attention(plan, *(runtime.shard(plan, tensor, 2) for tensor in whole[:3]), sinks=whole[3])
    found = torch.autograd.grad(out, whole, runtime.shard(plan, dout, 2))
    for gradient in found:
        dist.all_reduce(gradient)
    wanted = (expected.detach(), *torch.autograd.grad(expected, whole, dout))
    results = zip((runtime.gather(plan, out.detach(), 2), *found), wanted, strict=True)
    error = max(float((ours - theirs).abs().max()) for ours, theirs in results)
    return {"error": error, "pairs": sum(pairs), "kernels": list(runtime.kernels_used(plan).get("decoder", ()))}


def a_random_tree(seed):
    draw = random.Random(seed)
    sizes = [draw.choice((1, 2, 5, 11, 23)) for _ in range(draw.randint(2, 9))]
    parents = [draw.choice((index - 1, draw.randint(-1, index - 1))) for index in range(len(sizes))]
    rooms = [size + draw.randint(0, 3) * (seed % 3 == 0) for size in sizes]
    mask = draw.choice([{}, {"window": draw.randint(1, 20)}, {"window": (draw.randint(0, 9), 0)}, {"chunk": 7}])
    plan = plan_for(draw, **mask).bind({"text": {"documents": sizes, "parents": parents, "padded_documents": rooms}})
    whole, dout = operands(sum(rooms), seed)
    expected, paths, visible = torch.zeros_like(dout), [], 0
    for size, parent, start in zip(sizes, parents, accumulate(rooms, initial=0), strict=False):
        path = (paths[parent] if parent >= 0 else []) + list(range(start, start + size))
        paths.append(path)
        seen = dense_mask(((len(path),),), len(path), **mask)
        row = dense_attention(*(tensor[:, :, path] for tensor in whole[:3]), seen, sinks=whole[3])
        expected[:, :, start : start + size] = row[:, :, -size:]
        visible += HEADS * int(seen[0, 0, -size:].sum())
    return compared(plan, whole, dout, expected) | {"visible": visible}


def random_slices(seed):
    draw = random.Random(seed)
    length, ranges = draw.randint(5, 70), []
    visible = torch.zeros(length, length, dtype=torch.bool)
    for _ in range(draw.randint(1, 7)):
        (q0, q1), (k0, k1) = (sorted(draw.randint(0, length) for _ in range(2)) for _ in range(2))
        ranges.append((q0, q1, k0, k1, kind := draw.choice(("full", "causal", "inverse", "band"))))
        block = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool)
        if kind in ("causal", "band"):
            block = block.tril((k1 - k0) - (q1 - q0))
        visible[q0:q1, k0:k1] |= block.triu() if kind in ("inverse", "band") else block
    window = draw.choice([None, None, (draw.randint(-1, 30), draw.randint(-1, 30))])
    visible = visible & dense_mask(((length,),), length, mask="full", window=window)
    plan = plan_for(draw, mask="general", window=window)
    plan = plan.bind({"text": length}, masks={"decoder": planner.slices(ranges)})
    whole, dout = operands(length, seed)
    expected = dense_attention(*whole[:3], visible, sinks=whole[3])
    return compared(plan, whole, dout, expected) | {"visible": HEADS * int(visible.sum())}


def check(pool, problem, seeds, kernels):
    for seed in seeds:
        results = pool.run(problem, seed)
        assert max(result["error"] for result in results) < 1e-9, seed
        assert sum(result["pairs"] for result in results) == results[0]["visible"], seed
        assert {kernel for result in results for kernel in result["kernels"]} <= kernels, seed


PROBLEMS = pytest.mark.parametrize("problem", [a_random_tree, random_slices])


@PROBLEMS
def test_each_pair_is_computed_once_and_every_gradient_is_right(ranks, problem):
    check(ranks(3), problem, range(15), {"cpu"})


@PROBLEMS
@pytest.mark.sweep
@pytest.mark.parametrize("cp", [2, 4])
@more_when_slow("count", 15, 60)
def test_more_of_them(ranks, problem, cp, count):
    check(ranks(cp), problem, range(100 * cp, 100 * cp + count), {"cpu"})


@PROBLEMS
@pytest.mark.sweep
@pytest.mark.parametrize(("vendor", "kernel"), [("cuda", "cuda-flash"), ("npu", "npu")])
def test_they_run_on_the_vendors_fused_kernels(ranks, problem, vendor, kernel):
    check(StandIns(ranks(2), vendor), problem, range(25), {kernel})


@PROBLEMS
@pytest.mark.sweep
@needs_interpreter
def test_they_run_on_the_triton_kernels(ranks, problem):
    check(Interpreted(ranks(2)), problem, range(1, 4), {"cuda-triton"})
