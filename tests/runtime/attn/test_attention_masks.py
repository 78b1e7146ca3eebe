"""Biases, general masks and packed tensors: their numbers, their kernels, and what they cost."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import runtime
from tests.support.attention_cases import RelativeBias
from tests.support.grids import LAYOUTS, STRATEGIES
from tests.support.oracle import dense_mask
from tests.support.sharded_calls import compare, plan_for
from tests.support.spies import computed_pairs, sent_bytes


def packed(strategy, layout, bound):
    cu_seqlens = torch.tensor([0, 9, 9, 10, 23], dtype=torch.int32)
    plan = plan_for(strategy, 23, layout=layout).bind({"text": {"cu_seqlens": cu_seqlens} if bound else 23})

    def attend(*operands):
        flat = (x[0].transpose(0, 1) for x in operands)
        return runtime.attention(plan, *flat, order="thd", cu_seqlens=cu_seqlens).transpose(0, 1)[None]

    with computed_pairs() as pairs:
        compare(plan, attend, dense_mask([[9, 1, 13]], 23))
    return sum(pairs)


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_packed_tensors_with_cu_seqlens(ranks, strategy, layout, bound):
    pairs = ranks(4).run(packed, strategy, layout, bound)
    assert max(pairs) < sum(pairs) == 4 * (45 + 1 + 91)


class Alibi(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slopes", 2.0 ** -torch.arange(1, 5, dtype=torch.float64))

    def forward(self, queries, keys):
        return self.slopes[:, None, None] * (keys - queries[:, None])


def fixed_bias(strategy, kind):
    plan, positions = plan_for(strategy, 23), torch.arange(23)
    dense = Alibi()(positions, positions)[None]
    if kind == "mask bias":
        # Query 7 sees no key at all, and the later ones see none of the first rank's early keys.
        hidden = (torch.rand(23, 23) < 0.3) | (positions[:, None] == 7) | ((positions[:, None] > 9) & (positions < 3))
        dense = torch.zeros(23, 23, dtype=torch.float64).masked_fill(hidden, -torch.inf)
    bias = Alibi() if kind == "alibi module" else dense
    compare(plan, lambda *qkv: runtime.attention(plan, *qkv, bias=bias), dense_mask([[23]], 23), bias=dense)
    return list(runtime.kernels_used(plan)["decoder"])


@pytest.mark.parametrize("kind", ["alibi", "alibi module", "mask bias"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_alibi_and_a_mask_bias_run_on_the_fused_kernel(ranks, strategy, kind):
    assert ranks(4).run(fixed_bias, strategy, kind) == [["cpu"]] * 4


def sparse(strategy, kernel):
    """Each rank's 16 queries see its own keys, and the last rank's also the first 4. Queries 20 to 24 see none."""
    visible = torch.block_diag(*torch.rand(4, 16, 16) < 0.7)
    visible[48:, :4], visible[20:25] = True, False
    plan = plan_for(strategy, 64, layout="contiguous", mask="general", topology={"kernel": kernel})
    plan = plan.bind({}, masks={"decoder": visible})
    counts = []

    def attend(*operands):
        with computed_pairs() as pairs, sent_bytes() as sent:
            out = runtime.attention(plan, *operands)
        counts.extend([sum(pairs), sum(sent)])
        return out

    assert not any(x[:, :, 20:25].any() for x in compare(plan, attend, visible))
    return counts


@pytest.mark.parametrize("kernel", ["cpu", "blockwise"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_empty_blocks_are_not_computed_and_a_query_without_keys_gives_0(ranks, strategy, kernel):
    assert sum(pairs for pairs, _ in ranks(4).run(sparse, strategy, kernel)) == 4 * (4 * 16 * 16 + 16 * 4 - 4 * 16)


def test_a_ring_sends_only_the_keys_of_blocks_that_are_not_empty(ranks):
    four_keys_and_values = 4 * 2 * (8 + 8) * 8
    sent = [sent for _, sent in ranks(4).run(sparse, "ring", "cpu")]
    assert sent[0] == four_keys_and_values
    assert sum(sent) <= 3 * four_keys_and_values


def text_and_image(strategy, layout, planned):
    """Of 6 text tokens the last 4 are masked, and 10 image tokens follow."""
    keys = torch.tensor([[True] * 2 + [False] * 4 + [True] * 10])
    plan = plan_for(strategy, 16, layout=layout, mask="full").bind({}, masks={"decoder": keys} if planned else None)
    compare(plan, lambda *qkv: runtime.attention(plan, *qkv, mask=None if planned else keys), keys.expand(16, 16))


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_mask_is_in_the_order_of_the_whole_sequence(ranks, strategy, layout, planned):
    ranks(2).run(text_and_image, strategy, layout, planned)


class LargestAllocation(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


def largest_allocation(feature, length):
    plan = plan_for("ring", length, layout="contiguous", mask="full", heads=4, kv_heads=1, head_dim=2, value_dim=2)
    options = {"softcap": {"softcap": 2.0}, "learned": {"bias": RelativeBias(4, None)}, "alibi": {"bias": Alibi()}}
    operands = [torch.randn(1, heads, length // 2, 2, requires_grad=True) for heads in (4, 1, 1)]
    saved = []
    with (
        LargestAllocation() as mode,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x),
    ):
        out = runtime.attention(plan, *operands, **options[feature])
    with mode:
        out.sum().backward()
    return mode.largest, sum(saved)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("feature", "length"), [("softcap", 2048), ("learned", 2048), pytest.param("alibi", 4096, marks=pytest.mark.slow)]
)
def test_the_fallback_and_a_bias_module_keep_memory_linear(ranks, feature, length):
    short, long = (ranks(2).run(largest_allocation, feature, tokens)[0] for tokens in (length, 2 * length))
    assert long[0] == short[0]
    assert long[1] <= 2 * short[1]


def reported_kernels(kernel):
    plan = plan_for("ring", 16, topology={"kernel": kernel})
    seen = [runtime.kernels_used(plan)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length, softcap in ((16, None), (16, 2.0), (16, 3.0), (24, 2.0)):
            operands = [torch.randn(1, heads, length // 2, 8) for heads in (4, 2, 2)]
            runtime.attention(plan.bind({"text": length}), *operands, softcap=softcap)
            seen.append(runtime.kernels_used(plan))
    return seen, [str(warning.message) for warning in caught]


def test_the_user_sees_which_kernel_ran_and_is_warned_once_of_the_fallback(ranks):
    for seen, [warning] in ranks(2).run(reported_kernels, "auto"):
        assert [list(used.get("decoder", ())) for used in seen[:3]] == [[], ["cpu"], ["cpu", "blockwise"]]
        assert "it has no softcap" in seen[-1]["decoder"]["blockwise"]
        assert "attention.decoder runs on the slower blockwise kernel" in warning
        assert "softcap" in warning


def test_a_fallback_that_the_spec_asks_for_gives_no_warning(ranks):
    for seen, caught in ranks(2).run(reported_kernels, "blockwise"):
        assert (seen[-1], caught) == ({"decoder": {"blockwise": "topology.kernel asks for it"}}, [])
