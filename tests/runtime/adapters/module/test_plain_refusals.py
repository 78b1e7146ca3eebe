"""What cannot be made right in a plain model is refused on every rank, with the place and the mend."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import runtime
from runtime.base.patching import is_wrapped
from tests.support.plain_models import (
    HEADS,
    TEXT,
    WIDTH,
    CausalConvolution,
    Decoder,
    compare,
    pair,
    plan_for,
    token_ids,
)

IDS = token_ids(2, 12)
PACKED = torch.tensor([[*range(5), *range(7)]])

AT_APPLY = {
    "attention cannot be found": ({}, {"attention": {}}),
    "No entry of `tensors` has the sequence text": ({}, {"tensors": {}}),
    "tensors.idz is not an argument.*Did you mean ids": ({}, {"tensors": {"idz": TEXT}}),
    r"sequences.text.modules has layers.\*, which names no module": ({}, {"text": {"modules": "layers.*"}}),
    r"never called. Write blocks.\*": ({}, {"text": {"modules": "blocks"}}),
    "both splits blocks.0 and gathers": ({}, {"text": {"modules": "blocks.*", "gather": "blocks.0"}}),
    "computes its own loss": ({}, {"loss": {"reduction": "sum"}}),
}


def refused_at_apply(message):
    options, spec = AT_APPLY[message]
    model = Decoder(**options)
    with pytest.raises(ValueError, match=message):
        runtime.apply(plan_for(**spec), model)
    assert not any(map(is_wrapped, model.modules()))


@pytest.mark.parametrize("message", AT_APPLY)
def test_a_model_that_does_not_fit_its_spec_is_refused_and_left_as_it_was(ranks, message):
    ranks(2).run(refused_at_apply, message)


def run(*args, options=None, spec=None, **kwargs):
    return pair(Decoder(**options or {}), plan_for(**spec or {}))[0](*args or [IDS], **kwargs)


def by_hand(module, q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def full(module, q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


class Weighing(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[1].mean()


def on_rank_1(value, otherwise):
    return value if dist.get_rank() == 1 else otherwise


AT_FORWARD = {
    r"attention of Decoder cannot be found.*matmul in blocks.0.attention": lambda: run(options={"attend": by_hand}),
    r"blocks.0.mlp \(Sequential\) is named in attention.decoder.modules": lambda: run(
        spec={"layer": {"modules": ["blocks.*.attention", "blocks.*.mlp"]}}
    ),
    "blocks.1.attention .* `modules` of no kind": lambda: run(spec={"layer": {"modules": "blocks.0.attention"}}),
    "see later keys.*mask: full": lambda: run(options={"attend": full}),
    "is_causal=True.*mask: causal": lambda: run(spec={"layer": {"mask": "full"}}),
    "beyond attention.decoder.window": lambda: run(spec={"layer": {"window": 11}}),
    "prefix or chunks": lambda: run(spec={"layer": {"chunk": 4}}),
    "heads is 8, but the tensors have 4": lambda: run(spec={"layer": {"heads": 8}}),
    "without enable_gqa": lambda: run(options={"kv_heads": 2}),
    "roll in blocks.0 .* across packed documents": lambda: run(
        options={"between": lambda b, x: x.roll(1, 1)}, position_ids=PACKED
    ),
    "blocks.0.attention .* attends over the whole sequence": lambda: run(
        spec={"text": {"modules": "blocks.1"}}, position_ids=PACKED
    ),
    "12 queries to 11 keys": lambda: run(
        options={"attend": lambda m, q, k, v: full(m, q, k[:, :, 1:], v[:, :, 1:])}, position_ids=PACKED
    ),
    "convolution .* returned shape.*a module that contains it": lambda: run(
        options={"mixer": CausalConvolution}, spec={"text": {"gather": "*.*.*.convolution"}}, position_ids=PACKED
    ),
    "calls data_ptr on a shard": lambda: run(options={"between": lambda b, x: x.data_ptr()}),
    "need_weights=False": lambda: run(options={"mixer": Weighing, "attend": full}, spec={"layer": {"mask": "full"}}),
    "cannot serve this batch of 12": lambda: run(spec={"text": {"documents": [5, 8]}}),
    r"ids has shape \[12\], but tensors.ids.dims": lambda: run(on_rank_1(IDS[0], IDS)),
    "labels has 11 tokens of text, but ids has 12": lambda: run(IDS, IDS[:, 1:]),
    "disagree on ids": lambda: run(on_rank_1(IDS.flip(1), IDS)),
    "disagree on the plan": lambda: run(spec={"text": {"documents": on_rank_1([5, 7], [7, 5])}}),
    r"tokens \(Embedding\) looks up 99": lambda: run(IDS.index_fill(1, torch.tensor(5), 99)),
    "looks up 77, but the vocabulary": lambda: run(IDS, IDS.index_fill(1, torch.tensor(5), 77)),
}


def refused_at_forward(message):
    with pytest.raises(IndexError if "looks up" in message else ValueError, match=message):
        AT_FORWARD[message]()


@pytest.mark.parametrize("message", AT_FORWARD)
def test_a_forward_that_would_be_wrong_raises_on_every_rank(ranks, message):
    ranks(2).run(refused_at_forward, message)


def step_after_a_refusal():
    model, reference = pair(Decoder())
    with pytest.raises(IndexError):
        model(IDS + 99, position_ids=PACKED)
    compare(model, reference, IDS, IDS)


def test_a_refused_batch_leaves_the_model_working(ranks):
    ranks(2).run(step_after_a_refusal)
