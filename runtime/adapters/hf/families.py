"""How each transformers family is split. planner/spec/hf_text.py reads the attention from its config."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from runtime.adapters.common.batch_metadata import PACKING_KWARGS
from runtime.adapters.hf.family_schema import Backbone, Family
from runtime.adapters.hf.heads import Head, RowHead, SpanHead, TokenHead, TwoHeads, capped_projection, projection
from runtime.adapters.hf.input_shapes import tokens_of_audio, tokens_of_image
from runtime.adapters.hf.t5_bias import BucketBias


def _bert_transform(model: Any, hidden: Tensor) -> Tensor:
    transformed: Tensor = model.cls.predictions.transform(hidden)
    return transformed


def _t5_scale(model: Any, hidden: Tensor) -> Tensor:
    scale: float = model.model_dim**-0.5
    return hidden * scale if model.config.scale_decoder_outputs else hidden


_NEXT_TOKEN = TokenHead(shifts=True, vocabulary=projection)
_TAGGERS: dict[str, Head] = {"ForTokenClassification": TokenHead(), "ForQuestionAnswering": SpanHead()}


def _decoder_heads(language: TokenHead = _NEXT_TOKEN) -> dict[str, Head]:
    classifier = RowHead("last", any_problem=True)
    return _TAGGERS | {"ForCausalLM": language, "LMHeadModel": language, "ForSequenceClassification": classifier}


_DECODER = Family(_decoder_heads())
_GEMMA = Family(_decoder_heads(replace(_NEXT_TOKEN, vocabulary=capped_projection)))
_EXPERTS = Family(_decoder_heads(replace(_NEXT_TOKEN, balanced=True)))

_GPT2 = Backbone(
    layers="h.*",
    splits=("inputs",),
    limits={"input_ids": "vocab_size", "token_type_ids": "vocab_size", "position_ids": "n_positions"},
)

_BERT = Backbone(
    layers="encoder.layer.*",
    before=("embeddings",),
    limits={"input_ids": "vocab_size", "token_type_ids": "type_vocab_size", "position_ids": "max_position_embeddings"},
    pooler="pooler",
)
_MASKED_TOKEN = TokenHead(vocabulary=projection, prepare=_bert_transform)
_BERT_HEADS: dict[str, Head] = {
    "ForMaskedLM": _MASKED_TOKEN,
    "LMHeadModel": replace(_MASKED_TOKEN, shifts=True),
    "ForSequenceClassification": RowHead("first", any_problem=True),
    "ForNextSentencePrediction": RowHead("first", classes=2),
    "ForMultipleChoice": RowHead("first", choices=True),
    "ForPreTraining": TwoHeads(
        replace(_MASKED_TOKEN, field="prediction_logits"),
        RowHead("first", classes=2, labels=("next_sentence_label",), field="seq_relationship_logits"),
    ),
}

_VIT = Backbone(
    "vision",
    splits=("layers",),
    before=("embeddings",),
    arguments=("pixel_values", "attention_mask"),
    unread=("bool_masked_pos", "interpolate_pos_encoding"),
    tokens=tokens_of_image,
    pooler="pooler",
)

_T5_ENCODER = Backbone(
    "encoder",
    "encoder",
    "block.*",
    splits=("inputs",),
    arguments=("input_ids", "inputs_embeds", *PACKING_KWARGS),
    bias=BucketBias,
)
_T5_DECODER = replace(
    _T5_ENCODER,
    sequence="text",
    module="decoder",
    arguments=("input_ids", "inputs_embeds", "attention_mask", "encoder_attention_mask"),
    memory="encoder",
)
_T5_HEADS: dict[str, Head] = {
    "ForConditionalGeneration": TokenHead(vocabulary=projection, prepare=_t5_scale),
    "ForSequenceClassification": RowHead("any", any_problem=True),
}

# Both begin at their layers, since all ranks must drop the same ones.
_WHISPER_ENCODER = Backbone(
    "audio",
    "encoder",
    splits=("layers",),
    before=("conv1", "conv2", "embed_positions"),
    arguments=("input_features",),
    unread=("attention_mask",),
    tokens=tokens_of_audio,
)
_WHISPER_DECODER = Backbone(
    "text",
    "decoder",
    splits=("layers",),
    before=("embed_tokens", "embed_positions"),
    arguments=("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    limits={"input_ids": "vocab_size", "position_ids": "max_target_positions"},
    memory="audio",
)

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "glm", "glm4"), _DECODER),
    **dict.fromkeys(("deepseek_v3", "qwen3_5_text", "lfm2"), _DECODER),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    **dict.fromkeys(("mixtral", "gpt_oss", "qwen3_next", "qwen3_5_moe_text"), _EXPERTS),
    "gpt2": Family(_decoder_heads(), (_GPT2,), "transformer"),
    "bert": Family(_TAGGERS | _BERT_HEADS, (_BERT,), "bert"),
    "vit": Family({"ForImageClassification": RowHead("first", any_problem=True)}, (_VIT,), "vit"),
    "t5": Family(_TAGGERS | _T5_HEADS, (_T5_ENCODER, _T5_DECODER), ""),
    "whisper": Family(
        {"ForConditionalGeneration": TokenHead(vocabulary=projection), "ForAudioClassification": RowHead("any")},
        (_WHISPER_ENCODER, _WHISPER_DECODER),
        numpy_draws="apply_spec_augment",
    ),
}
