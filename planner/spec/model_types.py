"""The model types whose config.json the planner understands, and how far.

General rules read every config. model_types.json lists the types for which they agree with the model that transformers
builds, also when any one key is changed or left out. `benchmarks.model_sweep.configs` writes it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from planner.spec.hf_text import CHUNK, FULL, HYBRID, MIXERS, WINDOW, Config

TABLE = Path(__file__).with_name("model_types.json")
TEXT = "text_config"
LAYER_TYPES = (FULL, WINDOW, CHUNK, *MIXERS, HYBRID, "attention", "mlp", "moe")

_SAME_AS = {"kimi_k2": "deepseek_v3"}
_SIZE = re.compile(r"size|dim|width|rank|layer|depth|head|expert|window|gate|share|ratio|factor|expan|mult|^n(um)?_")
# What only describes the inputs, generation, training, or weights that transformers does not load.
_NO_SIZE = re.compile(
    r"batch|chunk_size|beam|ngram_size|return_seq|label|logits|image_|video_|frame|_token|token_|ctx|cache|quant|rope"
    r"|rotary|scal|norm|drop|init|dtype|implementation|nextn|mtp|^[et]p_|pretraining|max_window_layers|feature_layer"
    r"|time_step"
)
# Released files have these, at the one value that transformers builds.
_LEFT_OVER = {"moe_layer_freq": 1, "decoder_sparse_step": 1, "attn_output_gate": True, "attention_head_dim": "head_dim"}


def may_be_a_size(key: str) -> bool:
    return bool(_SIZE.search(key)) and not _NO_SIZE.search(key)


@dataclass(frozen=True)
class Section:
    """The top of a config, or that of its text model or a tower.

    defaults: transformers' own. needed: the keys whose absence the rules get wrong.
    fixed: those that they get right at one value only, which may be the name of a key to equal.
    """

    model_type: str = ""
    defaults: Config = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    needed: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelType:
    """traits: what its config does not say, such as `ungated`. keys: its sizes and types of layers."""

    sections: Mapping[str, Section]
    traits: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: Config) -> "ModelType | None":
        """A multimodal model may hold another language model than its usual one."""
        found, name = _entry(config.get("model_type")), _part(config, TEXT).get("model_type")
        if found is None or TEXT not in found.sections or name in (None, found.sections[TEXT].model_type):
            return found
        if (text := _entry(name)) is None or TEXT in text.sections:
            return None
        traits = text.traits | {trait for trait in found.traits if trait.startswith("tower")}
        return ModelType({**found.sections, TEXT: text.sections[""]}, traits, found.keys | text.keys)

    def filled(self, config: Config) -> dict[str, Any]:
        """With the defaults for the keys that it leaves out."""
        filled = {**self.sections[""].defaults, **config}
        for name, section in self.sections.items():
            if name and isinstance(config.get(name), Mapping):
                filled[name] = {**section.defaults, **config[name]}
            elif name == TEXT:  # Early Qwen configs keep the decoder's keys at the top.
                filled = {**section.defaults, **filled}
            elif name and name not in self.sections[""].needed:
                filled[name] = dict(section.defaults)
        return filled

    def doubts(self, config: Config) -> Iterator[str]:
        """What in a filled config the rules are not known to get right, and how to mend it."""
        for name, section in self.sections.items():
            given = config if name == "" or name not in config else _part(config, name)
            at = f"config.{name}." if name and name in config else "config."
            for key in (key for key in section.needed if key not in given):
                yield f"its config.json has no {key}. Set {at}{key}."
            for key, fixed in section.fixed.items():
                value = _value_of(fixed, given)
                if given.get(key, value) != value and (value or given[key]):
                    yield f"it is understood only with {at}{key}={json.dumps(value)}. Set that to price such a model."
            for key, value in given.items():
                if (
                    value
                    and may_be_a_size(key)
                    and key not in (*self.keys, "layer_types")
                    and _value_of(_LEFT_OVER.get(key), given) != value
                ):
                    yield f"{key} may change its size in a way that is not known. If it does not, set {at}{key}=0."
            kinds = {*LAYER_TYPES, *self.keys} if "layer_types" in self.keys else {FULL}
            for kind in sorted(set(map(str, given.get("layer_types") or ())) - kinds):
                yield f"its layers of type {kind} are not known. Set {at}layer_types to price others in their place."


def main_model(config: Config) -> Config:
    """Of a model that also speaks, the part that is trained on text."""
    if not (thinker := _part(config, "thinker_config")):
        return config
    return {**thinker, "model_type": f"{config.get('model_type')}_thinker"}


def with_defaults(config: Config) -> Config:
    config = main_model(config)
    return config if (known := ModelType.of(config)) is None else known.filled(config)


def doubt_about(config: Config) -> str | None:
    """Why no figure may be printed for a filled config, or None."""
    if (known := ModelType.of(config)) is not None:
        return next(known.doubts(config), None)
    at = f"{TEXT}." * (_entry(config.get("model_type")) is not None)
    name = (_part(config, TEXT) if at else config).get("model_type")
    return (
        f"the type {name} is not understood. If it is built like one that is, such as llama, set config.{at}model_type."
    )


def _value_of(fixed: object, config: Config) -> object:
    return config.get(fixed, fixed) if isinstance(fixed, str) else fixed


def _part(config: Config, name: str) -> Config:
    return part if isinstance(part := config.get(name), Mapping) else {}


def _entry(name: object) -> ModelType | None:
    if (entry := _table().get(_SAME_AS.get(str(name), str(name)))) is None:
        return None
    sections = {name: Section(**section) for name, section in entry["sections"].items()}
    return ModelType(sections, frozenset(entry["traits"]), frozenset(entry["keys"]))


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(TABLE.read_text(encoding="utf-8")))
