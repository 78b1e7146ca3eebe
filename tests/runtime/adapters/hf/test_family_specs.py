"""The keys `gather`, `modules` and `tensors` on transformers models are honoured or refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import runtime
from tests.support.families import CLASSES, TEXT, assert_same_outputs, assert_same_step, batch_of, plan_of, twins
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    document_losses,
    restarting_positions,
    tiny,
    token_ids,
)
from tests.support.observer import Observer


class CausalConv(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout, self.conv = nn.Dropout(dropout), nn.Conv1d(32, 32, 3, padding=2)

    def forward(self, x):
        return self.conv(self.dropout(x).transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)


def with_convolutions(**options):
    model = tiny()
    for layer in model.model.layers:
        layer.mlp = CausalConv(**options)
    return model


def gathering(*patterns, cp=None, **keys):
    return plan_of(cp, sequences={"text": {"gather": list(patterns), **keys}})


def convolution_steps(reentrant, modules):
    plan = gathering("model.layers.*.mlp", "model.layers.0.mlp.conv", modules=modules)
    model, reference = runtime.apply(plan, with_convolutions()), with_convolutions()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    losses = []
    for rows in ([[5, 8, 3], [2, 14]], [[7]]):
        ids = token_ids(len(rows), sum(rows[0]))
        losses.append(model(input_ids=ids, labels=ids, position_ids=restarting_positions(rows)).loss)
        expected = torch.cat(document_losses(reference, ids, rows)).mean()
        assert_close(losses[-1], expected)
        expected.backward()
    sum(losses).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("cp", "reentrant", "modules"), [(2, None, None), (3, False, None), (4, True, None), (3, False, "model.layers.*")]
)
def test_a_users_convolution_is_gathered_and_restarts_at_each_document(ranks, cp, reentrant, modules):
    ranks(cp).run(convolution_steps, reentrant, modules)


def dropout_in_gathered_module():
    model, masks = runtime.apply(gathering("model.layers.*.mlp"), with_convolutions(dropout=0.5)), []
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in model.model.layers:
        layer.mlp.dropout.register_forward_hook(Observer(lambda _, __, out: masks.append((out == 0).tolist())))
    torch.manual_seed(dist.get_rank())
    model(**batch_of("llama")).loss.backward()
    return masks


def test_a_gathered_module_draws_alike_on_all_ranks_and_in_recomputation(ranks):
    ours, theirs = ranks(2).run(dropout_in_gathered_module)
    assert ours == theirs == ours[::-1]
    assert ours[0] != ours[1]


def split_at_layers(family, sequence):
    model, reference = twins(family, plan=plan_of(sequences={"text": sequence}))
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(Observer(lambda _, args: seen.append(args[0].shape[1])))
    assert_same_step(model, reference, batch_of(family, padded=True))
    assert_same_outputs(model, reference, batch_of(family))
    return seen[0]


@pytest.mark.parametrize(
    ("family", "modules", "embedded"),
    [
        ("llama", None, TEXT // 2),
        ("llama", "model", TEXT // 2),
        ("llama", "model.layers.*", TEXT),
        ("gemma3_text", "model.layers.*", TEXT),
        ("qwen3_5_text", "model.layers.*", TEXT),
        ("bert", "bert.encoder.layer.*", TEXT),
    ],
)
def test_modules_says_where_the_split_begins(ranks, family, modules, embedded):
    assert ranks(2).run(split_at_layers, family, {"modules": modules}) == [embedded] * 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"sequences": {"text": {"gather": "model.layer.*.mlp"}}}, r"has model.layer.\*.mlp, which matches no module"),
        ({"sequences": {"text": {"gather": "model.layers.*"}}}, "names model.layers.0, which holds attention"),
        ({"sequences": {"text": {"modules": "model.layers.0"}}}, r"cannot be split. Use model or model.layers.\*"),
        ({"tensors": {"loss_mask": {"dims": ["batch", "text"]}}}, "tensors.loss_mask is .* not split along"),
        ({"tensors": {"position_ids": {"dims": ["text", "batch"]}}}, "tensors.position_ids is .* not split along"),
    ],
)
def test_what_cannot_be_made_right_is_refused_and_the_model_is_left_as_it_was(spec, message):
    model = with_convolutions()
    with pytest.raises(ValueError, match=message):
        runtime.apply(plan_of(1, **spec), model)
    assert_same_step(model, with_convolutions(), batch_of("llama"))


def test_a_gathered_module_that_changes_the_length_is_refused_by_name():
    model = runtime.apply(gathering("model.layers.*.mlp.conv", cp=1), with_convolutions())
    with pytest.raises(ValueError, match=r"model.layers.0.mlp.conv \(Conv1d\) returned shape \[2, 32, 11\] for 9"):
        model(**batch_of("llama"), position_ids=restarting_positions([[9, 7]]))


def adapted_t5():
    from peft import LoraConfig, get_peft_model

    def adapted():
        model = tiny("t5", auto=CLASSES["t5"])
        config = LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, target_modules=["q", "v"], init_lora_weights=False)
        return get_peft_model(model, config)

    assert_same_step(runtime.apply(plan_of(), adapted()), adapted(), batch_of("t5", padded=True))


def test_lora_on_an_encoder_decoder(ranks):
    ranks(2).run(adapted_t5)
