"""`shard`, `gather`, `positions`, `cross_entropy` and `mesh`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import planner
import runtime
from tests.support.plans import small_spec


def bound(length, cp=None, **spec):
    cp = cp or dist.get_world_size()
    return planner.compile(small_spec(cp, layout="zigzag") | spec).bind({"text": length})


def round_trip(length):
    plan = bound(length)
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.bool):
        for shape, dim in (((length,), 0), ((2, length, 3), 1), ((3, 2, length), -1), ((0, length), 1)):
            whole = (torch.randn(shape[::-1]) * 9).to(dtype).permute(*range(len(shape))[::-1])
            local = runtime.shard(plan, whole, dim)
            assert torch.equal(local, whole.index_select(dim, runtime.positions(plan)))
            assert torch.equal(runtime.gather(plan, local, dim), whole)
    return runtime.positions(plan).tolist()


def test_gather_undoes_shard_for_any_dim_and_dtype(ranks):
    assert ranks(3).run(round_trip, 13) == [[0, 1, 2, 11, 12], [3, 4, 9, 10], [5, 6, 7, 8]]
    assert ranks(3).run(round_trip, 2) == [[0], [1], []]


def adjoints():
    plan, rank = bound(7), dist.get_rank()
    whole = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    pulls = torch.randn(3, 2, 7, dtype=torch.float64)
    runtime.gather(plan, runtime.shard(plan, whole, 1), 1).backward(pulls[rank])
    own = torch.isin(torch.arange(7), runtime.positions(plan))
    torch.testing.assert_close(whole.grad, pulls.sum(0) * own, rtol=0, atol=1e-12)


def test_backward_of_gather_sums_over_ranks_and_of_shard_fills_with_zeros(ranks):
    ranks(3).run(adjoints)


def losses(projected, count):
    plan, replica = bound(601, cp=2), dist.get_rank() // 2
    hidden, weight = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 601, 6), (11, 6)))
    targets = torch.randint(11, (2, 601)).masked_fill(torch.rand(2, 601) < 0.1, -100)
    targets[0, :500] = -100
    ours, theirs = ([tensor.clone().requires_grad_() for tensor in (hidden, weight)] for _ in range(2))
    x, own = runtime.shard(plan, ours[0][replica], 0), runtime.shard(plan, targets[replica], 0)
    options = {"weight": ours[1]} if projected else {}
    loss = runtime.cross_entropy(plan, x if projected else x @ ours[1].T, own, num_items_in_batch=count, **options)
    expected = F.cross_entropy((theirs[0] @ theirs[1].T).flatten(0, 1), targets.flatten(), reduction="sum")
    expected = expected / (count or (targets != -100).sum())
    for value in (loss, expected):
        (3 * value).backward()
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-9)
    for got, want in zip(ours, theirs, strict=True):
        dist.all_reduce(got.grad)
        torch.testing.assert_close(got.grad / 4, want.grad, rtol=0, atol=1e-9)


@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize("count", [None, 2000, torch.tensor(2000)])
def test_cross_entropy_is_one_devices_over_dp_and_cp(ranks, projected, count):
    ranks(4).run(losses, projected, count)


def stray_target_on_one_rank():
    plan, targets = bound(8), torch.tensor([0, 1, 2, 5 if dist.get_rank() else 3])
    with pytest.raises(ValueError, match="1 targets are neither a class from 0 to 4"):
        runtime.cross_entropy(plan, torch.zeros(4, 5), targets)
    return runtime.cross_entropy(plan, torch.zeros(4, 5), targets.clamp(max=4)).item()


def test_a_bad_target_on_one_rank_raises_on_all_and_the_next_batch_works(ranks):
    assert ranks(2).run(stray_target_on_one_rank) == [pytest.approx(torch.tensor(5.0).log().item())] * 2


def mesh_of(topology):
    plan = planner.compile({"topology": topology})
    mesh, total = runtime.mesh(plan), torch.tensor(float(dist.get_rank()))
    dist.all_reduce(total, group=mesh["cp"].get_group())
    assert runtime.mesh(plan.bind({"text": 5})) is mesh
    return mesh.mesh_dim_names, mesh.mesh.tolist(), total.item()


def test_mesh_puts_tp_innermost_and_dp_outermost(ranks):
    names = ("dp", "cp", "tp")
    assert ranks(4).run(mesh_of, {"cp": 2}) == [(names, [[[0], [1]], [[2], [3]]], total) for total in (1, 1, 5, 5)]
    assert ranks(4).run(mesh_of, {"cp": 2, "tp": 2}) == [(names, [[[0, 1], [2, 3]]], total) for total in (2, 4, 2, 4)]
