"""Each op rule gives what one device does, for random placements, strides and empty ranks, in backward too."""

import pytest
import torch
import torch.nn.functional as F

from runtime.sharded_tensor.boundary import distribute, to_whole
from runtime.sharded_tensor.context import ShardContext
from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placements
from runtime.sharded_tensor.registry import LINEAR_RULES, RULES
from runtime.sharded_tensor.tensor import partial_mean
from tests.support.shards import OneDeviceError, assert_as_on_one_device, rules_that_ran, world
from tests.support.sweeps import more_when_slow

aten = torch.ops.aten
ROWS, TOKENS, WIDTH = 2, 7, 4
ORDER, REPEATS = torch.tensor([3, 0, 6, 2, 5, 1, 4]), torch.tensor([1, 5, 5, -1])


def written(change):
    def case(x, y, w, ids):
        change(x, y, w, ids)
        return x

    return case


def grouped(x, y, w, ids):
    ends = torch.tensor([3, 3, 14], dtype=torch.int32)
    return aten._grouped_mm(x.flatten(0, 1).float().contiguous(), torch.stack([w, w.sin(), w.cos()]).float(), ends)


def flat(x):
    return x.flatten(0, 1)


# Each takes x and y of [rows, tokens, width], a weight of [width, width], and ids of [rows, tokens] below the width.
# None of these looks across tokens, so none may communicate in forward while x is split along them.
LOCAL = {
    "arithmetic": lambda x, y, w, ids: (x * y - w[0]).tanh() / (2 + x.sin()) + x.float().double().round(),
    "selections": lambda x, y, w, ids: torch.where(x > 0, y, x).masked_fill(y > 1, 3) + x.detach().floor_divide(0.3),
    "activations": lambda x, y, w, ids: [
        f(x) for f in (F.softplus, F.elu, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.mish, F.gelu, F.glu)
    ],
    "complex": lambda x, y, w, ids: torch.view_as_real(torch.polar(x.abs(), y).conj() * torch.complex(x, y)),
    "likes": lambda x, y, w, ids: [
        x + torch.zeros_like(x) + torch.ones_like(x) * torch.full_like(x, 2) + torch.empty_like(x).fill_(3),
        x + x.new_zeros(x.shape) + x.new_ones(x.shape) + x.new_full(x.shape, 2) + x.new_empty(x.shape).zero_(),
        x.new_empty_strided(x.shape, (28, 4, 1)).copy_(x),
    ],
    "facts": lambda x, y, w, ids: (x.is_same_size(y), x.is_pinned(), aten._neg_view(x).resolve_neg() + 0),
    "writes": written(lambda x, y, w, ids: (x.mul_(2).add_(y), x[..., 1].zero_(), x[:, 2:5, ::2].copy_(y[:, :3, 2:]))),
    "views": lambda x, y, w, ids: [
        x.transpose(0, 1)[..., None, 1:].expand(-1, -1, 3, -1).permute(3, 0, 1, 2)[0].reshape(TOKENS, -1),
        flat(x).t().t().reshape(ROWS, TOKENS, 2, 2).unsqueeze(0).squeeze(0),
        x[:, 2:6].contiguous().view(-1),
        x.unfold(2, 2, 1),
    ],
    "pieces": lambda x, y, w, ids: [*x.split(3, 2), *x.split([2, 5], 1), *x.unbind(0), *x.chunk(2, 1)],
    "unsafe pieces": lambda x, y, w, ids: [*x.unsafe_split(3, 2), *x.unsafe_split_with_sizes([2, 5], 1)],
    "joins": lambda x, y, w, ids: [torch.cat([x, y], 2), torch.cat([y, x, x], 1), torch.stack([x, y], 1)],
    "pads": lambda x, y, w, ids: [F.pad(x, (1, -1)), F.pad(x, (0, 0, 2, -3), value=4), x.repeat(2, 1, 3, 2)],
    "products": lambda x, y, w, ids: [F.linear(x, w, w[0]), flat(x) @ w, w @ x.mT, x.baddbmm(x, w.expand(2, -1, -1))],
    "grouped product": grouped,
    "convolution of one token": lambda x, y, w, ids: F.conv1d(x.mT, w[..., None], w[0]),
    "reductions": lambda x, y, w, ids: [
        *(f(x, 2) for f in (torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax, torch.argmin, torch.prod)),
        *(f(x, 2) for f in (torch.var, torch.var_mean, torch.std, torch.logsumexp, torch.max, torch.min)),
        *((x > 0).any(0), (x > 0).all(2), torch.linalg.vector_norm(x, dim=2)),
    ],
    "along the width": lambda x, y, w, ids: [
        *(f(x, 2) for f in (torch.cumsum, torch.softmax, torch.log_softmax, torch.sort, aten._safe_softmax)),
        *(x.topk(2), x.flip(2), x.roll(1, 2), x.detach().cumprod(2)),
        *(x.unflatten(2, (2, 2)).tril(), x.unflatten(2, (2, 2)).triu()),
    ],
    "gather and scatter": lambda x, y, w, ids: [
        x.gather(2, ids[..., None]),
        x.scatter(2, ids[..., None], y[..., :1]),
        x.scatter_add(2, ids[..., None], y[..., :1]),
        x.scatter_reduce(2, ids[..., None], y[..., :1], "sum"),
    ],
    "norms": lambda x, y, w, ids: [F.layer_norm(x, [WIDTH], w[0], w[1]), F.rms_norm(x, [WIDTH], w[2])],
    "picks": lambda x, y, w, ids: [x[:, ORDER], x.index_select(1, ORDER[:3]), x[..., REPEATS % 4], flat(x)[REPEATS]],
    "no dropout": lambda x, y, w, ids: aten.native_dropout(x, 0.0, True)[0],
}
OTHERS = {
    "sums": lambda x, y, w, ids: [x.sum(), x.mean(1), x.sum((0, 1), keepdim=True), ids.sum(1), x.mT @ y],
    "lookups": lambda x, y, w, ids: [F.embedding(ids, w, padding_idx=1), w[ids], x[y[..., 0] > 0]],
    "puts": lambda x, y, w, ids: [
        flat(x).index_put((REPEATS,), flat(y)[:4], accumulate=True),
        x.index_add(1, REPEATS % TOKENS, y[:, :4]),
        x.index_copy(1, ORDER, y),
        aten._index_put_impl_(x.clone(), [None, REPEATS], y[:, :4], True),
    ],
    "puts in place": written(lambda x, y, w, ids: x.__setitem__((slice(None), ORDER), y.sin())),
    "experts": lambda x, y, w, ids: torch.zeros(14, 4).double().index_add(0, flat(ids).argsort(stable=True), flat(x)),
    "losses": lambda x, y, w, ids: [
        F.cross_entropy(flat(x), flat(ids), w[0].detach().abs(), ignore_index=1),
        F.cross_entropy(flat(x), flat(ids), reduction="none"),
        F.cross_entropy(x.mT, ids, reduction="sum"),
    ],
    "weights": lambda x, y, w, ids: [
        x @ (torch.cat([w, -w])[2:6] * 2 / 3).float().double() + x @ w + x * w.sum(0) + x * w[1].expand(4, 4).sum(0),
        x @ torch.cat([*w.split(2)])
        + x @ torch.stack([*w.unbind(0)])
        + x @ w.t().reshape(16).view(4, 4)
        + x * w[0, :1].expand(4),
    ],
    "lazy views": lambda x, y, w, ids: [x[:, 3], x[:, ::2], x.diagonal(0, 1, 2), x.unbind(1)[2], x.reshape(4, -1)],
    "writes through lazy views": written(lambda x, y, w, ids: (x[:, 3].mul_(2), x[:, ::3].copy_(y[:, :3]))),
    "a view that a write changes": lambda x, y, w, ids: (x[:, 1], x[:, :1], x.mul_(2)),
    "without a rule": lambda x, y, w, ids: [x.cumsum(1), x.flip(1), torch.fft.rfft(x, dim=1), x.equal(y)],
}
CASES = LOCAL | OTHERS
DRAWS = {
    "bernoulli": lambda x: x.bernoulli_(0.5),
    "uniform": lambda x: x.uniform_(),
    "normal": lambda x: x.normal_(0.5, 0.3),
    "exponential": lambda x: x.exponential_(2),
    "like": lambda x: torch.rand_like(x) + 0.1 * torch.randn_like(x) + torch.randint_like(x, 1),
    "dropout": lambda x: F.dropout(x + 0.5, 0.5),
}


def operands(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = (ROWS, TOKENS, WIDTH), (ROWS, TOKENS, WIDTH), (WIDTH, WIDTH)
    floats = [torch.randn(size, generator=generator, dtype=torch.float64).requires_grad_() for size in sizes]
    return [*floats, torch.randint(WIDTH, (ROWS, TOKENS), generator=generator)]


def tolerance(name):
    return 1e-5 if name in ("grouped product", "weights", "arithmetic") else 1e-9


def random_cases(seeds):
    with rules_that_ran() as names:
        mean = partial_mean(ShardContext(Monitor(world())), torch.tensor([float(world().index)]))
        assert mean.clone().add_(torch.ones(1)).item() == (world().size + 1) / 2
        for name, case in CASES.items():
            for seed in seeds:
                try:
                    assert_as_on_one_device(case, operands(seed), seed, tolerance=tolerance(name))
                    assert_as_on_one_device(case, operands(seed), seed, dim=1, tolerance=tolerance(name))
                except Exception as error:
                    raise AssertionError(f"{name}, seed {seed}") from error
        for name, draw in DRAWS.items():
            group = world()
            torch.manual_seed(group.index)
            x = distribute(ShardContext(Monitor(group)), torch.zeros(2000, 2), 0, Placements(group, "text").even(2000))
            assert abs(to_whole(draw(x)).mean() - 0.5) < 0.05, name
    return names


# The CPU has no kernel for these, or reaches them only through others. They share the code of rules that ran.
NOT_ON_THE_CPU = {"_fused_rms_norm", "_fused_rms_norm_backward", "_pin_memory", "<random>"}


@pytest.mark.sweep
def test_every_rule_matches_one_device(ranks):
    names = ranks(3).run(random_cases, range(3))[0]
    assert {*RULES, *(f"linear {name}" for name in LINEAR_RULES)} - names <= NOT_ON_THE_CPU


@pytest.mark.sweep
@more_when_slow("seeds", range(3, 7), range(7, 20))
def test_every_rule_on_more_placements(ranks, seeds):
    ranks(2).run(random_cases, seeds)


def forward_traffic():
    found = {}
    for name, case in LOCAL.items():
        with torch.no_grad():
            monitor = assert_as_on_one_device(case, operands(0), 0, dim=1, tolerance=tolerance(name))
        found |= {name: list(map(str, monitor.traffic))} if monitor.traffic else {}
    return found


def test_ops_on_each_token_alone_send_nothing(ranks):
    assert ranks(3).run(forward_traffic) == [{}] * 3


def torch_samples(part, parts, samples):
    """The failures, and the number of samples in which some rule ran."""
    from torch.testing._internal.common_methods_invocations import op_db

    failures, count = [], 0
    for index, op in enumerate(op_db):
        is_random = op.op is not None and "wrapper_set_seed" in getattr(
            getattr(op.op, "__code__", None), "co_names", ()
        )
        is_undefined = "empty" in op.name or any(word in op.name for word in NOT_COMPARABLE)
        if index % parts != part or is_random or is_undefined or torch.float64 not in op.supported_dtypes("cpu"):
            continue
        torch.manual_seed(index)
        found = list(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd))
        for seed, sample in list(enumerate(found))[:: max(len(found) // samples, 1)]:
            if any(getattr(x, "dtype", None) == torch.float32 for x in sample.kwargs.values()):
                continue  # Its sums are rounded more than the tolerance allows.

            def call(first, args, kwargs, op=op, sample=sample):
                return sample.output_process_fn_grad(op(first, *args, **kwargs))

            with rules_that_ran() as names:
                try:
                    assert_as_on_one_device(call, [sample.input, sample.args, sample.kwargs], seed, tolerance=1e-7)
                except OneDeviceError:
                    continue
                except Exception as error:
                    if op.name not in KNOWN_GAPS or KNOWN_GAPS[op.name] not in str(error):
                        failures.append(f"{op.name} {op.variant_test_name} {seed}: {error!r}"[:300])
            count += bool(names)
    return failures, count


# Their results depend on memory beyond the tensor, change its shape in place, or are not dense tensors.
NOT_COMPARABLE = ("as_strided", "resize", "sparse", "jiterator")
KNOWN_GAPS = {
    # torch's own code for them reshapes in place, which a shard refuses.
    **dict.fromkeys(
        ("stft", "quantile", "nanquantile", "native_group_norm", "nn.functional.linear_cross_entropy"),
        "changes the shape of a shard in place",
    ),
    # Where the result does not depend on an operand, a shard gets a gradient of zeros and a plain tensor none.
    **dict.fromkeys(("ormqr", "linalg.householder_product", "masked.norm"), "None mismatch"),
}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_torchs_own_op_samples_match_one_device(ranks, part):
    failures, count = ranks(3).run(torch_samples, part, 4, 6)[0]
    assert not failures, "\n".join(failures)
    assert count > 400
