"""The code behind the names that the table of families, planner/spec/hf_families.py, gives to heads."""

from dataclasses import replace

from planner.backend import Family
from runtime.adapters.hf.heads import Head, RowHead, SpanHead, TokenHead, TwoHeads

_NEXT_TOKEN = TokenHead(shifts=True, is_language=True)
_SAME_TOKEN = TokenHead(is_language=True)
_TAGGERS: dict[str, Head] = {"ForTokenClassification": TokenHead(), "ForQuestionAnswering": SpanHead()}

# For each set of heads, its heads by the end of the class name.
_HEADS: dict[str, dict[str, Head]] = {
    "decoder": _TAGGERS
    | dict.fromkeys(("ForCausalLM", "LMHeadModel"), _NEXT_TOKEN)
    | {"ForSequenceClassification": RowHead("last", any_problem=True)},
    "bert": _TAGGERS
    | {
        "ForMaskedLM": _SAME_TOKEN,
        "LMHeadModel": _NEXT_TOKEN,
        "ForSequenceClassification": RowHead("first", any_problem=True),
        "ForNextSentencePrediction": RowHead("first", classes=2),
        "ForMultipleChoice": RowHead("first", choices=True),
        "ForPreTraining": TwoHeads(
            replace(_SAME_TOKEN, field="prediction_logits"),
            RowHead("first", classes=2, labels=("next_sentence_label",), field="seq_relationship_logits"),
        ),
    },
    "modernbert": _TAGGERS
    | {"ForMaskedLM": _SAME_TOKEN, "ForSequenceClassification": RowHead("any", any_problem=True)},
    "vit": {"ForImageClassification": RowHead("first", any_problem=True)},
    "t5": _TAGGERS
    | {"ForConditionalGeneration": _SAME_TOKEN, "ForSequenceClassification": RowHead("any", any_problem=True)},
    "whisper": {"ForConditionalGeneration": _SAME_TOKEN, "ForAudioClassification": RowHead("any")},
    "multimodal": {"ForConditionalGeneration": _NEXT_TOKEN},
    "qwen2_audio": {"ForConditionalGeneration": replace(_NEXT_TOKEN, skips_padding=True)},
}


def head_of(family: Family, class_name: str) -> Head | None:
    """The head of one of the family's own classes, with what the family does to its logits and its loss."""
    heads = {} if family.heads is None else _HEADS[family.heads]
    head = next((head for ending, head in heads.items() if class_name.endswith(ending)), None)
    if isinstance(head, TokenHead) and head.is_language:
        return replace(head, logits=family.logits, balanced=family.balanced)
    return head
