"""Per-token log-probabilities, the losses that are built on them, and the reductions of bare `cross_entropy`."""

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import runtime
from tests.support.families import batch_of, noise, plan_of, twins, watch_tokens
from tests.support.models import VOCABULARY, assert_close, assert_same_gradients, restarting_positions, tiny, token_ids


def oracle(logits, targets, temperature=1.0):
    every = torch.distributions.Categorical(logits=logits / temperature)
    return every.log_prob(targets.clamp(min=0)) * (targets != -100), every.entropy() * (targets != -100)


def causal_oracle(model, ids, labels, temperature=1.0, **inputs):
    logits = model(input_ids=ids, **inputs).logits
    return [F.pad(x, (1, 0)) for x in oracle(logits[:, :-1], labels[:, 1:], temperature)]


def heads():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, VOCABULARY, bias=False)).double()


def bare_log_probs(length, layout, from_logits):
    plan = plan_of(sequences={"text": {"layout": layout}}).bind({"text": length})
    model, reference = runtime.average_gradients(plan, heads()), heads()
    x, targets, mix = noise(2, length, 6).double(), token_ids(2, length), noise(2, 2, length, seed=1).double()
    targets[0, :4] = targets[1, 1:4] = -100
    own, wanted = runtime.shard(plan, x, 1), runtime.shard(plan, targets, 1)
    given = {"x": model(own)} if from_logits else {"x": model[0](own), "weight": model[1].weight}
    ours = torch.stack(runtime.log_probs(plan, targets=wanted, temperature=0.7, entropy=True, **given))
    theirs = torch.stack(oracle(reference(x), targets, 0.7))
    assert_close(ours, theirs, 1e-9)
    assert torch.equal(runtime.log_probs(plan, targets=wanted, temperature=0.7, **given), ours[0])
    for result in (ours, theirs):
        (result * mix).sum().backward()
    assert_same_gradients(model, reference, 1e-9)
    return own.shape[1]


@pytest.mark.parametrize(
    ("length", "layout", "from_logits"),
    [
        (15, "zigzag", True),
        (15, "zigzag", False),
        (15, "contiguous", False),
        (3, "zigzag", False),
        (1100, "zigzag", False),
    ],
)
def test_log_probs_and_entropy_come_whole_in_the_callers_order(ranks, length, layout, from_logits):
    held = ranks(4).run(bare_log_probs, length, layout, from_logits)
    assert sum(held) == length
    assert max(held) <= length // 4 + 2


def largest_saved():
    plan, sizes = plan_of().bind({"text": 1200}), []
    x, weight = noise(1, 600, 4).requires_grad_(), noise(500, 4).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        runtime.log_probs(plan, x, token_ids(1, 600), weight=weight, entropy=True)
    return sum(sizes)


def test_no_logits_are_kept_for_backward(ranks):
    assert max(ranks(2).run(largest_saved)) < 600 * 500 / 20


def edges():
    plan = plan_of().bind({"text": 4})
    logits = torch.tensor([0.0, 0.0, -torch.inf]).repeat(2, 1).requires_grad_()
    found, entropy = runtime.log_probs(plan, logits, torch.tensor([0, 1]), entropy=True)
    assert_close(torch.stack([-found, entropy]), torch.full((2, 4), 2.0).log())
    (5 * entropy).sum().backward()
    assert logits.grad.isfinite().all()
    with pytest.raises(ValueError, match="1 targets are neither a class"):
        runtime.log_probs(plan, logits, torch.tensor([0, 3 * dist.get_rank()]))
    with pytest.raises(ValueError, match="temperature is 0"):
        runtime.log_probs(plan, logits, torch.tensor([0, 1]), temperature=0)
    with pytest.raises(ValueError, match=r"runtime\.shard first"):
        runtime.log_probs(plan, logits.repeat(2, 1), torch.tensor([0, 1, 0, 1]))
    model, ids = runtime.apply(plan_of(), tiny()), token_ids(1, 8)
    for subject, batch, message in [
        (model, {}, "needs labels"),
        (model, {"labels": ids, "logits_to_keep": 2}, "Leave out logits_to_keep"),
        (tiny(), {"labels": ids}, "not context-parallel"),
        (runtime.apply(plan_of(), tiny(auto="AutoModel")), {"labels": ids}, "no language head"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtime.model_log_probs(subject, input_ids=ids, **batch)


def test_ruled_out_classes_add_no_entropy_and_bad_arguments_are_refused_on_every_rank(ranks):
    ranks(2).run(edges)


def dpo_loss(policy, frozen):
    margins = policy.sum(1) - frozen.sum(1)
    return -F.logsigmoid(0.1 * (margins[0::2] - margins[1::2])).mean()


def dpo(cp, family, topology):
    """Each replica has a pair: chosen 16 and rejected 11 tokens, after a prompt of 9."""
    plan, replicas = plan_of(cp, topology=topology), dist.get_world_size() // cp // topology.get("tp", 1)
    (model, reference), replica = twins(family, plan=plan), dist.get_rank() * replicas // dist.get_world_size()
    frozen, seen = runtime.apply(plan, tiny(family, seed=1).eval()), watch_tokens(model)
    for module in (*model.model.layers, model) if topology.get("weights") == "external" else ():
        fully_shard(module, mesh=runtime.mesh(plan)["dp", "cp"], mp_policy=MixedPrecisionPolicy(torch.float64))
    ids = token_ids(2 * replicas, 16)
    ids[1::2, :9] = ids[0::2, :9]
    mask = (torch.arange(16) < torch.tensor([16, 11] * replicas)[:, None]).long()
    labels = ids.masked_fill((mask == 0) | (torch.arange(16) < 9), -100)
    rows = slice(2 * replica, 2 * replica + 2)
    batch = {"input_ids": ids[rows], "attention_mask": mask[rows], "labels": labels[rows]}
    with torch.no_grad():
        anchor = runtime.model_log_probs(frozen, **batch)
        their_anchor = causal_oracle(tiny(family, seed=1), ids, labels, attention_mask=mask)[0]
    ours, theirs = (
        runtime.model_log_probs(model, **batch),
        causal_oracle(reference, ids, labels, attention_mask=mask)[0],
    )
    assert_close(ours.float(), theirs[rows])
    dpo_loss(ours, anchor).backward()
    dpo_loss(theirs, their_anchor).backward()
    assert_same_gradients(model, reference)
    return max(seen.values())


@pytest.mark.parametrize(
    ("cp", "family", "topology"),
    [
        (4, "llama", {}),
        (2, "gemma2", {}),
        (2, "llama", {"tp": 2}),
        (2, "gemma2", {"weights": "sharded"}),
        (2, "llama", {"weights": "external"}),
    ],
)
def test_dpo_gradient_equals_one_process(ranks, cp, family, topology):
    assert max(ranks(4).run(dpo, cp, family, topology)) <= 16 // cp + 2


def grpo():
    def adapted():
        model = tiny()
        model.gradient_checkpointing_enable()
        options = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    model, reference = runtime.apply(plan_of(), adapted()), adapted()
    ids, documents = token_ids(1, 21), [5, 9, 7]
    batch = {"input_ids": ids, "labels": ids, "position_ids": restarting_positions([documents])}
    ours = runtime.model_log_probs(model, temperature=0.7, entropy=True, **batch)
    alone = [causal_oracle(reference, each, each, 0.7) for each in ids.split(documents, 1)]
    theirs = [torch.cat(parts, 1) for parts in zip(*alone, strict=True)]
    assert_close(torch.stack(ours), torch.stack(theirs))
    for found, entropy in (ours, theirs):
        ratio = (found - found.detach() + 0.2 * noise(1, 21)).exp()
        advantage = noise(1, 21, seed=1)
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.1 * entropy).mean().backward()
    assert_same_gradients(model, reference)


def test_grpo_on_packed_rollouts_with_lora_and_checkpointing_equals_one_process(ranks):
    ranks(2).run(grpo)


def unshifted():
    for family in ("t5", "bert"):
        (model, reference), batch = twins(family), batch_of(family, padded=True)
        assert_close(runtime.model_log_probs(model, **batch), oracle(reference(**batch).logits, batch["labels"])[0])
    (model, reference), ids, shifted = twins("llama"), token_ids(2, 9), token_ids(2, 9, seed=1)
    found = runtime.model_log_probs(model, input_ids=ids, shift_labels=shifted)
    assert_close(found, oracle(reference(ids).logits, shifted)[0])


def test_a_log_probability_stands_where_its_label_does(ranks):
    ranks(2).run(unshifted)


def reduced(reduction, from_logits):
    """Two replicas. One document has no target, and does not count."""
    documents, replica = [[[3, 9, 5], [17]], [[1, 16], [8, 2, 7]]], dist.get_rank() // 2
    plan = plan_of(2, loss={"reduction": reduction, "ignore_index": 1}).bind({"text": documents[replica]})
    model, reference = runtime.average_gradients(plan, heads()), heads()
    x, targets = noise(4, 17, 6).double(), token_ids(4, 17)
    targets[0, :5] = targets[3, 11:14] = 1
    own, wanted = (runtime.shard(plan, each[2 * replica : 2 * replica + 2], 1) for each in (x, targets))
    given = {"x": model(own)} if from_logits else {"x": model[0](own), "weight": model[1].weight}
    ours = runtime.cross_entropy(plan, targets=wanted, **given)
    losses = F.cross_entropy(reference(x).flatten(0, 1), targets.flatten(), reduction="none", ignore_index=1)
    sizes = [size for rows in documents for row in rows for size in row]
    pairs = zip(losses.split(sizes), (targets.flatten() != 1).split(sizes), strict=True)
    means = [loss.sum() / counted.sum() for loss, counted in pairs if counted.any()]
    theirs = losses.sum() if reduction == "sum" else torch.stack(means).mean()
    assert_close(ours, theirs, 1e-9)
    ours.backward()
    theirs.backward()
    assert_same_gradients(model, reference, 1e-9)
    return own.shape[1]


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("reduction", ["sample_mean", "sum"])
def test_bare_cross_entropy_reduces_as_one_process_over_replicas(ranks, reduction, from_logits):
    assert max(ranks(4).run(reduced, reduction, from_logits)) < 14
