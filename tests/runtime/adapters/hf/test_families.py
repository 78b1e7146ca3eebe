"""Each transformers family, wrapped with only `topology: {cp: N}`, gives the numbers of one process."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import runtime
from runtime.wrapper.deferred import Deferred
from tests.support.families import (
    AUDIO,
    CLASSES,
    CLASSIC,
    DECODERS,
    ENCODER,
    RECURRENT,
    TEXT,
    VISION,
    WINDOWED,
    assert_same_outputs,
    assert_same_step,
    batch_of,
    lengths_mask,
    noise,
    own_rows,
    plan_of,
    twins,
    watch_tokens,
)
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.observer import Observer
from tests.support.spies import computed_pairs, sent_bytes


def causal(window=TEXT):
    return sum(min(query + 1, window) for query in range(TEXT))


# The visible (query, key, head) triples of one row, over all layers.
PAIRS = {
    **dict.fromkeys(WINDOWED, 4 * (causal() + causal(4))),
    **dict.fromkeys(("mixtral", "deepseek_v3"), 8 * causal()),
    **dict.fromkeys(RECURRENT, 4 * causal()),
    "bert": 8 * TEXT**2,
    "vit": 8 * VISION**2,
    "t5": 8 * (ENCODER**2 + causal() + TEXT * ENCODER),
    "whisper": 8 * AUDIO**2 + 4 * (causal() + TEXT * AUDIO),
}


def plain_step(family):
    model, reference = twins(family)
    assert list(model.state_dict()) == list(reference.state_dict())
    seen, whole, batch = watch_tokens(model), watch_tokens(reference), batch_of(family)
    with computed_pairs() as pairs:
        trained, _ = assert_same_step(model, reference, batch)
    assert isinstance(trained.logits, Deferred) == (family != "vit")
    assert_same_outputs(model, reference, batch)
    return seen, whole, sum(pairs)


@pytest.mark.parametrize("cp", [2, 3, 4])
@pytest.mark.parametrize("family", CLASSES)
def test_loss_outputs_and_gradients_match_and_the_work_is_split(ranks, family, cp):
    seen, (whole, *_), pairs = zip(*ranks(cp).run(plain_step, family), strict=True)
    assert whole
    for name, length in whole.items():
        assert sum(rank[name] for rank in seen) == length
        assert max(rank[name] for rank in seen) <= length // cp + 2
    assert sum(pairs) == 2 * PAIRS[family]
    assert max(pairs) <= 1.3 * sum(pairs) / cp


def padded_step(family, strategy):
    model, reference = twins(family, plan=plan_of(topology={"strategy": strategy}))
    batch = batch_of(family, padded=True)
    assert_same_step(model, reference, batch)
    real = slice(None) if family == "vit" else lengths_mask(TEXT, TEXT, 9) == 1
    assert_close(*(each.eval()(**batch).logits[real] for each in (model, reference)))


@pytest.mark.parametrize("family", CLASSES)
def test_padded_rows_under_ulysses(ranks, family):
    ranks(3).run(padded_step, family, "ulysses")


def left_padded_step(family):
    model, reference = twins(family)
    ids, mask = token_ids(2, TEXT), lengths_mask(TEXT, TEXT, 9).flip(1)
    labels = ids.masked_fill(mask.cumsum(1) < 2, -100)
    assert_same_step(model, reference, {"input_ids": ids, "attention_mask": mask, "labels": labels})


@pytest.mark.parametrize("family", [*CLASSIC, *DECODERS])
def test_left_padding_reaches_no_real_token(ranks, family):
    ranks(2).run(left_padded_step, family)


def packed_step(family, rows):
    model, reference = twins(family)
    ids = token_ids(len(rows), TEXT)
    loss = model(input_ids=ids, labels=ids, position_ids=restarting_positions(rows)).loss
    if family == "bert":
        alone = [document for row, sizes in zip(ids, rows, strict=True) for document in row.split(sizes)]
        expected = F.cross_entropy(torch.cat([reference(each[None]).logits[0] for each in alone]), ids.flatten())
    else:
        expected = torch.cat(document_losses(reference, ids, rows)).mean()
    assert abs(expected - reference(input_ids=ids, labels=ids).loss) > 1e-3
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("family", "cp", "rows"),
    [
        *((family, 2, [[5, 8, 3]] * 2) for family in (*CLASSIC, *RECURRENT)),
        *((family, 3, [[1, 9, 6], [4, 12]]) for family in (*DECODERS, "bert")),
    ],
)
def test_packed_documents_equal_each_one_run_alone(ranks, family, cp, rows):
    ranks(cp).run(packed_step, family, rows)


def replicas_step(family):
    model, reference = twins(family, plan=plan_of(2))
    joined = batch_of(family, padded=True)
    return assert_same_step(model, reference, own_rows(joined, 2), joined)[0].loss.item()


@pytest.mark.parametrize("family", CLASSES)
def test_two_replicas_act_as_one_device_on_their_batches_joined(ranks, family):
    assert len(set(ranks(4).run(replicas_step, family))) == 1


def checkpointed_steps(family, reentrant):
    model, reference = twins(family, plan=plan_of(topology={"keep_attention": reentrant}))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, reference):
        for loss in [each(**batch_of(family, padded=padded)).loss for padded in (True, False)]:
            loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", CLASSES)
def test_checkpointing_with_two_forwards_in_flight(ranks, family, reentrant):
    ranks(2).run(checkpointed_steps, family, reentrant)


def short_step(family):
    model, reference = twins(
        family, **{"vit": {"image_size": 2}, "whisper": {"max_source_positions": 2}}.get(family, {})
    )
    batch = {name: x[:, :2].contiguous() if x.ndim == 2 else x for name, x in batch_of(family).items()}
    batch |= {"vit": {"pixel_values": noise(2, 3, 2, 2)}, "whisper": {"input_features": noise(2, 5, 4)}}.get(family, {})
    assert_same_step(copy.deepcopy(model), reference, batch)
    assert_same_outputs(model, reference, batch)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "bert", "vit", "t5", "whisper"])
def test_fewer_tokens_than_ranks_on_a_deep_copy(ranks, family):
    ranks(4).run(short_step, family)


def bytes_of_each_layer(family):
    model, _ = twins(family)
    marks = []
    with sent_bytes() as sizes:
        for layer in model.model.layers:
            layer.register_forward_hook(Observer(lambda *_: marks.append(sum(sizes))))
        model(token_ids(1, 128))
    return marks[0], marks[1] - marks[0]


@pytest.mark.parametrize("family", WINDOWED)
def test_a_windowed_layer_sends_only_its_halo(ranks, family):
    windowed, full = map(sum, zip(*ranks(2).run(bytes_of_each_layer, family), strict=True))
    # Two cuts of a zigzag over two ranks part them. Across each go 3 keys and values of 2 heads of 16 floats.
    assert windowed == 2 * 3 * 2 * 2 * 16 * 4
    assert full >= 16 * windowed


def variant_step(family, changes, without):
    model, reference = twins(family, **changes)
    ids = token_ids(1, 32)
    _, expected = assert_same_step(model, reference, {"input_ids": ids, "labels": ids})
    other = tiny(family, **changes | without)
    assert (other(ids).logits - expected.logits).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "changes", "without"),
    [
        ("gemma2", {}, {"attn_logit_softcapping": None}),
        ("gemma2", {}, {"final_logit_softcapping": None}),
        ("gemma2", {}, {"query_pre_attn_scalar": 16}),
        *(("gemma3_text", {"sliding_window": size}, {"sliding_window": size - 1 or 2}) for size in (1, 5, 8, 9)),
        ("gemma3_text", {"sliding_window": 40}, {"sliding_window": 20}),
        ("gemma3_text", {"sliding_window": 7, "use_bidirectional_attention": True}, {"sliding_window": 8}),
        ("mistral", {"sliding_window": 3, "is_causal": False}, {"sliding_window": 2}),
    ],
)
def test_softcap_scale_and_windows_are_honoured(ranks, family, changes, without):
    ranks(4).run(variant_step, family, changes, without)


def balanced_step(family, cp):
    model, reference = twins(family, plan=plan_of(cp), output_router_logits=True)
    joined = batch_of(family, padded=True)
    ours, theirs = assert_same_step(model, reference, own_rows(joined, cp), joined)
    if family != "deepseek_v3":
        assert_close(ours.aux_loss, theirs.aux_loss)
    if cp == dist.get_world_size():
        assert_same_outputs(model, reference, {"input_ids": token_ids(2, 14)})


@pytest.mark.parametrize("cp", [2, 4])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_next", "qwen3_5_moe_text", "deepseek_v3"])
def test_the_balance_loss_of_experts_does_not_depend_on_the_topology(ranks, family, cp):
    ranks(4).run(balanced_step, family, cp)


def base_model_step(family, auto):
    model, reference = twins(family, auto)
    batch = {name: x for name, x in batch_of(family).items() if name != "labels"}
    if auto == "AutoModel" and family in ("t5", "whisper"):
        batch["decoder_input_ids"] = token_ids(2, 11)
    inputs = []
    for each in (model, reference):
        inputs.append({name: x.clone().requires_grad_(x.is_floating_point()) for name, x in batch.items()})
        sum((x * noise(*x.shape)).mean() for x in each(**inputs[-1], use_cache=False).values()).backward()
    assert_same_gradients(model, reference)
    for ours, theirs in zip(*(each.values() for each in inputs), strict=True):
        if theirs.requires_grad:
            assert_close(ours.grad, theirs.grad)
    assert_same_outputs(model, reference, batch)


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        *((family, "AutoModel") for family in ("gemma3_text", "qwen3_next", "bert", "vit", "t5", "whisper")),
        ("t5", "T5EncoderModel"),
    ],
)
def test_base_models_give_whole_outputs_and_input_gradients(ranks, family, auto):
    ranks(3).run(base_model_step, family, auto)


def encoder_first(family):
    model, reference = twins(family)
    batch = batch_of(family, padded=True)
    source = batch.pop("input_ids" if family == "t5" else "input_features")
    losses = []
    for each in (model, reference):
        encoded = each.get_encoder()(source, attention_mask=batch["attention_mask"])
        decoded = each.get_decoder()(token_ids(2, 7), encoder_hidden_states=encoded[0][:, :5])
        losses.append(each(**batch, encoder_outputs=encoded).loss + decoded[0].sin().mean())
        losses[-1].backward()
    assert_close(*losses)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_the_encoder_and_the_decoder_can_be_called_apart(ranks, family):
    ranks(3).run(encoder_first, family)


def larger_image():
    batch = batch_of("vit") | {"pixel_values": noise(2, 3, 12, 14), "interpolate_pos_encoding": True}
    model, reference = twins("vit", image_size=8)
    assert_same_step(model, reference, batch)


def test_vit_takes_an_image_of_another_size(ranks):
    ranks(3).run(larger_image)


def layer_drop(equal_seeds, checkpointing):
    sizes = {"encoder_layers": 3, "decoder_layers": 3}
    model, reference = twins("whisper", **sizes, encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0 if equal_seeds else dist.get_rank())
    ran, history = [], []
    for part in ("encoder", "decoder"):
        getattr(reference.model, part).layerdrop = 0.0
        for index, layer in enumerate(getattr(model.model, part).layers):
            layer.register_forward_hook(Observer(lambda *_, key=(part, index): ran.append(key)))
    for _ in range(6):
        ran.clear()
        model.zero_grad()
        loss = model(**batch_of("whisper")).loss
        loss.backward()
        history.append(tuple(ran))
        # One process, with the same layers left out.
        twin = copy.deepcopy(reference)
        for part in ("encoder", "decoder"):
            for index, layer in enumerate(getattr(twin.model, part).layers):
                if (part, index) not in ran:
                    layer.forward = lambda hidden, *_, **__: hidden
        expected = twin(**batch_of("whisper")).loss
        expected.backward()
        assert_close(loss, expected)
        assert_same_gradients(model, twin)
    return tuple(history)


@pytest.mark.parametrize(("equal_seeds", "checkpointing"), [(True, False), (False, False), (False, True)])
def test_whisper_drops_the_same_layers_on_all_ranks(ranks, equal_seeds, checkpointing):
    (history,) = set(ranks(2).run(layer_drop, equal_seeds, checkpointing))
    assert len(set(history)) > 2


DROPOUT = {
    "bert": ("BertForSequenceClassification", {"hidden_dropout_prob": 0.5}),
    "vit": (None, {"hidden_dropout_prob": 0.5}),
    "t5": (None, {"dropout_rate": 0.5}),
    "gpt2": ("GPT2ForTokenClassification", {"resid_pdrop": 0.5, "classifier_dropout": 0.5}),
}


def dropout_steps(family, equal_seeds):
    auto, changes = DROPOUT[family]
    (model, _), (recomputed, _) = (twins(family, auto, **changes) for _ in range(2))
    recomputed.gradient_checkpointing_enable()
    batch = batch_of(family) | {"bert": {"labels": torch.tensor([1, 0])}}.get(family, {})
    batch["labels"] = batch["labels"] % 2
    masks = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and module.p:
            module.register_forward_hook(
                Observer(lambda _, __, out, name=name: masks.update({name: (out == 0).flatten()[:32]}))
            )
    for each in (recomputed, model):
        torch.manual_seed(0 if equal_seeds else dist.get_rank())
        losses = [each(**batch).loss for _ in range(2)]
        sum(losses).backward()
    assert_same_gradients(recomputed, model)
    assert losses[0] != losses[1]
    return losses[0].item(), {name: mask.tolist() for name, mask in masks.items()}


@pytest.mark.parametrize("equal_seeds", [True, False])
@pytest.mark.parametrize("family", DROPOUT)
def test_shards_draw_their_own_dropout_and_replicated_code_draws_alike(ranks, family, equal_seeds):
    (loss, masks), (other_loss, other_masks) = ranks(2).run(dropout_steps, family, equal_seeds)
    assert loss == other_loss
    alike = [name for name in masks if masks[name] == other_masks[name]]
    assert alike == {"bert": ["dropout"], "vit": ["vit.embeddings.dropout"]}.get(family, [])
    assert len(masks) > len(alike)


def augmented():
    model, _ = twins("whisper", apply_spec_augment=True, mask_time_prob=0.3, mask_time_length=3)
    np.random.seed(dist.get_rank())
    zeros = []
    model.model.encoder.conv1.register_forward_pre_hook(
        Observer(lambda _, args: zeros.append((args[0] == 0).nonzero().tolist()))
    )
    for _ in range(2):
        model(**batch_of("whisper"))
    return zeros


def test_all_ranks_mask_the_same_frames_of_a_spectrogram(ranks):
    ours, theirs = ranks(2).run(augmented)
    assert ours == theirs
    assert ours[0] != ours[1]


@pytest.mark.parametrize("family", ["qwen3_next", "bert", "whisper"])
def test_a_model_without_dropout_leaves_the_callers_random_numbers_alone(family):
    model = runtime.apply(plan_of(1), tiny(family, auto=CLASSES[family]))
    state = torch.get_rng_state()
    model(**batch_of(family))
    assert torch.equal(state, torch.get_rng_state())
