"""DeepSeek-V4's windowed and compressed layers are split, and match one process."""

import copy
import random
import warnings
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import runtime
from runtime.mixers import sparse
from tests.support.families import assert_same_outputs, assert_same_step, own_rows, plan_of, twins
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids

V4 = "deepseek_v4"
sweep = pytest.mark.sweep


@contextmanager
def nothing_gathered():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(gathered|one document at a time|has no effect)")
        yield


def packed_step(model, reference, rows, mask=None):
    """Each document runs alone in the reference, with its padding."""
    ids = token_ids(len(rows), sum(rows[0]))
    mask = torch.ones_like(ids) if mask is None else mask
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    ends = torch.tensor([0, *(size for row in rows for size in row)]).cumsum(0)
    loss = model(input_ids=ids, attention_mask=mask, labels=labels, cu_seq_lens_q=ends).loss
    losses = []
    for start, stop in pairwise(ends.tolist()):
        tokens, real, wanted = (x.flatten()[start:stop] for x in (ids, mask, labels))
        logits = reference(input_ids=tokens[None], attention_mask=real[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1], wanted[1:], reduction="none")[wanted[1:] != -100])
    expected = torch.cat(losses).mean()
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)


def work_of(model, ids):
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, use_cache=False)
    return counter.get_total_flops()


def steps(layout):
    model, reference = twins(V4, plan=plan_of(sequences={"text": {"layout": layout}}))
    ids, mask = token_ids(2, 37), torch.ones(2, 37, dtype=torch.long)
    mask[0, 11:15] = mask[0, 33:] = mask[1, :10] = 0
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    with nothing_gathered():
        assert_same_step(model, reference, {"input_ids": ids, "labels": ids, "output_router_logits": True})
        assert_same_step(model, reference, {"input_ids": ids, "attention_mask": mask, "labels": labels})
        assert_same_step(model, reference, {"input_ids": ids[:, :2], "labels": ids[:, :2]})
        model.gradient_checkpointing_enable()
        packed_step(model, reference, [[2, 1, 23, 3, 8], [30, 7]])
        assert_same_outputs(model, reference, {"input_ids": ids, "attention_mask": mask})
    return work_of(model, token_ids(1, 200)), work_of(reference, token_ids(1, 200))


@pytest.mark.parametrize(
    ("cp", "layout"),
    [(3, "zigzag"), pytest.param(2, "auto", marks=sweep), pytest.param(4, "per_document", marks=sweep)],
)
def test_every_gradient_is_right_and_the_work_is_split(ranks, cp, layout):
    work, alone = zip(*ranks(cp).run(steps, layout), strict=True)
    assert max(work) <= 1.1 * alone[0] / cp


def drawn_step(seed):
    draw, rows = random.Random(seed), []
    sizes = {"sliding_window": draw.choice([1, 2, 9, 70]), "index_topk": draw.choice([1, 4, 50])}
    sizes |= {"compress_rate_csa": draw.choice([1, 2, 4]), "compress_rate_hca": draw.choice([2, 16, 128])}
    layout, length = draw.choice(["contiguous", "zigzag", "balanced", "per_document"]), draw.randrange(20, 160)
    mask = torch.ones(draw.choice([1, 2]), length, dtype=torch.long)
    for real in mask:
        rows.append(
            [b - a for a, b in pairwise([0, *sorted(draw.sample(range(1, length), draw.randrange(3))), length])]
        )
        real[(start := draw.randrange(length)) : start + draw.randrange(12)] = 0
    with nothing_gathered(), patch.object(sparse, "_BLOCK_ON_CPU", draw.choice([1 << 12, 1 << 22])):
        packed_step(*twins(V4, plan=plan_of(sequences={"text": {"layout": layout}}), **sizes), rows, mask)
    return True


@sweep
@pytest.mark.parametrize("seed", range(8))
def test_any_sizes_documents_and_padding(ranks, seed):
    assert all(ranks(4).run(drawn_step, seed))


def with_shared_prefixes():
    """With few heads the indexer's scores tie at zero, and one process breaks such ties by the width of its rows."""
    model, reference = twins(V4, plan=plan_of(sequences={"text": {"share_prefixes": True}}), index_n_heads=32)
    ids, mask = token_ids(3, 34), torch.ones(3, 34, dtype=torch.long)
    ids[1, :20], ids[2, 5:18], mask[2, :5] = ids[0, :20], ids[0, :13], 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)}
    with nothing_gathered():
        assert_same_step(model, reference, batch)
        # Unlike other keys, pooled ones do not move with the positions of the queries.
        return assert_same_step(model, reference, batch | {"position_ids": torch.arange(34)[None]})[0].loss.item()


def with_sharded_weights(ep):
    model, reference = twins(V4, plan=plan_of(2, topology={"weights": "sharded", "ep": ep}))
    batch = {"input_ids": token_ids(2, 29), "labels": token_ids(2, 29)}
    with nothing_gathered():
        return assert_same_step(model, reference, own_rows(batch, 2), batch)[0].loss.item()


def with_memory_keys():
    memory = {"checkpoint": "layers", "offload": True, "mlp_tiles": 3}
    with nothing_gathered():
        packed_step(*twins(V4, plan=plan_of(memory=memory)), [[9, 24]])
    return True


def with_lora():
    peft, ids = pytest.importorskip("peft"), token_ids(1, 29)
    adapters = peft.LoraConfig(target_modules=["kv_proj", "q_b_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(tiny(V4), adapters)
    model = runtime.apply(plan_of(), copy.deepcopy(reference))
    with nothing_gathered():
        return assert_same_step(model, reference, {"input_ids": ids, "labels": ids})[0].loss.item()


def with_a_hook_on_the_compressor():
    (model, reference), ids = twins(V4), token_ids(2, 29)
    for each in (model, reference):
        each.model.layers[0].self_attn.compressor.register_forward_hook(lambda _, args, y: (y[0].cumsum(2), y[1]))
    with pytest.warns(UserWarning, match="gathered"):
        loss = assert_same_step(model, reference, {"input_ids": ids, "labels": ids})[0].loss.item()
    packed_step(model, reference, [[9, 12]])
    return loss


def generating():
    (model, reference), ids = (each.eval() for each in twins(V4)), token_ids(2, 19)
    with pytest.warns(UserWarning, match="all of the prompt"):
        ours = model.generate(ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(ours, reference.generate(ids, max_new_tokens=4, do_sample=False))
    return ours.sum().item()


@sweep
@pytest.mark.parametrize(
    ("size", "step", "arguments"),
    [
        (3, with_shared_prefixes, ()),
        (4, with_sharded_weights, (1,)),
        (4, with_sharded_weights, (2,)),
        (2, with_memory_keys, ()),
        (2, with_lora, ()),
        (2, with_a_hook_on_the_compressor, ()),
        (2, generating, ()),
    ],
)
def test_with_other_features(ranks, size, step, arguments):
    assert len(set(ranks(size).run(step, *arguments))) == 1


def errors_in_bfloat16(autocast):
    """Of ours and of one process, against float32. Every expert and pooled token is used, so no choice can flip."""
    sizes = {"num_hash_layers": 0, "num_experts_per_tok": 4, "index_topk": 99, "initializer_range": 0.1}
    exact, stock, ids = tiny(V4, **sizes), tiny(V4, **sizes), token_ids(2, 90)
    stock = stock if autocast else stock.bfloat16()
    model, gradients = runtime.apply(plan_of(), copy.deepcopy(stock)), []
    for each in (exact, model, stock):
        with nothing_gathered(), torch.autocast("cpu", enabled=autocast and each is not exact):
            loss = each(input_ids=ids, labels=ids).loss
        loss.backward()
        gradients.append(torch.cat([p.grad.flatten().float() for p in each.parameters() if p.grad is not None]))
    return [float((each - gradients[0]).norm()) for each in gradients[1:]]


@sweep
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_near_to_float32_as_on_one_device(ranks, autocast):
    assert all(ours <= 1.25 * theirs for ours, theirs in ranks(2).run(errors_in_bfloat16, autocast))


def with_a_mask_of_pairs(family):
    model, ids = runtime.apply(plan_of(), tiny(family)), token_ids(1, 12)
    for mask in (torch.ones(1, 1, 12, 12, dtype=torch.bool), {"sliding_attention": torch.zeros(1, 1, 12, 12)}):
        with pytest.raises(ValueError, match=r"attention_mask must be a tensor of \[rows, tokens\]"):
            model(input_ids=ids, attention_mask=mask)
    return dist.get_rank()


@pytest.mark.parametrize("family", [V4, "deepseek_v32"])
def test_a_mask_of_pairs_is_refused(ranks, family):
    assert ranks(2).run(with_a_mask_of_pairs, family) == [0, 1]
