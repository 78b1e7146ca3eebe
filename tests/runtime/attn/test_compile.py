"""Attention inside `torch.compile`: one graph, for every batch, with the oracle's gradients."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from tests.support.attention_cases import Case
from tests.support.oracle import dense_attention, dense_mask

PACKS = [(24,), (5, 19), (1, 13, 10)]


def compiled_errors(strategy, backend, recompute):
    """The graphs that were compiled for three packs, and each pack's largest error."""
    torch.compiler.reset()
    graphs, errors, generator = [], [], torch.Generator().manual_seed(0)
    plan = planner.compile(Case(2, strategy, "contiguous", rows=(PACKS[0],)).spec())

    def counting(graph, inputs):
        graphs.append(graph)
        return (aot_eager if backend == "aot_eager" else torch._inductor.compile)(graph, inputs)

    def layer(plan, q, k, v, sinks):
        return runtime.attention(plan, q.sin(), k * 2, v, sinks=sinks).tanh()

    @torch.compile(fullgraph=True, backend=counting)
    def model(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=False) if recompute else layer(*arguments)

    for pack in PACKS:
        shapes = [(1, 4, 24, 8), (1, 2, 24, 8), (1, 2, 24, 8), (4,)]
        whole = [torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes]
        q, k, v, sinks = whole
        expected = dense_attention(q.sin(), k * 2, v, dense_mask((pack,), 24), sinks=sinks).tanh()
        wanted = torch.autograd.grad(expected.square().sum(), whole)
        bound = plan.bind({"text": list(pack)})
        out = model(bound, *(runtime.shard(bound, tensor, 2) for tensor in (q, k, v)), sinks)
        found = torch.autograd.grad(out.square().sum(), whole)
        for gradient in found:
            dist.all_reduce(gradient)
        pairs = [(runtime.gather(bound, out.detach(), 2), expected.detach()), *zip(found, wanted, strict=True)]
        errors.append(max(float((ours - theirs).abs().max()) for ours, theirs in pairs))
    return len(graphs), errors, out.shape[2]


@pytest.mark.parametrize(
    ("strategy", "backend", "recompute"),
    [
        ("ring", "aot_eager", False),
        pytest.param("ulysses", "aot_eager", True, marks=pytest.mark.sweep),
        pytest.param("direct", "inductor", True, marks=pytest.mark.slow),
    ],
)
def test_a_layer_is_one_graph_and_a_new_pack_does_not_compile_it_again(ranks, strategy, backend, recompute):
    for graphs, errors, tokens in ranks(2).run(compiled_errors, strategy, backend, recompute):
        assert (graphs, tokens) == (1, 12)
        assert max(errors) < 1e-9


def graphs_for_lengths():
    torch.compiler.reset()
    plan, graphs = planner.compile(Case(2, "direct", "balanced").spec()), []

    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs))
    def layer(plan, q, k):
        return runtime.attention(plan, q, k, k) * 2

    for length in (20, 33, 47, 64, 29):
        bound = plan.bind({"text": length})
        q, k = (torch.randn(1, heads, len(runtime.positions(bound)), 8, requires_grad=True) for heads in (4, 2))
        torch.testing.assert_close(layer(bound, q, k), runtime.attention(bound, q, k, k) * 2)
    return len(graphs)


@pytest.mark.sweep
def test_new_lengths_compile_once_more_as_for_any_op(ranks):
    assert ranks(2).run(graphs_for_lengths) == [2, 2]
