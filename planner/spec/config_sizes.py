"""The part of a config.json that a spec keeps, so that a saved plan prices the whole job without it."""

import re
from collections.abc import Mapping
from typing import Any

from planner.spec.values import shown

_DEPTH = 3
_WHOLE = re.compile(r"(-?[0-9][0-9_]{0,17})(\.0*)?")
_NO_SIZES = ("_id", "_ids", "_path", "_version", "dtype", "id2label", "label2id", "auto_map", "quantization_config")


def config_sizes(config: Any) -> dict[str, Any]:
    """Its whole numbers, switches and names, lists of those, and the sections of its towers."""
    if not isinstance(config, Mapping):
        raise ValueError(f"is {shown(config)}. Write the keys of a config.json, like `{{num_hidden_layers: 12}}`.")
    return _section(config, _DEPTH)


def stored_bits(config: Mapping[str, Any]) -> int | None:
    """Of weights that stay quantised while adapters train. Checkpoints in float8 or MXFP4 are widened to train."""
    section = config.get("quantization_config")
    if not isinstance(section, Mapping):
        return None
    bits = 4 if section.get("load_in_4bit") else 8 if section.get("load_in_8bit") else section.get("bits")
    return bits if isinstance(bits, int) and 2 <= bits <= 16 else None


def overlaid(config: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with the typed values, section by section."""
    sections = (key for key, value in typed.items() if isinstance(value, dict) and isinstance(config.get(key), dict))
    return {**config, **typed, **{key: overlaid(config[key], typed[key]) for key in sections}}


def _section(config: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if str(key).endswith(_NO_SIZES):
            continue
        if isinstance(value, Mapping):
            if depth > 1 and (section := _section(value, depth - 1)):
                kept[str(key)] = section
        elif isinstance(value, list | tuple):
            items = [_scalar(item) for item in value]
            kept |= {} if None in items else {str(key): items}
        elif (scalar := _scalar(value)) is not None:
            kept[str(key)] = scalar
    return kept


def _scalar(value: Any) -> int | str | None:
    """A spec file and `--set` give every value as text."""
    if isinstance(value, str):
        whole = _WHOLE.fullmatch(value.strip())
        return int(whole[1].replace("_", "")) if whole else {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else None
    return value if isinstance(value, int) else None
