"""A wrapped causal language model gives the loss, outputs and gradients of one process."""

import pytest
import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from runtime.wrapper.deferred import Deferred
from tests.support.grids import STRATEGIES, degree
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.observer import Observer
from tests.support.spies import computed_pairs
from tests.support.training_steps import compare_step, pair

FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "glm": {},
    "glm4": {},
}


def family_step(family, strategy):
    cp = dist.get_world_size()
    model, reference = pair(
        family, topology={"strategy": strategy, "ulysses": degree(strategy, cp)}, **FAMILIES[family]
    )
    seen = []
    for module in model.modules():
        if type(module).__name__.endswith("MLP"):
            module.register_forward_pre_hook(Observer(lambda _, args: seen.append(args[0].shape[1])))
    ids = token_ids(2, 23)
    with computed_pairs() as pairs:
        compare_step(model, reference, input_ids=ids, labels=ids)
    assert_close(model(ids).logits, reference(ids).logits)
    return seen[:2], sum(pairs)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("cp", "strategy"), [(2, "auto"), (2, "ulysses"), (3, "ring"), (3, "allgather"), (4, "hybrid")]
)
def test_each_family_matches_one_process_and_is_split(ranks, family, cp, strategy):
    tokens, pairs = zip(*ranks(cp).run(family_step, family, strategy), strict=True)
    for layer in zip(*tokens, strict=True):
        assert sum(layer) == 23
        assert max(layer) <= 23 // cp + 2
    windows = {"qwen2": (23, 4), "mistral": (6, 6)}.get(family, (23, 23))
    assert sum(pairs) == 2 * 4 * sum(min(q + 1, window) for window in windows for q in range(23))
    assert max(pairs) <= 1.3 * sum(pairs) / cp


def packed_step(family, strategy, rows, marker):
    cp = dist.get_world_size()
    model, reference = pair(family, topology={"strategy": strategy, "ulysses": degree(strategy, cp)})
    ids = token_ids(len(rows), sum(rows[0]))
    ends = torch.tensor([0, *(size for row in rows for size in row)]).cumsum(0).int()
    marks = {
        "positions": {"position_ids": restarting_positions(rows)},
        "positions and ones": {"position_ids": restarting_positions(rows), "attention_mask": torch.ones_like(ids)},
        "cu_seq_lens": {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 16, "max_length_k": 16},
    }[marker]
    loss = model(input_ids=ids, labels=ids, use_cache=True, **marks).loss
    expected = torch.cat(document_losses(reference, ids, rows)).mean()
    assert abs(expected - reference(input_ids=ids, labels=ids).loss) > 1e-2
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("marker", ["positions", "positions and ones", "cu_seq_lens"])
@pytest.mark.parametrize(
    ("family", "cp", "rows"), [("llama", 2, [[5, 8, 3]]), ("llama", 3, [[4, 12]]), ("gpt2", 4, [[1, 1, 14], [9, 7]])]
)
def test_packed_documents_equal_each_one_run_alone(ranks, family, cp, rows, marker, strategy):
    ranks(cp).run(packed_step, family, strategy, rows, marker)


def padded_step(strategy, real, derived_positions):
    model, reference = pair(topology={"strategy": strategy})
    ids, mask = token_ids(2, 16), torch.tensor([[1] * 16, real])
    batch = {"input_ids": ids, "attention_mask": mask}
    if derived_positions:
        batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    labels = ids.masked_fill(mask == 0, -100)
    loss = model(**batch, labels=labels).loss
    reference.set_attn_implementation("sdpa")
    expected = reference(**batch, labels=labels).loss
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)
    assert_close(model(**batch).logits[mask == 1], reference(**batch).logits[mask == 1])


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "allgather"])
@pytest.mark.parametrize("derived_positions", [False, True])
@pytest.mark.parametrize(
    "real",
    [[1] * 11 + [0] * 5, [0] * 5 + [1] * 11, [0, 0, 1, 1, 0, 0, 0, 1] + [1] * 6 + [0, 0], [0] * 16],
    ids=["right", "left", "holes", "all"],
)
def test_padding_is_honoured(ranks, real, derived_positions, strategy):
    ranks(3).run(padded_step, strategy, real, derived_positions)


def new_shape_each_step(family):
    model, reference = pair(family)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.02) for each in (model, reference)]
    for rows, length in [(1, 7), (3, 13), (1, 2), (2, 3), (1, 40)]:
        ids = token_ids(rows, length, seed=length)
        compare_step(model, reference, input_ids=ids, labels=ids)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_step_may_have_a_new_shape_even_fewer_tokens_than_ranks(ranks, family):
    ranks(4).run(new_shape_each_step, family)


def ignored_labels(ignored):
    model, reference = pair(spec={"sequences": {"text": {"layout": "contiguous"}}})
    ids = token_ids(1, 16)
    labels = ids.clone()
    labels[:, :ignored] = -100
    if ignored < 16:
        return compare_step(model, reference, input_ids=ids, labels=labels)
    loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    return loss.item(), max(float(parameter.grad.abs().max()) for parameter in model.parameters())


def test_loss_is_the_mean_over_all_targets_and_not_over_shards(ranks):
    ranks(2).run(ignored_labels, 7)


def test_rank_without_targets_still_sends_key_gradients(ranks):
    ranks(4).run(ignored_labels, 13)


def test_batch_without_targets_gives_zero_loss_and_gradients(ranks):
    assert ranks(4).run(ignored_labels, 16) == [(0.0, 0.0)] * 4


def replicas_step(cp):
    model, reference = pair(topology={"cp": cp})
    batches = [token_ids(1, 9 + 4 * replica, seed=replica) for replica in range(4 // cp)]
    own = batches[dist.get_rank() // cp]
    loss = model(input_ids=own, labels=own).loss
    expected = torch.cat([document_losses(reference, ids, [[ids.shape[1]]])[0] for ids in batches]).mean()
    assert_close(loss, expected)
    norms = []
    for each, value in ((model, loss), (reference, expected)):
        value.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0))
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    assert_close(*norms)
    assert_same_gradients(model, reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours, theirs)
    return loss.item()


@pytest.mark.parametrize("cp", [1, 2, 4])
def test_replicas_act_as_one_device_on_their_batches_joined(ranks, cp):
    assert len(set(ranks(4).run(replicas_step, cp))) == 1


def reductions(reduction):
    model, reference = pair(spec={"loss": {"reduction": reduction, "ignore_index": -1}}, topology={"cp": 2})
    packs = [[[5, 1, 10]], [[3, 9], [12]]]
    batches = [token_ids(len(rows), sum(rows[0]), seed=len(rows)) for rows in packs]
    replica = dist.get_rank() // 2
    ids, positions = batches[replica], restarting_positions(packs[replica])
    loss = model(input_ids=ids, position_ids=positions, labels=ids.masked_fill(ids % 5 == 0, -1)).loss
    losses = [
        document
        for ids, rows in zip(batches, packs, strict=True)
        for document in document_losses(reference, ids, rows, ids.masked_fill(ids % 5 == 0, -100))
        if len(document)
    ]
    expected = torch.cat(losses).sum() if reduction == "sum" else torch.stack([d.mean() for d in losses]).mean()
    assert_close(loss, expected)
    for value in (loss, expected):
        (value / expected.item()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reduction", ["sum", "sample_mean"])
def test_other_reductions_span_all_replicas(ranks, reduction):
    ranks(4).run(reductions, reduction)


def outputs():
    model, reference = pair()
    ids = token_ids(2, 15)
    trained = model(input_ids=ids, labels=ids)
    assert isinstance(trained.logits, Deferred)
    shifted = ids.roll(3, 1)
    assert_close(*(each(input_ids=ids, labels=ids, shift_labels=shifted).loss for each in (model, reference)))
    model.eval()
    reference.eval()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            ours, theirs = (each(ids, labels=ids, output_hidden_states=True) for each in (model, reference))
        assert type(ours) is type(theirs)
        assert_close(ours.loss, trained.loss)
        for got, want in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
            assert_close(got, want)
    for kept in (1, 4, torch.tensor([0, 7, 14])):
        assert_close(*(each(ids, logits_to_keep=kept).logits for each in (model, reference)))
    as_tuples = (each(ids, labels=ids, return_dict=False, use_cache=False) for each in (model, reference))
    for got, want in zip(*as_tuples, strict=True):
        assert_close(got, want)
    assert_close(*(each.model(ids).last_hidden_state for each in (model, reference)))


def test_outputs_come_back_whole_and_in_order(ranks):
    ranks(3).run(outputs)


def own_loss(auto):
    model, reference = pair(auto=auto)
    gradients = []
    for each in (model, reference):
        embeddings = torch.randn(2, 11, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
        output = each(inputs_embeds=embeddings, output_hidden_states=True)
        (output[0][:, 3:].sin().mean() + output.hidden_states[1].square().mean()).backward()
        gradients.append(embeddings.grad)
    assert_close(*gradients)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("auto", [transformers.AutoModelForCausalLM, transformers.AutoModel])
def test_a_callers_own_loss_gives_right_gradients_to_weights_and_inputs(ranks, auto):
    ranks(3).run(own_loss, auto)


def scaled_rope(parameters):
    model, reference = pair(
        spec={"sequences": {"text": {"layout": "contiguous"}}}, max_position_embeddings=12, rope_parameters=parameters
    )
    for length in (20, 8):
        ids = token_ids(1, length)
        compare_step(model, reference, input_ids=ids, labels=ids)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 1.0,
            "original_max_position_embeddings": 12,
            "short_factor": [1.0] * 8,
            "long_factor": [5.0] * 8,
        },
    ],
    ids=lambda parameters: parameters["rope_type"],
)
def test_rotary_frequencies_follow_the_whole_sequence(ranks, parameters):
    ranks(2).run(scaled_rope, parameters | {"rope_theta": 100.0})


def four_dim_mask():
    model, reference = pair("mistral", sliding_window=3)
    ids = token_ids(2, 14)
    visible = (torch.rand(2, 1, 14, 14, generator=torch.Generator().manual_seed(0)) < 0.4) | torch.eye(14).bool()
    additive = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    compare_step(model, reference, input_ids=ids, labels=ids, attention_mask=additive)
    assert_close(model(ids, attention_mask=visible).logits, reference(ids, attention_mask=additive).logits)


def test_a_four_dim_mask_replaces_the_models_own(ranks):
    ranks(3).run(four_dim_mask)


def test_one_process_needs_no_launcher():
    model = runtime.apply(planner.compile({"topology": {"cp": 1}}))(tiny())
    ids = token_ids(2, 9)
    compare_step(model, tiny(), input_ids=ids, labels=ids)
    assert not dist.is_initialized()
