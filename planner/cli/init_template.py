"""The spec that `planner init` writes for a model."""

import json
from typing import Any

from planner.errors import printable
from planner.spec.hf_config import describe, doubt_about_layers, whole_towers
from planner.spec.hf_text import Config
from planner.spec.model_types import with_defaults
from planner.spec.values import MAX_TOKENS

_USUAL_LENGTH = 8192
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length")


def starter_spec(model: str, config: Config, *, cp: int, length: int | None) -> str:
    config = with_defaults(config)
    found, doubt, text = describe(config), doubt_about_layers(config), config.get("text_config") or {}
    limits = (part.get(key) for part in (text, config) for key in _LENGTH_KEYS)
    limit = next((size for size in limits if type(size) is int and 0 < size <= MAX_TOKENS), _USUAL_LENGTH)
    lines = [
        *(f"# {printable(sentence)}" for sentence in whole_towers(config)),
        f"model: {_flow(model)}",
        "hooks: whole  # your module hooks see what they see on one device",
        "dtype: bfloat16  # sizes the estimates; the real tensors decide at run time",
        "",
        "topology:",
        f"  cp: {cp}  # the ranks that share one sequence",
        "  strategy: auto",
        "",
        "sequences:  # each batch brings its own length and documents; these are for `planner explain`",
    ]
    for name, sequence in found.sequences.items():
        tokens = sequence.length or length or (_USUAL_LENGTH if sequence.feeds else limit)
        lines += [f"  {name}:", f"    length: {_flow(tokens)}", "    layout: auto"]
    if doubt is not None:
        return "\n".join([*lines, "", printable(f"# This runs, but `planner explain` gives no figure: {doubt}"), ""])
    lines += ["", "attention:  # read from the model; add `strategy` to a layer type to override the topology's"]
    for name, layer in found.attention.items():
        entries = layer.model_dump(mode="json", exclude_none=True, exclude={"modules"})
        lines += [f"  {name}:", *(f"    {key}: {value}" for key, value in entries.items())]
    return "\n".join([*lines, ""])


def _flow(value: Any) -> str:
    """JSON is YAML too, and its quotes keep any text from being read as structure."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
