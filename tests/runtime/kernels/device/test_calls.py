"""How many calls the back ends make, and that torch's real CUDA ops accept them."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import planner
import runtime
from planner.ir.steps import Attend
from planner.plan import compiled_of
from planner.spec.resolve import Heads
from runtime import kernels as registry
from runtime.attn.rank_schedule import RankSchedule
from runtime.kernels.base import Tile
from runtime.kernels.device import cuda_efficient
from runtime.kernels.device.windows import grouped, joined, sorted_out
from tests.support.attention_cases import Case, check
from tests.support.vendors import standing_in
from tests.support.vendors.kernels import each_kernel, each_vendor, on

TINY = {"heads": 1, "kv_heads": 1}


def documents(count):
    return tuple(1 + 5 * n % 6 for n in range(count))


def tiles_of_rounds(case, rank):
    program = RankSchedule(compiled_of(planner.compile(case.spec())), "decoder", Heads(1, 1, 8, 8), rank)
    counts = [len(program.tiles(step)) for step in program.schedule.rounds if isinstance(step, Attend)]
    return [count for count in counts if count]


@each_kernel
@pytest.mark.parametrize(
    ("strategy", "layout", "count"),
    [("ring", "per_document", 500), ("ring", "contiguous", 100), ("allgather", "zigzag", 60)],
)
def test_a_round_is_one_call_however_many_documents(ranks, kernel, strategy, layout, count):
    case = Case(2, strategy, layout, rows=(documents(count),), **TINY)
    for rank, result in enumerate(check(on(ranks(2), kernel), case)):
        rounds = tiles_of_rounds(case, rank)
        assert sum(rounds) >= count / 3
        assert len(result["calls"]) == 2 * len(rounds)


each_kernel_with_any_window = pytest.mark.parametrize(
    "kernel", [pytest.param("cuda-flash", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]
)


@each_kernel_with_any_window
def test_the_tiles_of_a_zigzag_round_are_joined_into_one_call(ranks, kernel):
    case = Case(4, rows=((32,), (32,)), **TINY)
    assert max(tiles_of_rounds(case, 1)) > 1
    for rank, result in enumerate(check(on(ranks(4), kernel), case)):
        assert len(result["calls"]) == 2 * len(tiles_of_rounds(case, rank))


@each_kernel_with_any_window
def test_a_window_takes_at_most_three_calls_a_round(ranks, kernel):
    case = Case(3, layout="per_document", rows=(tuple(range(5, 30)),), window=7, **TINY)
    for rank, result in enumerate(check(on(ranks(3), kernel), case)):
        rounds = tiles_of_rounds(case, rank)
        assert len(result["calls"]) <= 2 * 3 * len(rounds) < sum(rounds)


@pytest.mark.npu
def test_an_npu_call_holds_at_most_a_thousand_sequences():
    plan = planner.compile(Case(cp=1, rows=((1,) * 1001,), **TINY).spec())
    q, k, v = torch.randn(3, 1, 1, 1001, 8)
    with standing_in("npu") as calls:
        torch.testing.assert_close(runtime.attention(plan, q, k, v), v)
    assert len(calls) == 2


@pytest.mark.cuda
def test_one_long_document_does_not_pad_the_short_ones():
    plan = planner.compile(Case(cp=1, rows=((1,) * 150 + (900,) + (1,) * 150,), **TINY).spec())
    q, k, v = torch.randn(3, 1, 1, 1200, 8)
    expected = runtime.attention(
        planner.compile(Case(cp=1, rows=((1,) * 150 + (900,) + (1,) * 150,), **TINY).spec()), q, k, v
    )
    with standing_in("cuda") as calls:
        torch.testing.assert_close(runtime.attention(plan, q, k, v), expected)
    assert calls == [("efficient", "varlen")] * 2


@each_vendor
def test_an_output_may_be_changed_in_place_without_gradients(vendor):
    plan = planner.compile(Case(cp=1, rows=((7, 9),), **TINY).spec())
    q, k, v = torch.randn(3, 1, 1, 16, 8, dtype=torch.float16)
    before = v.clone()
    with standing_in(vendor):
        runtime.attention(plan, q.requires_grad_(), k, v).zero_()
    assert torch.equal(v, before)


def pairs(tile, min_offset=None, max_offset=None):
    min_offset, max_offset = (
        tile.min_offset if min_offset is None else min_offset,
        tile.max_offset if max_offset is None else max_offset,
    )
    return [
        (q, k) for q in range(tile.q0, tile.q1) for k in range(tile.k0, tile.k1) if min_offset <= q - k <= max_offset
    ]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    *[st.sets(st.integers(1, 19), max_size=5)] * 2, st.integers(-20, 5), st.integers(0, 30), st.randoms(), st.booleans()
)
def test_grouped_windows_show_each_pair_of_the_tiles_once(q_cuts, k_cuts, min_offset, width, random, efficient):
    band = Tile(0, 20, 0, 20, min_offset, min_offset + width, 0, 0, 0, 0)
    spans = [list(zip([0, *sorted(cuts)], [*sorted(cuts), 20], strict=True)) for cuts in (q_cuts, k_cuts)]
    tiles = [tile for q in spans[0] for k in spans[1] for tile in band.within(*q, *k) if random.random() < 0.8]
    takes = cuda_efficient._takes if efficient else lambda window, tile: True
    taken, refused = sorted_out(joined(tiles), takes)
    groups, shown = grouped(taken, takes), [pair for tile in refused for pair in pairs(tile)]
    assert all(takes(window, tile) for window, group in groups.items() for tile in group)
    for (left, right), group in groups.items():
        for tile in group:
            corner = tile.q1 - tile.k1
            own = pairs(tile, -99 if right is None else corner - right, 99 if left is None else corner + left)
            assert {q for q, _ in own} == set(range(tile.q0, tile.q1))
            shown += own
    assert sorted(shown) == sorted(pair for tile in tiles for pair in pairs(tile))
    assert len(groups) <= 4


class AttentionOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.operands = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "attention" in op.__name__:
            self.names.append(op.__name__)
            self.operands.append(args)
        if op is torch.ops.aten._efficient_attention_backward.default:
            # The call has passed the real schema by now. torch's meta kernel lacks two arguments of that schema.
            return tuple(torch.empty_like(args[1] if tensor is None else tensor) for tensor in args[1:5])
        return op(*args, **kwargs or {})


@contextmanager
def on_the_meta_device():
    with (
        patch.dict(registry._FUSED, {"meta": registry._FUSED["cuda"]}),
        patch("torch.cuda.get_device_capability", lambda device: (9, 0)),
        patch("torch.is_autocast_enabled", lambda device: False),
        patch("torch.autocast", lambda device, enabled: torch.no_grad()),
        AttentionOps() as ops,
    ):
        yield ops


@pytest.mark.cuda
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("rows", [((40,), (40,)), ((9, 1, 30), (33, 7))])
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True)])
def test_each_cuda_call_binds_to_the_real_op(dtype, bias, rows, window, dropout):
    plan = planner.compile(Case(cp=1, rows=rows, window=window, value_dim=12).spec())
    shapes = [(2, 4, 40, 8), (2, 2, 40, 8), (2, 2, 40, 12), *[(40, 40)] * bias]
    inputs = [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes]
    with on_the_meta_device() as ops:
        out = runtime.attention(plan, *inputs[:3], bias=inputs[3] if bias else None, dropout=dropout)
        gradients = torch.autograd.grad(out.sum(), inputs)
    family = "flash" if dtype == torch.bfloat16 and not bias else "efficient"
    assert set(ops.names) == {f"_{family}_attention_{way}.default" for way in ("forward", "backward")}
    assert [tuple(gradient.shape) for gradient in gradients] == shapes


@pytest.mark.cuda
def test_an_efficient_call_draws_fewer_dropout_numbers_than_32_bits_count():
    plan = planner.compile(Case(cp=1, rows=((16384,),) * 2, heads=32, kv_heads=32, mask="full").spec())
    with on_the_meta_device() as ops:
        runtime.attention(plan, *torch.empty(3, 2, 32, 16384, 8, device="meta"), dropout=0.1)
    draws = [q.shape[:3].numel() * k.shape[1] for q, k, *_ in ops.operands]
    assert max(draws) < 2**31
    assert sum(draws) == 2 * 32 * 16384**2
