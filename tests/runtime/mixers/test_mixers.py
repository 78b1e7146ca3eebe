"""Convolutions and recurrences on shards, against loops over single tokens that follow each token's predecessor."""

import random
from functools import partial
from importlib import import_module
from itertools import accumulate
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from planner.explain.export import as_json
from planner.plan import compiled_of
from planner.verify import verify
from runtime.mixers import rank_pieces
from runtime.mixers.mamba import selective_scan
from tests.support.spies import sent_bytes
from tests.support.sweeps import more_when_slow

HEADS, KEY, VALUE, WIDTH = 4, 3, 2, 4
STATE = {"heads": HEADS, "key_dim": KEY, "value_dim": VALUE}


def delta_step(state, q, k, v, g, beta):
    state = state * g.exp().view(*g.shape[: q.ndim - 1], -1, 1)
    state = state + k[..., None] * (beta[..., None] * (v - (k[..., None] * state).sum(-2)))[..., None, :]
    return state, (q[..., None] * state).sum(-2)


def mamba2_step(A, state, x, dt, B, C):
    B, C = (each.repeat_interleave(2, -2)[..., None, :] for each in (B, C))
    state = state * (dt * A).exp()[..., None, None] + (dt[..., None] * x)[..., None] * B
    return state, (state * C).sum(-1)


def mamba_step(A, state, x, dt, B, C, z):
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[..., None, :]
    return state, (state * C[..., None, :]).sum(-1) * F.silu(z)


def conv_step(weight, state, x):
    state = torch.cat([state[..., 1:], x[..., None]], -1)
    return state, (state * weight).sum(-1).tanh()


def looped(step, state, *tensors):
    outs = []
    for token in zip(*(x.unbind(1) for x in tensors), strict=True):
        state, out = step(state, *token)
        outs.append(out)
    return torch.stack(outs, 1), state


def delta_scan(q, k, v, *, g, beta, initial_state, output_final_state):
    start = v.new_zeros(len(v), HEADS, KEY, v.shape[3]) if initial_state is None else initial_state
    return looped(delta_step, start, q, k, v, g, beta)


def mamba2_loop(x, dt, A, B, C, *, return_final_states):
    return looped(partial(mamba2_step, A), x.new_zeros(len(x), HEADS, VALUE, KEY), x, dt, B, C)


def mamba_loop(x, dt, A, B, C, *, z, **unused):
    out, state = looped(partial(mamba_step, A), x.new_zeros(*x.shape[:2], KEY), *(t.mT for t in (x, dt, B, C, z)))
    return out.mT, state


def split_conv(plan, weight, x):
    def conv(x):
        return F.conv1d(F.pad(x, (WIDTH - 1, 0)), weight[:, None], groups=HEADS).tanh()

    return runtime.causal_conv(plan, conv, x.mT, width=WIDTH).mT


def split_mamba(plan, A, x, dt, B, C, z):
    return selective_scan(compiled_of(plan), "text", mamba_loop, x.mT, dt.mT, A, B.mT, C.mT, z=z.mT).mT


def problem(kind, normal, rows, length):
    """The spec's entry, the parameters, the tensors, a token's step with its first state, and the split layer."""

    def tokens(*shape):
        return normal(rows, length, *shape)

    def weak(*shape):
        return tokens(*shape).sigmoid() / 20

    if kind == "convolution":
        entry = {"conv_width": WIDTH, "conv_channels": HEADS}
        return entry, [normal(HEADS, WIDTH)], [tokens(HEADS)], conv_step, (HEADS, WIDTH), split_conv
    if kind in ("delta_rule", "kda"):
        g = -weak(HEADS, KEY) if kind == "kda" else -weak(HEADS)
        tensors = [
            tokens(HEADS, KEY),
            F.normalize(tokens(HEADS, KEY), dim=-1),
            tokens(HEADS, VALUE),
            g,
            4 * weak(HEADS),
        ]
        split = lambda plan, *tensors: runtime.delta_rule(plan, delta_scan, *tensors)[0]  # noqa: E731
        return STATE, [], tensors, delta_step, (HEADS, KEY, VALUE), split
    if kind == "mamba2":
        tensors = [tokens(HEADS, VALUE), weak(HEADS), tokens(2, KEY), tokens(2, KEY)]
        split = lambda plan, A, x, dt, B, C: runtime.mamba2_scan(plan, mamba2_loop, x, dt, A, B, C)  # noqa: E731
        return STATE, [-normal(HEADS).sigmoid()], tensors, mamba2_step, (HEADS, VALUE, KEY), split
    tensors = [tokens(HEADS), weak(HEADS), tokens(KEY), tokens(KEY), tokens(HEADS)]
    entry = {"heads": HEADS, "key_dim": KEY}
    return entry, [-normal(HEADS, KEY).sigmoid()], tensors, mamba_step, (HEADS, KEY), split_mamba


def random_rows(draw, length):
    """Documents of one or two tokens are shorter than the convolution."""
    rows = []
    for _ in range(draw.choice((1, 2))):
        ends = sorted({length, *(draw.choice((1, 2, 3, draw.randint(1, length))) for _ in range(draw.randint(0, 5)))})
        sizes = [stop - start for start, stop in zip([0, *ends], ends, strict=False) if stop <= length]
        rows.append((sizes, [draw.choice((-1, draw.randint(-1, index - 1))) for index in range(len(sizes))]))
    return rows * draw.choice((1, 2))


def differences(kind, seed, length=None, layout=None):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    length = length or draw.choice((3, 17, 40, 150))
    rows = random_rows(draw, length) if layout is None else [([length], [-1])]
    normal = partial(torch.randn, dtype=torch.float64, generator=generator)
    entry, parameters, tensors, step, state_shape, split = problem(kind, normal, len(rows), length)
    leaves = [x.requires_grad_() for x in (*parameters, *tensors)]
    layout = layout or draw.choice(("contiguous", "zigzag", "per_document", "balanced", "auto"))
    spec = {"topology": {"cp": dist.get_world_size()}, "dtype": "float64", "sequences": {"text": {"layout": layout}}}
    documents, parents = zip(*rows, strict=True)
    plan = planner.compile(spec | {"mixers": {"layer": entry | {"kind": kind}}})
    plan = plan.bind({"text": {"documents": documents, "parents": parents}})
    verify(compiled_of(plan))

    outs = []
    for row, (sizes, parents) in enumerate(rows):
        states = {-1: torch.zeros(1, *state_shape, dtype=torch.float64)}
        for index, (size, start) in enumerate(zip(sizes, accumulate(sizes, initial=0), strict=False)):
            own = (x[row : row + 1, start : start + size] for x in tensors)
            out, states[index] = looped(partial(step, *parameters), states[parents[index]], *own)
            outs.append(out[0])
    expected = torch.cat(outs).unflatten(0, (len(rows), length))
    dout = normal(expected.shape)
    wanted = (expected.detach(), *torch.autograd.grad(expected, leaves, dout))

    local = [*parameters, *(runtime.shard(plan, x, 1) for x in tensors)]
    with sent_bytes() as forward:
        out = checkpoint(split, plan, *local, use_reentrant=True) if seed % 4 == 3 else split(plan, *local)
    with sent_bytes() as backward:
        out.backward(runtime.shard(plan, dout, 1))
    found = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    for gradient in found:
        dist.all_reduce(gradient)
    pairs = zip((runtime.gather(plan, out.detach(), 1), *found), wanted, strict=True)
    stated = as_json(compiled_of(plan))["mixers"]["layer"]
    stated = [stated[key][dist.get_rank()] for key in ("sent_bytes", "backward_sent_bytes")]
    assert [sum(forward), sum(backward) - sum(forward) * (seed % 4 == 3)] == stated
    return max(float((ours - theirs).abs().max()) for ours, theirs in pairs), sum(forward), out.shape[1], length


KINDS = pytest.mark.parametrize("kind", ["convolution", "delta_rule", "kda", "mamba2", "mamba"])


def check(pool, kind, seeds):
    for seed in seeds:
        errors, _, tokens, lengths = zip(*pool.run(differences, kind, seed), strict=True)
        assert max(errors) < 1e-9, seed
        assert sum(tokens) == lengths[0]


@KINDS
def test_every_gradient_is_right_and_the_bytes_are_those_that_explain_states(ranks, kind):
    check(ranks(3), kind, range(6))


@KINDS
@pytest.mark.sweep
@pytest.mark.parametrize("cp", [2, 4])
@more_when_slow("count", 4, 14)
def test_more_packs_trees_and_layouts(ranks, kind, cp, count):
    check(ranks(cp), kind, range(100 * cp, 100 * cp + count))


def as_on_a_gpu(kind, seed):
    with patch.object(import_module("runtime.mixers.delta_rule"), "NARROW_SCANS", ("cpu",)):
        return differences(kind, seed)[0]


@pytest.mark.parametrize("kind", ["delta_rule", "kda"])
def test_so_are_they_where_the_values_and_the_identity_are_scanned_apart(ranks, kind):
    assert max(error for seed in range(3) for error in ranks(3).run(as_on_a_gpu, kind, seed)) < 1e-9


def with_nothing_passed(kind):
    fetch = rank_pieces.RankPieces.fetch
    with patch.object(rank_pieces.RankPieces, "fetch", lambda *arguments: fetch(*arguments) * 0):
        return differences(kind, 0, 40, "contiguous")[0]


@pytest.mark.parametrize("kind", ["convolution", "delta_rule", "mamba2"])
def test_these_problems_show_a_lost_state(ranks, kind):
    assert min(ranks(3).run(with_nothing_passed, kind)) > 0.01


@pytest.mark.parametrize("kind", ["convolution", "delta_rule", "mamba2"])
def test_the_traffic_does_not_grow_with_the_length(ranks, kind):
    short, long = ([sent for _, sent, *_ in ranks(3).run(differences, kind, 0, n, "zigzag")] for n in (30, 120))
    assert short == long
    assert max(short) > 0


def final_states():
    normal = partial(torch.randn, dtype=torch.float64)
    plan = planner.compile({"topology": {"cp": 3}, "sequences": {"text": {"layout": "zigzag", "length": 29}}})
    whole = problem("delta_rule", normal, 2, 29)[2]
    _, state = runtime.delta_rule(
        plan, delta_scan, *(runtime.shard(plan, x, 1) for x in whole), output_final_state=True
    )
    torch.testing.assert_close(state, looped(delta_step, torch.zeros(2, HEADS, KEY, VALUE), *whole)[1])
    return state.shape


def test_every_rank_gets_the_final_state(ranks):
    assert ranks(3).run(final_states) == [(2, HEADS, KEY, VALUE)] * 3


def refusals():
    plan, x = planner.compile({"topology": {"cp": 2}}).bind({"text": [4, 4]}), torch.zeros(1, 4, HEADS, KEY)
    calls = {
        "cannot take cu_seqlens": lambda: runtime.delta_rule(plan, None, x, x, x, x, x, cu_seqlens=[0, 4]),
        "no one final state": lambda: runtime.delta_rule(plan, None, x, x, x, x, x, output_final_state=True),
        "width is 0": lambda: runtime.causal_conv(plan, None, x, width=0),
        "has 3 tokens": lambda: runtime.causal_conv(plan, None, x[:, : 4 - dist.get_rank()], width=2, dim=1),
        "conv returned shape": lambda: runtime.causal_conv(plan, lambda x: x[:, 1:], x, width=2, dim=1),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    return len(calls)


def test_bad_arguments_are_refused_on_every_rank(ranks):
    assert ranks(2).run(refusals) == [5, 5]
