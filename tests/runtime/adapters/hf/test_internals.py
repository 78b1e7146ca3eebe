"""Each private name of transformers in use still does its job. A failure here names what an upgrade broke."""

import inspect

import pytest
import torch
import transformers
from transformers import masking_utils as masks

from runtime.adapters.hf import internals
from runtime.adapters.hf.masks import lazy_mask
from runtime.wrapper.found_attention import MaskRule
from tests.support.models import tiny, token_ids

ZEROS = torch.zeros(1, dtype=torch.long)
BLOCKS = masks.blockwise_overlay(torch.tensor([[-1, 0, 0, -1, -1, -1]]))


def test_a_configs_attention_can_be_read_and_set_without_its_parts():
    config = transformers.LlavaConfig(attn_implementation="eager")
    internals.set_implementation(config, "sdpa")
    assert [*map(internals.implementation_of, (config, config.text_config))] == ["sdpa", "eager"]
    assert [key for key, value in vars(config).items() if value == "sdpa"] == [
        *filter(internals.is_implementation_key, vars(config))
    ]


def test_a_model_says_whether_it_calls_the_attention_interface():
    assert internals.takes_any_attention(transformers.LlamaModel)
    assert not internals.takes_any_attention(transformers.BloomModel)


def test_hidden_states_are_collected_by_hooks_into_lists_that_can_be_found():
    model, counts = tiny(), []
    model.model.norm.register_forward_hook(lambda *_: counts.extend(map(len, internals.collected_outputs(model))))
    model(token_ids(1, 4), output_hidden_states=True)
    assert counts == [3]
    assert [*map(internals.is_collecting_hook, model.model.layers[0]._forward_hooks.values())] == [True]


def test_the_stock_losses_are_known_and_a_model_keeps_another_under_its_name():
    model = tiny()
    assert internals.loss_function_of(model) is model.loss_function
    assert internals.token_loss_shifts(model.loss_function) is True
    assert internals.token_loss_shifts(tiny("bert", auto="BertForMaskedLM").loss_function) is False
    model.loss_function = sum
    assert vars(model)[internals.OWN_LOSS] is internals.loss_function_of(model) is sum


def test_the_methods_that_are_overridden_or_borrowed_exist():
    for name in (internals.STOPPING_CRITERIA, internals.EXPAND_INPUTS):
        assert hasattr(transformers.GenerationMixin, name)
    encodes_ahead = "mm_encoder_outputs" in inspect.getsource(transformers.GenerationMixin)
    assert hasattr(transformers.GenerationMixin, internals.ENCODES_AHEAD) == encodes_ahead
    assert len(inspect.signature(getattr(transformers.Qwen3VLTextModel, internals.ADD_DEEPSTACK)).parameters) == 4
    attention = tiny("t5", auto="T5EncoderModel").encoder.block[0].layer[0].SelfAttention
    bucket = internals.relative_bucket(attention)
    assert bucket(torch.tensor([-1, 0, 1]), bidirectional=False, num_buckets=8, max_distance=12).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (masks.causal_mask_function, MaskRule(True)),
        (masks.bidirectional_mask_function, MaskRule(False)),
        (masks.sliding_window_causal_mask_function(3), MaskRule(True, window=3)),
        (masks.sliding_window_bidirectional_mask_function(3), MaskRule(False, window=4)),
        (masks.chunked_causal_mask_function(2, ZEROS), MaskRule(True, chunk=2)),
        (masks.or_masks(masks.causal_mask_function, BLOCKS), MaskRule(True)),
        (masks.remap_positions_for_packed_sequence(masks.causal_mask_function, torch.arange(6)[None]), MaskRule(True)),
        (
            masks.and_masks(masks.causal_mask_function, masks.packed_sequence_mask_function(ZEROS.expand(1, 6))),
            MaskRule(True),
        ),
        (masks.and_masks(masks.causal_mask_function, lambda b, h, q, k: k % 2 == 0), None),
    ],
)
def test_a_mask_function_is_read_as_its_rule_and_built_as_eager_attention_has_it(function, rule):
    arguments = {"batch_size": 1, "q_length": 6, "kv_length": 6, "mask_function": function}
    mask = lazy_mask(**arguments)
    assert mask.note.rule == rule
    assert torch.equal(mask + 0, masks.eager_mask(**arguments))
