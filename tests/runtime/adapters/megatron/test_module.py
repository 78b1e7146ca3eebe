"""The module alone, called as Megatron and MindSpeed call it, against dense attention.

MindSpeed runs only on an NPU. So the cuts here are written from its source, and its config is a plain namespace.
"""

import sys
from functools import cache
from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import planner
import runtime
from tests.support.oracle import dense_attention
from tests.support.spies import computed_pairs

CP, LENGTH, ROWS, HEADS, KV_HEADS, DIM = 4, 32, 2, 4, 2, 8
CAUSAL, NO_MASK = SimpleNamespace(name="causal"), SimpleNamespace(name="no_mask")
DOCUMENTS = ((8, 24), (16, 8, 8))


@cache
def groups():
    alone, everyone = dist.new_subgroups(1)[0], dist.group.WORLD
    return SimpleNamespace(tp=alone, dp=alone, cp=everyone, tp_cp=everyone, dp_cp=everyone, tp_dp_cp=everyone)


def built(spec=None, mask_type=CAUSAL, keywords=None, **options):
    config = {"num_attention_heads": HEADS, "num_query_groups": KV_HEADS, "kv_channels": DIM, "num_layers": 1}
    config |= {"context_parallel_size": CP, "tensor_model_parallel_size": 1, "micro_batch_size": ROWS}
    config |= {"attention_dropout": 0.0, "params_dtype": torch.float64, "cp_comm_type": None}
    spec = spec or {}
    plan = planner.compile(spec | {"topology": {"cp": CP, **spec.get("topology", {})}})
    arguments = {"layer_number": 1, "attn_mask_type": mask_type, "attention_type": "self", "pg_collection": groups()}
    return runtime.core_attention(plan)(config=SimpleNamespace(**config | options), **arguments | (keywords or {}))


def mindspeed(algorithm, mask="causal", **options):
    return {"context_parallel_algo": f"{algorithm}_cp_algo", "attention_mask_type": mask, **options}


def in_order(tokens, rank):
    return tokens.chunk(CP)[rank]


def two_chunks(tokens, rank, ranks=CP):
    chunks = tokens.chunk(2 * ranks)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def two_chunks_then_halves(tokens, rank):
    return two_chunks(tokens, rank // 2, CP // 2).chunk(2)[rank % 2]


def compare(module, held, visible, *, flat=False, bias=None, widths=(DIM, DIM), kv_heads=KV_HEADS, **keywords):
    """held: this rank's tokens, [rows, tokens], numbered through all rows. flat: they are passed as thd."""
    rows, generator = len(held), torch.Generator().manual_seed(0)
    shapes = [(HEADS, widths[0]), (kv_heads, widths[0]), (kv_heads, widths[1]), (HEADS, widths[1])]
    *whole, dout = (torch.randn(rows, n, LENGTH, dim, generator=generator, dtype=torch.float64) for n, dim in shapes)
    expected = dense_attention(*(each.requires_grad_() for each in whole), visible, bias=bias)
    wanted = [expected, *torch.autograd.grad(expected, [*whole, *([] if bias is None else [bias])], dout)]

    def local(tensor):
        by_row = tensor.detach().transpose(1, 2).flatten(0, 1)[held]
        return by_row.flatten(0, 1) if flat else by_row.transpose(0, 1)

    leaves = [local(each).requires_grad_() for each in whole]
    if bias is not None:
        keywords["attention_bias"] = bias.detach()[:, :, held[0]].requires_grad_()
    with computed_pairs() as pairs:
        out = module(*leaves, keywords.pop("mask", None), attn_mask_type=module.attn_mask_type, **keywords)
    assert out.shape == (local(dout) if flat else local(dout).flatten(2)).shape
    out.backward(local(dout).reshape(out.shape))
    for got, want in zip([out, *(leaf.grad for leaf in leaves)], wanted, strict=False):
        torch.testing.assert_close(got.reshape(local(want).shape), local(want), rtol=0, atol=1e-9)
    if bias is not None:
        torch.testing.assert_close(keywords["attention_bias"].grad, wanted[4][:, :, held[0]], rtol=0, atol=1e-9)
    return sum(pairs)


def each_row(cut, rows=ROWS):
    return torch.stack([cut(row, dist.get_rank()) for row in torch.arange(rows * LENGTH).view(rows, -1)])


def causal(documents=((LENGTH,),)):
    return torch.stack([torch.block_diag(*(torch.ones(n, n).tril() for n in row)) for row in documents])[:, None] > 0


UNPACKED = {
    "Megatron": ({}, two_chunks),
    "ring": (mindspeed("megatron"), two_chunks),
    "ulysses": (mindspeed("ulysses"), in_order),
    "hybrid": (mindspeed("hybrid", ulysses_degree_in_cp=2), two_chunks_then_halves),
    "allgather": (mindspeed("kvallgather"), two_chunks),
}
STRATEGIES = [{"strategy": name} for name in ("auto", "ring", "ulysses", "allgather", "direct")]
STRATEGIES.append({"strategy": "hybrid", "ulysses": 2})


def unpacked(host):
    options, cut = UNPACKED[host]
    # MindSpeed passes the kernel's fixed table as the causal mask.
    table = torch.ones(2048, 2048, dtype=torch.bool).triu(1) if options else None
    return [compare(built({"topology": t}, **options), each_row(cut), causal(), mask=table) for t in STRATEGIES]


@pytest.mark.parametrize("host", UNPACKED)
def test_every_strategy_takes_the_tokens_as_the_host_cuts_them(ranks, host):
    for pairs in zip(*ranks(CP).run(unpacked, host), strict=True):
        assert sum(pairs) == ROWS * HEADS * LENGTH * (LENGTH + 1) // 2
        assert max(pairs) < 0.5 * sum(pairs)


def packed_by_mindspeed(algorithm, mask, divisor, flat):
    """Its boundaries have no leading 0, run on through the rows, and under a ring are divided by the ring's size."""
    ends = list(accumulate(size for row in DOCUMENTS for size in row))
    held = each_row(in_order)
    if (algorithm, mask) == ("megatron", "causal"):
        pieces = [two_chunks(torch.arange(*span), dist.get_rank()) for span in pairwise([0, *ends])]
        held = torch.cat(pieces).view(ROWS, -1)
    boundaries = torch.tensor(ends) // divisor
    params = SimpleNamespace(cu_seqlens_q=boundaries, cu_seqlens_kv=boundaries)
    module = built(**mindspeed(algorithm, mask, reset_attention_mask=True))
    return compare(module, held, causal(DOCUMENTS), flat=flat, packed_seq_params=params)


@pytest.mark.parametrize(
    ("algorithm", "mask", "divisor", "flat"),
    [
        ("megatron", "causal", CP, False),
        ("megatron", "causal", CP, True),
        ("megatron", "general", 1, False),
        ("ulysses", "general", 1, False),
        ("kvallgather", "causal", 1, True),
    ],
)
def test_mindspeeds_packs(ranks, algorithm, mask, divisor, flat):
    pairs = ranks(CP).run(packed_by_mindspeed, algorithm, mask, divisor, flat)
    assert sum(pairs) == HEADS * int(causal(DOCUMENTS).sum())


def general_mask_in_blocks(algorithm, ring):
    visible, rank = torch.rand(LENGTH, LENGTH) < 0.5, dist.get_rank()
    blocks = list((~visible).chunk(ring)[rank * ring // CP].chunk(ring, 1))
    module = built(**mindspeed(algorithm, "general", ulysses_degree_in_cp=2))
    compare(module, each_row(in_order), visible, mask=blocks)


@pytest.mark.parametrize(("algorithm", "ring"), [("megatron", CP), ("hybrid", 2)])
def test_mindspeeds_general_mask_comes_as_a_list_of_blocks(ranks, algorithm, ring):
    ranks(CP).run(general_mask_in_blocks, algorithm, ring)


def features():
    bias = torch.randn(1, HEADS, LENGTH, LENGTH, dtype=torch.float64, requires_grad=True)
    compare(built(), each_row(two_chunks), causal(), bias=bias)
    latent = built(keywords={"k_channels": 12, "v_channels": 6})
    compare(latent, each_row(two_chunks), causal(), widths=(12, 6), kv_heads=HEADS)
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    compare(built(window_size=(5, 0)), each_row(two_chunks), causal() & (distance <= 5))
    compare(built(mask_type=NO_MASK, window_size=(3, 3)), each_row(two_chunks), distance.abs() <= 3)


def test_a_bias_with_its_rows_cut_latent_heads_and_windows(ranks):
    ranks(CP).run(features)


def padded_pack_without_a_causal_mask():
    real, padded = torch.tensor([0, 5, 26]), torch.tensor([0, 8, 32])
    params = SimpleNamespace(cu_seqlens_q=real, cu_seqlens_kv=real, cu_seqlens_q_padded=padded)
    document = torch.tensor([0] * 5 + [-1] * 3 + [1] * 21 + [-1] * 3)
    held = torch.cat([two_chunks(torch.arange(*span), dist.get_rank()) for span in pairwise(padded.tolist())])
    visible = (document[:, None] == document) & (document >= 0)
    compare(built(mask_type=NO_MASK), held[None], visible, flat=True, packed_seq_params=params)


def test_no_token_of_an_encoder_sees_the_pads_of_its_document(ranks):
    ranks(CP).run(padded_pack_without_a_causal_mask)


def layout(name, **topology):
    return {"sequences": {"text": {"layout": name}}, "topology": topology}


REFUSED_WHEN_BUILT = {
    "Megatron cuts the tokens as `layout: megatron`": (layout("contiguous", strategy="ulysses"), {}),
    "zigzag over a ring of fewer than cp ranks": (layout("zigzag", strategy="hybrid", ulysses=2), {}),
    "ulysses_cp_algo cuts the tokens as `layout: contiguous`": (layout("zigzag"), mindspeed("ulysses")),
    "with `ulysses: 2`": ({"topology": {"ulysses": 4}}, mindspeed("hybrid", ulysses_degree_in_cp=2)),
    "in a way that no layout gives": ({}, mindspeed("adaptive")),
    "topology.cp is 2, but Megatron runs with 4": ({"topology": {"cp": 2}}, {}),
    "heads is 8, but Megatron's config gives 4": ({"attention": {"decoder": {"heads": 8}}}, {}),
    "cannot run with qk_clip": ({}, {"qk_clip": True}),
    "builds ALiBi": ({}, mindspeed("megatron", alibi_fusion_attn_type=2)),
    "MindSpeed's sliding_window is 7": ({}, mindspeed("ulysses", sliding_window=7)),
    r"window_size is \(4, 2\)": ({}, {"window_size": (4, 2)}),
}


def refusals():
    for message, (spec, options) in REFUSED_WHEN_BUILT.items():
        with pytest.raises(ValueError, match=message):
            built(spec, **options)
    with patch.dict(sys.modules, {"mindspeed.patch_utils": sys}), pytest.raises(ValueError, match="does not say how"):
        built()
    q, k = (torch.zeros(8, heads, DIM, dtype=torch.float64) for heads in (HEADS, KV_HEADS))
    packs = {"ends at 8 tokens": [0, 8], "one has 12 tokens": [0, 12, 32]}
    packs["packed_seq_params"] = [0, 16, 32] if dist.get_rank() else [0, 8, 32]
    for message, ends in packs.items():
        with pytest.raises(ValueError, match=message):
            built()(q, k, k, packed_seq_params=SimpleNamespace(cu_seqlens_q=torch.tensor(ends)))
    with pytest.raises(ValueError, match=r"cut each batch with runtime\.shard_megatron_batch"):
        built(layout("balanced"))(q[:, None], k[:, None], k[:, None])
    plan = planner.Plan(built(**mindspeed("ulysses")).compiled)
    with pytest.raises(ValueError, match="To shard by the same plan"):
        runtime.shard(plan.bind({"text": [8, 24]}), torch.arange(LENGTH), 0)
    compare(built(), each_row(two_chunks), causal())


def test_what_contradicts_the_host_is_refused_on_every_rank(ranks):
    ranks(CP).run(refusals)


def wrapped_in_mindspeeds_all_to_all():
    module, layer = built(**mindspeed("ulysses")), nn.Module()
    layer.core_attention = nn.ModuleDict({"local_attn": module})
    after_its_exchange = torch.zeros(LENGTH, ROWS, HEADS // CP, DIM)
    with pytest.raises(ValueError, match=r"unwrap\(model\)"):
        module(*[after_its_exchange] * 3)
    assert type(module).unwrap(layer).core_attention is module


def test_mindspeeds_own_all_to_all_is_noticed_and_can_be_taken_off(ranks):
    ranks(CP).run(wrapped_in_mindspeeds_all_to_all)


def cutting_by(cut):
    def get_batch_on_this_cp_rank(batch):
        return {name: cut(x[0], dist.get_rank())[None] for name, x in batch.items()}

    utils = SimpleNamespace(get_batch_on_this_cp_rank=get_batch_on_this_cp_rank)
    return patch.dict(sys.modules, {"megatron.training.utils": utils})


def with_another_cut_than_its_flags_say():
    with cutting_by(two_chunks):
        compare(built(**mindspeed("ulysses")), each_row(two_chunks), causal())
    with cutting_by(lambda tokens, rank: tokens[rank::CP]), pytest.raises(ValueError, match="no layout gives"):
        built(**mindspeed("ulysses"))
    module, ends = built(**mindspeed("megatron", reset_attention_mask=True)), torch.tensor([8, LENGTH])
    with cutting_by(in_order), pytest.raises(ValueError, match="cuts this pack otherwise"):
        compare(
            module, each_row(in_order, 1), causal(), flat=True, packed_seq_params=SimpleNamespace(cu_seqlens_q=ends)
        )


def test_the_hosts_cut_is_observed(ranks):
    ranks(CP).run(with_another_cut_than_its_flags_say)


def as_mindspeed_llm_calls_it():
    visible, rank = torch.rand(LENGTH, LENGTH) < 0.5, dist.get_rank()
    blocks, general = torch.stack((~visible).chunk(CP)[rank].chunk(CP, 1)), built(**mindspeed("megatron", "general"))
    compare(general, each_row(in_order), visible, mask=blocks)
    with patch.dict(sys.modules, {"mindspeed.model.transformer": SimpleNamespace(get_attention_mask=lambda: blocks)}):
        compare(general, each_row(in_order), visible)
    padded = (causal() & (torch.arange(LENGTH) >= 3)).expand(ROWS, -1, -1, -1)
    compare(built(**mindspeed("ulysses")), each_row(in_order), padded, mask=~padded)

    latent = {"multi_latent_attention": True, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
    compare(built(**mindspeed("ulysses", **latent)), each_row(in_order), causal(), widths=(12, 6), kv_heads=HEADS)
    yarn = {"rope_scaling_type": "yarn", "rope_scaling_factor": 40, "rope_scaling_mscale_all_dim": 1.0}
    assert built(**mindspeed("ulysses", **latent, **yarn)).softmax_scale == pytest.approx(1.874 / 12**0.5, rel=1e-3)


def test_mindspeed_llms_masks_and_latent_attention(ranks):
    ranks(CP).run(as_mindspeed_llm_calls_it)


def with_a_remainder():
    module = built(**mindspeed("ulysses"))
    compare(module, each_row(in_order), causal())
    q, k = (torch.zeros(8 - (dist.get_rank() == 3), ROWS, heads, DIM).double() for heads in (HEADS, KV_HEADS))
    with pytest.raises(ValueError, match="number of tokens"):
        module(q, k, k)


def test_ranks_with_unequal_lengths_are_refused_in_any_batch(ranks):
    ranks(CP).run(with_a_remainder)
