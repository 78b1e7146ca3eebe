"""The spec that `planner init` writes for a model."""

import json
from typing import Any

from planner.spec.hf_config import describe
from planner.spec.hf_text import Config

_USUAL_LENGTH = 8192


def starter_spec(model: str, config: Config, *, cp: int, length: int | None) -> str:
    found = describe(config)
    length = length or config.get("max_position_embeddings") or config.get("n_positions")
    length = length or config.get("max_target_positions") or _USUAL_LENGTH
    lines = [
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
        lines += [f"  {name}:", f"    length: {_flow(sequence.length or length)}", "    layout: auto"]
    lines += ["", "attention:  # read from the model; add `strategy` to a layer type to override the topology's"]
    for name, layer in found.attention.items():
        entries = layer.model_dump(mode="json", exclude_none=True, exclude={"modules"})
        lines += [f"  {name}:", *(f"    {key}: {value}" for key, value in entries.items())]
    return "\n".join([*lines, ""])


def _flow(value: Any) -> str:
    """JSON is YAML too, and its quotes keep any text from being read as structure."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
