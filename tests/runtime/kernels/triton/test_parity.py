"""The Triton kernels against the float64 oracle: under the interpreter, through the real program, on real ranks."""

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.attention_cases import Case, check, differences
from tests.support.determinism import deterministic
from tests.support.interpreter import LIBRARIES, Interpreted, needs_interpreter
from tests.support.oracle import dense_attention, dense_mask
from tests.support.stack import swept

pytestmark = [pytest.mark.cuda, needs_interpreter]

FEW = {"heads": 2, "kv_heads": 1}
CASES = {
    "causal ring": Case(2, rows=((131,),), **FEW),
    "padded packs, direct": Case(2, "direct", "balanced", rows=((41, 1, 27), (33, 7)), padding="left", **FEW),
    "uneven heads, ulysses": Case(2, "ulysses", rows=((37,),), heads=3, kv_heads=1, sinks=True, head_dim=20),
    "queries travel": Case(2, "direct", rows=((5,),), kv_rows=((90,),), mask="full", sinks=True, value_dim=3, **FEW),
    "general masks": Case(2, "allgather", rows=((35,), (35,)), mask="general", general="both", seed=1, **FEW),
}
MORE_CASES = {
    "window and softcap": Case(3, rows=((150,),), window=70, softcap=3.0, layout="contiguous", **FEW),
    "keys that a rank only passes on": Case(4, rows=((9, 30, 5, 21),), **FEW),
    "hybrid": Case(4, "hybrid", ulysses=2, rows=((29, 20),), heads=6, kv_heads=3, keep=True),
    "a rank without tokens or heads": Case(4, "ulysses", rows=((3,),), **FEW),
    "ulysses in place": Case(2, "ulysses", "contiguous", rows=((40,),), order="bshd"),
    "rounds of a small buffer": Case(3, "direct", rows=((70,),), topology={"buffer_tokens": 13}, scale=-0.4, **FEW),
    "prefix": Case(2, rows=((60,),), mask="prefix_lm", prefix=23, **FEW),
    "chunks": Case(3, "direct", "per_document", rows=((50, 31),), chunk=12, **FEW),
    "bidirectional window": Case(2, rows=((90,),), mask="full", window=41, order="thd", **FEW),
    "block-sparse": Case(2, "direct", rows=((300,),), mask="general", general="bind", heads=1, kv_heads=1),
    "head dims of 192 and 128": Case(2, rows=((40,),), head_dim=192, value_dim=128, **FEW),
    "head dim of 256": Case(2, rows=((40,),), head_dim=256, value_dim=256, **FEW),
    "double ring": Case(4, rows=((50,),), topology={"inner_ring": 2}, **FEW),
}


QUICK = ("causal ring", "padded packs, direct")


@pytest.mark.parametrize("name", [name if name in QUICK else swept(name) for name in CASES | MORE_CASES])
def test_results_and_gradients_are_the_oracles(ranks, name):
    case = (CASES | MORE_CASES)[name]
    results = check(Interpreted(ranks(case.cp)), case)
    assert {kernel for result in results for kernel in result["kernels"]} == {"cuda-triton"}


@pytest.mark.parametrize("blocks", ["descriptors", "five products"])
@pytest.mark.parametrize("name", ["causal ring", *map(swept, ["padded packs, direct", "general masks", "hybrid"])])
def test_so_are_those_of_the_other_candidates(ranks, name, blocks):
    case = (CASES | MORE_CASES)[name]
    check(Interpreted(ranks(case.cp), blocks=blocks), case)


@pytest.mark.parametrize("candidate", [swept(0), swept(1), swept(2), pytest.param(3, marks=pytest.mark.slow)])
def test_float16_with_the_real_block_sizes(ranks, candidate):
    case = Case(2, "direct", rows=((470, 131),), head_dim=64, value_dim=64, dtype="float16", **FEW)
    for result in check(Interpreted(ranks(2), blocks=candidate), case, tolerance=5e-3):
        assert list(result["kernels"]) == ["cuda-triton"]


def on_memory_full_of_nan(case):
    with deterministic():
        return differences(case)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_no_result_holds_memory_that_was_never_written(ranks, name):
    for result in Interpreted(ranks(2)).run(on_memory_full_of_nan, CASES[name]):
        assert all(error <= 1e-9 for error in result["errors"].values()), result["errors"]


LARGE = {
    "causal ring": Case(2, rows=((77,), (77,)), sinks=True, **FEW),
    "packs": Case(2, "direct", "contiguous", rows=((20, 3, 51, 2, 30),), **FEW),
    "zigzag packs in rows": Case(2, "allgather", rows=((70, 2, 25), (30, 67)), **FEW),
    "window and softcap": Case(2, rows=((80,),), window=33, softcap=3.0, layout="contiguous", **FEW),
}


@pytest.mark.parametrize(
    ("library", "name"),
    [
        pytest.param(library, name, marks=() if (library, name) == ("FlashAttention 3", "packs") else pytest.mark.sweep)
        for library in LIBRARIES
        for name in LARGE
        if "softcap" not in name or (library[-1] in "34" and "cuDNN" not in library)
    ],
)
def test_a_library_takes_the_tiles_that_it_runs_faster(ranks, library, name):
    results = check(Interpreted(ranks(2), library), LARGE[name])
    assert all(LIBRARIES[library][0] in result["kernels"] and result["calls"] for result in results)


@pytest.mark.parametrize("library", ["FlashAttention 3", swept("FlashAttention 4")])
@pytest.mark.parametrize(("strategy", "rounds"), [("ulysses", 1), ("ring", 2)])
def test_a_round_of_a_pack_is_one_call(ranks, library, strategy, rounds):
    case = Case(
        2, strategy, "zigzag", rows=((20, 20, 40, 20, 20, 20, 20, 40, 20, 20),), softcap=3.0, heads=2, kv_heads=2
    )
    for result in check(Interpreted(ranks(2), library), case):
        forward = [tiles for name, tiles in result["calls"] if "backward" not in name]
        assert len(forward) == rounds
        assert max(forward) >= 4


def dropout_errors():
    """With v the identity, the output is the dropped weights. They give the oracle its mask."""
    plan, generator = planner.compile(Case(2, rows=((32,),), value_dim=32, **FEW).spec()), torch.Generator()
    q, k, dout = (
        torch.randn(1, h, 32, d, dtype=torch.float64, generator=generator) for h, d in ((2, 8), (1, 8), (2, 32))
    )
    ours, exact = ([t.clone().requires_grad_() for t in (q, k, torch.eye(32).double()[None, None])] for _ in range(2))
    outs = []
    for seed in (1, 0, 0):
        torch.manual_seed(seed)
        local = runtime.attention(plan, *(runtime.shard(plan, t, 2) for t in ours), dropout=0.25)
        outs.append(runtime.gather(plan, local.detach(), 2))
    local.backward(runtime.shard(plan, dout, 2))
    weights = dense_attention(*exact[:2], exact[2].detach(), dense_mask(((32,),), 32))
    expected = (weights * (outs[-1] != 0) / 0.75) @ exact[2]
    expected.backward(dout)
    for tensor in ours:
        dist.all_reduce(tensor.grad)
    pairs = [(outs[-1], expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]
    return {
        "errors": [float((a - b).detach().abs().max()) for a, b in pairs],
        "kept": float((outs[-1] != 0).sum() / (weights != 0).sum()),
        "equal": [torch.equal(outs[1], outs[2]), torch.equal(outs[0], outs[1]), torch.equal(*(outs[0][0] != 0))],
    }


@pytest.mark.parametrize("blocks", ["pointers", swept("five products")])
def test_dropout_is_the_same_in_backward_and_follows_the_seed(ranks, blocks):
    for result in Interpreted(ranks(2), blocks=blocks).run(dropout_errors):
        assert max(result["errors"]) < 1e-9
        assert result["kept"] == pytest.approx(0.75, abs=0.04)
        assert result["equal"] == [True, False, False]
