"""`share_prefixes` gives the results of the caller's own rows, for less work."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import runtime
from tests.support.families import assert_same_step, plan_of, twins
from tests.support.models import assert_close, assert_same_gradients, document_losses, restarting_positions, token_ids
from tests.support.observer import Observer


def sharing(layout="auto", strategy="auto", **spec):
    sequences = {"text": {"share_prefixes": True, "layout": layout}}
    return plan_of(sequences=sequences, topology={"strategy": strategy}, **spec)


def rollouts(draw):
    """Each goes on from some part of an earlier one. Some are equal, and some are another's prefix."""
    found = [token_ids(1, 21)[0]]
    for seed in range(1, draw.randint(3, 6)):
        parent = draw.choice(found)
        kept = draw.choice((0, len(parent), 14, draw.randint(1, len(parent)))) if seed > 1 else 17
        found.append(torch.cat([parent[:kept], token_ids(1, draw.randint(2 * (kept < 2), 9), seed)[0]]))
    return found


def tokens_seen(model):
    seen = []
    model.get_decoder().get_input_embeddings().register_forward_pre_hook(
        Observer(lambda _, args: seen.append(args[0].numel()))
    )
    return seen


def a_random_batch(family, seed):
    draw = random.Random(seed)
    layout = draw.choice(("auto", "contiguous", "zigzag", "balanced"))
    plan = sharing(layout, draw.choice(("auto", "ring", "direct", "ulysses")), hooks="local")
    (model, reference), documents = twins(family, plan=plan), rollouts(draw)
    if seed % 2:
        model.gradient_checkpointing_enable()
    side, seen = ("right", "left", "packed")[seed % 3], tokens_seen(model)
    if side == "packed":
        ids, rows = torch.cat(documents)[None], [[*map(len, documents)]]
        loss = model(input_ids=ids, labels=ids, position_ids=restarting_positions(rows)).loss
        expected = torch.cat(document_losses(reference, ids, rows)).mean()
        assert_close(loss, expected)
        (loss + expected).backward()
        assert_same_gradients(model, reference)
    else:
        ids = nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_side=side)
        real = ids > 0
        batch = {"input_ids": ids, "attention_mask": real.long(), "use_cache": False}
        if family in ("gpt2", "falcon_h1"):
            batch["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
        labels = ids.masked_fill(~(real & F.pad(real, (1, -1))), -100)
        balance = {"output_router_logits": True} if family in ("mixtral", "gpt_oss") else {}
        assert_same_step(model, reference, batch | balance | {"labels": labels})
        ours, theirs = (each.eval()(**batch, output_hidden_states=True) for each in (model, reference))
        for got, want in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
            assert_close(got[real], want[real])
    if side != "packed" and family != "falcon_h1":
        found = runtime.model_log_probs(
            model,
            input_ids=ids,
            attention_mask=real.long(),
            labels=labels,
            **{n: x for n, x in batch.items() if n == "position_ids"},
        )
        wanted = -F.cross_entropy(theirs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
        assert_close(found[:, 1:], wanted)
    distinct = {tuple(document[:end].tolist()) for document in documents for end in range(1, len(document) + 1)}
    return seen[0], len(distinct)


def check(pool, family, seeds):
    for seed in seeds:
        seen, distinct = zip(*pool.run(a_random_batch, family, seed), strict=True)
        assert sum(seen) == distinct[0], seed


def test_random_trees_match_the_unfolded_rows(ranks):
    check(ranks(3), "llama", range(6))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_oss", "mixtral", "qwen3_5_text", "nemotron_h", "lfm2", "deepseek_v3", "falcon_h1"]
)
def test_windows_sinks_experts_and_recurrences_follow_the_paths(ranks, family):
    check(ranks(2), family, range(6, 9))


def linear_flops(model, batch):
    with FlopCounterMode(display=False) as counter:
        output = model(**batch)
        (output.loss if "labels" in batch else output.logits.sum()).backward()
    return sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm"))


def shares_of_the_work():
    ids = torch.cat([token_ids(1, 2048).expand(8, -1), token_ids(8, 256, seed=1)], 1)
    models = [
        twins("llama", plan=plan, max_position_embeddings=4096, num_hidden_layers=1)[0]
        for plan in (sharing(), plan_of())
    ]
    batches = ({"input_ids": ids, "labels": ids}, {"input_ids": ids})
    flops = torch.tensor([[linear_flops(model, batch) for model in models] for batch in batches])
    dist.all_reduce(flops)
    return (flops[:, 0] / flops[:, 1]).tolist()


@pytest.mark.sweep
def test_eight_answers_to_a_long_prompt_take_a_quarter_of_the_work(ranks):
    assert max(ranks(2).run(shares_of_the_work)[0]) <= 0.25


class Capacity(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return self.mlp(x) * ((x[..., :1] > 0).flatten(0, 1).cumsum(0) < 9).view(*x.shape[:2], 1)


def what_sharing_would_change():
    ids = token_ids(1, 12).expand(3, -1)
    model = twins("llama", plan=sharing())[0]
    model.model.layers[0].mlp = Capacity(model.model.layers[0].mlp)
    with pytest.raises(ValueError, match="sharing would change its result"):
        model(input_ids=ids, labels=ids)
    with pytest.warns(UserWarning, match="share their dropout"):
        twins("llama", plan=sharing(), attention_dropout=0.1)[0](input_ids=ids, labels=ids)
    model, reference = twins("llama", plan=sharing())
    with pytest.warns(UserWarning, match="no effect on a batch with inputs_embeds"):
        assert_same_step(model, reference, {"inputs_embeds": torch.ones(3, 12, 32), "labels": ids})
    with pytest.raises(ValueError, match="not that of a causal decoder"):
        twins("bert", plan=sharing())
    return True


def test_where_sharing_changes_the_result_it_says_so_or_refuses(ranks):
    assert all(ranks(2).run(what_sharing_would_change))


def nothing_to_share():
    (model, reference), ids = (
        twins("llama", plan=sharing(hooks="local")),
        token_ids(3, 40).index_fill(1, torch.tensor(0), 1),
    )
    seen, options = tokens_seen(model), {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert_same_step(model, reference, {"input_ids": ids, "labels": ids})
    prompts = ids[:1].expand(2, -1)
    assert torch.equal(model.eval().generate(prompts, **options), reference.eval().generate(prompts, **options))
    return seen[0]


def test_unlike_rows_and_generation_run_as_they_are(ranks):
    assert sum(ranks(2).run(nothing_to_share)) == 3 * 40
