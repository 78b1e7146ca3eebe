"""The fast paths of the two kernels on a CPU."""

from dataclasses import replace
from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

import planner
import runtime
from runtime.kernels.base import Tile
from runtime.kernels.cpu import kernel as cpu
from runtime.kernels.cpu import tiling
from runtime.kernels.cpu.band_masks import BandMasks
from runtime.kernels.cpu.tiling import runs
from tests.support.attention_cases import Case, check, differences
from tests.support.oracle import dense_attention

SIDES = st.sampled_from([1, 7, 64, 100, 129, 701])
LONG = Case(rows=((1300, 5, 1, 90, 2),), heads=2, kv_heads=1, head_dim=4, value_dim=4, layout="contiguous")


def errors_when(case, widened):
    with patch.object(cpu, "widens_below", lambda dtype: widened):
        return differences(case)["errors"]


@pytest.mark.parametrize("widened", [0, 257, torch.inf])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 1.6e-1), ("float16", 2e-2)])
def test_narrow_dtypes_are_right_with_or_without_float32_copies(ranks, dtype, tolerance, widened):
    for errors in ranks(2).run(errors_when, replace(LONG, dtype=dtype, value_dim=6), widened):
        assert max(errors.values()) <= tolerance


def bfloat16_errors(tokens):
    """Of dq, dk and dv, relative to their norms, with no float32 copies."""
    plan = planner.compile(Case(cp=1, rows=((tokens,),), heads=1, kv_heads=1, mask="full").spec())
    *operands, dout = torch.randn(4, 1, 1, tokens, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    half, exact = ([each.to(dtype).requires_grad_() for each in operands] for dtype in (torch.bfloat16, torch.float64))
    with patch.object(cpu, "widens_below", lambda dtype: 0):
        found = torch.autograd.grad(runtime.attention(plan, *half), half, dout)
    expected = torch.autograd.grad(F.scaled_dot_product_attention(*exact), exact, dout.double())
    return np.array([float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)])


@pytest.mark.sweep
def test_the_error_of_bfloat16_gradients_does_not_grow_with_the_length():
    assert (bfloat16_errors(12288) / bfloat16_errors(4096)).max() < 1.1


@pytest.mark.parametrize("softcap", [2.0, 64.0, 1e6])
def test_a_softcap_of_any_size_keeps_float32_accuracy(ranks, softcap):
    check(ranks(2), Case(rows=((200,),), softcap=softcap, dtype="float32"), tolerance=2e-5)


def test_a_large_dense_bias_gets_its_gradient(ranks):
    check(ranks(2), replace(LONG, heads=4, bias="dense", dtype="float32"), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:attention.decoder runs on the slower")
@pytest.mark.parametrize("learned", [False, True])
def test_a_bias_may_be_nan_where_the_mask_hides_it(learned):
    case = Case(cp=1, rows=((300,),), window=150)
    q, k, v = (torch.randn(1, heads, 300, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    bias = torch.randn(300, 300, dtype=torch.float64).masked_fill(~case.visible()[0, 0], torch.nan)
    out = runtime.attention(planner.compile(case.spec()), q, k, v, bias=bias.requires_grad_(learned))
    expected = dense_attention(q, k, v, case.visible(), bias=bias)
    leaves = (q, k, v, bias)[: 3 + learned]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (out, expected)))


@st.composite
def disjoint_tiles(draw):
    """Bands in the cells of a grid, some of which are large."""
    q_edges, k_edges = (np.cumsum([0, *draw(st.lists(SIDES, min_size=1, max_size=4))]).tolist() for _ in range(2))
    tiles = []
    for (q0, q1), (k0, k1) in product(pairwise(q_edges), pairwise(k_edges)):
        min_offset, max_offset = q0 - k1, q1 - k0
        if draw(st.booleans()):
            min_offset = draw(st.integers(min_offset, max_offset))
            max_offset = draw(st.integers(min_offset, max_offset))
        tiles += Tile(q0, q1, k0, k1, min_offset, max_offset, draw(st.sampled_from([0, 0, 0, 1])), 0, 0, 0).within(
            q0, q1, k0, k1
        )
    return tiles


def times_covered(tiles):
    counts = np.zeros((2, 2900, 2900), dtype=np.int8)
    for tile in tiles:
        distance = np.arange(tile.q0, tile.q1)[:, None] - np.arange(tile.k0, tile.k1)
        counts[tile.row, tile.q0 : tile.q1, tile.k0 : tile.k1] += (tile.min_offset <= distance) & (
            distance <= tile.max_offset
        )
    return counts


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(disjoint_tiles(), st.booleans(), st.booleans(), st.sampled_from([0, 300, torch.inf]))
def test_the_calls_of_the_fused_kernel_hold_each_pair_once(tiles, dense, half, below):
    with patch.object(tiling, "_HALF_BLOCK", (200, 592)):
        pieces = [piece for run in runs(tiles, dense=dense, half=half, widens_below=below) for piece in run.pieces]
    assert np.array_equal(times_covered(tile for piece in pieces for tile in piece), times_covered(tiles))
    assert all(tile.is_rectangle and tile[:2] == piece[0][:2] for piece in pieces if piece[1:] for tile in piece)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(disjoint_tiles(), st.booleans(), st.sampled_from([0, torch.inf]))
def test_the_mask_of_each_strip_shows_its_band(tiles, half, below):
    masks = BandMasks(torch.float64)
    pieces = [piece for run in runs(tiles, dense=False, half=half, widens_below=below) for piece in run.pieces]
    for strip in (piece[0] for piece in pieces if not piece[0].is_rectangle):
        distance = torch.arange(strip.q0, strip.q1)[:, None] - torch.arange(strip.k0, strip.k1)
        expected = ((strip.min_offset <= distance) & (distance <= strip.max_offset)).double().log()
        assert torch.equal(masks.of(strip), expected)


@pytest.mark.parametrize("window", [1, 2, 63, 64, 65, 511, 512, 560, 574, 575, 590, 640, 655, 700])
def test_a_window_is_right_on_each_side_of_the_widest_strip(ranks, window):
    check(ranks(2), replace(LONG, window=window))


def test_a_row_of_a_block_sparse_mask_is_one_call():
    case, index = Case(cp=1, rows=((2048,),), mask="general"), torch.arange(2048) // 128
    visible = (index[:, None] - index) % 5 == 0
    plan = planner.compile(case.spec()).bind({}, masks={"decoder": visible})
    q, k, v = (torch.randn(1, heads, 2048, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    with profile() as trace:
        out = runtime.attention(plan, q, k, v)
    assert sum(event.name.endswith("flash_attention_for_cpu") for event in trace.events()) == 16
    expected = dense_attention(q, k, v, visible)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), (q, k, v)) for each in (out, expected)))


@pytest.mark.parametrize("window", [129, 511, 577, 700, 1024, 1357, 1968])
def test_a_window_of_any_width_puts_each_query_in_one_call_with_few_hidden_keys(window):
    (tile,) = Tile(0, 4099, 0, 4099, 0, window - 1, 0, 0, 0, 0).within(0, 4099, 0, 4099)
    for half, below in [(False, 0), (True, 0), (True, torch.inf)]:
        calls = [piece[0] for run in runs([tile], dense=False, half=half, widens_below=below) for piece in run.pieces]
        assert sum(call.q1 - call.q0 for call in calls) == 4099
        assert max(call.k1 - call.k0 for call in calls) < window + tiling.STRIP + tiling.VECTOR


@pytest.mark.parametrize("window", [1968, 1969, 2103])
def test_a_window_is_right_on_each_side_of_the_widest_that_goes_in_strips(ranks, window):
    check(ranks(2), replace(LONG, rows=((2301,),), heads=1, window=window, strategy="ulysses"))
