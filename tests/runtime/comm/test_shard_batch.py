"""`runtime.shard_batch` slices a batch as MindSpeed's `get_batch_on_this_cp_rank` does."""

import pytest
import torch
import torch.distributed as dist

import runtime
from tests.support.families import plan_of


def sliced():
    tensors = {"rotary": {"dims": ["axis", "batch", "text"]}, "weights": {"dims": ["text"]}}
    plan = plan_of(sequences={"text": {"length": 8, "layout": "zigzag"}}, tensors=tensors)
    tokens = torch.arange(16).view(2, 8)
    split = {"tokens": tokens, "labels": tokens + 1, "loss_mask": tokens % 3 * 1.0}
    whole = {"attention_mask": torch.ones(1, 1, 8, 8), "position_ids": None, "cu_seqlens": torch.tensor([[0, 8]])}
    whole |= {"rewards": torch.ones(2), "source": "web"}
    batch = split | whole | {"rotary": tokens.expand(3, 2, 8), "weights": tokens[0]}
    own, held = runtime.shard_batch(plan, batch), [[0, 1, 6, 7], [2, 3, 4, 5]][dist.get_rank()]
    assert list(own) == list(batch)
    assert batch["tokens"] is tokens
    assert all(own[name] is value for name, value in whole.items())
    assert all(torch.equal(own[name], batch[name][..., held]) for name in batch.keys() - whole.keys())
    for bad, message in [
        (own, "tokens has 4 tokens along dim 1"),
        ({"rotary": tokens}, r"tensors\.rotary\.dims"),
        ({"flat": tokens[0]}, "flat has no dim 1"),
        ([tokens], "Pass a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtime.shard_batch(plan, bad)
    with pytest.raises(ValueError, match="bind the plan first"):
        runtime.shard_batch(plan_of(), split)


def test_each_tensor_is_cut_along_its_tokens_and_the_rest_passes_through(ranks):
    ranks(2).run(sliced)
