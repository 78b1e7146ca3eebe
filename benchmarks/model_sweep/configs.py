"""Write the table of the model types whose config.json the planner reads right.

    python -m benchmarks.model_sweep.configs [TYPE ...] [--resume FOLDER]

Each type's default config is set beside the model that transformers builds on the meta device. Then each key in turn is
left out and changed. Where the two no longer agree, the table holds the key to its value.
"""

import argparse
import copy
import inspect
import json
import logging
import re
import sys
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from benchmarks.model_sweep.tiny import TASKS
from planner.errors import ProblemsError, SpecError
from planner.job.architecture import TRAITS, Architecture, UnknownSizeError, architecture_of
from planner.job.blocks import AttentionBlock, Experts, Recurrent
from planner.spec.config_sizes import config_sizes
from planner.spec.hf_config import fill_from_config
from planner.spec.hf_families import FAMILIES
from planner.spec.model_types import LAYER_TYPES, TABLE, TEXT, ModelType, Section, may_be_a_size
from planner.spec.resolve import resolve
from planner.spec.schema import Spec

TOLERANCE = 0.01
# The class that a config stands for comes first.
_CLASSES = (
    {"t5": "T5ForConditionalGeneration", "whisper": "WhisperForConditionalGeneration", "vit": "ViTModel"},
    {"qwen2_audio": "Qwen2AudioForConditionalGeneration"},
    *(TASKS[task] for task in ("image-text", "causal", "masked")),
)
TYPES = sorted({name for table in _CLASSES for name in table})
# Some default configs cannot be built without these.
_UNSET = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
}
_SECTIONS = (TEXT, "vision_config", "audio_config")
_TOWER = re.compile("vis|audio|image|vit|project|connector|patch")
# Masks that the general rules do not read.
_OTHER_MASKS = re.compile("window_size|attention_window|attention_types?$|local_attention|^index|sparse_|compress")
_NO_EFFECT = re.compile("_ids?$|token_index|act|version|model_type|dtype|label|rope|name_or|func|method|architectures")
_RULES = "".join(path.read_text() for path in (*TABLE.parent.glob("hf_*.py"), Path(inspect.getfile(Architecture))))


class Built(NamedTuple):
    """The parameters of a model, and the layers of its language model by kind."""

    parameters: float
    attention: int
    windowed: int
    recurrent: int
    experts: int

    def agrees(self, other: "Built | None") -> bool:
        return other is not None and abs(other[0] / self[0] - 1) <= TOLERANCE and self[1:] == other[1:]


def classes_of(name: str) -> list[str]:
    return list(dict.fromkeys(x if isinstance(x := table[name], str) else x[0] for table in _CLASSES if name in table))


def default_config(name: str) -> dict[str, Any]:
    config = json.loads(json.dumps(transformers.AutoConfig.for_model(name).to_dict()))
    if built(config, classes_of(name)[0]) is None or config.get("num_experts_per_tok", 1) is None:
        config |= {key: size for key, size in _UNSET.items() if config.get(key, 0) is None}
    return config


def _parsed(config: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _model(config: dict[str, Any], cls: str) -> Any:
    with torch.device("meta"):
        return getattr(transformers, cls)._from_config(_parsed(config))


def built(config: dict[str, Any], cls: str) -> Built | None:
    """None where transformers refuses the config."""
    try:
        model = _model(config, cls)
        model.tie_weights()
    except Exception:
        return None
    is_tower = _TOWER.search if "vision_config" in config or "audio_config" in config else lambda _: False
    modules = [module for name, module in model.named_modules() if not is_tower(name)]
    recurrent = [m for m in modules if any(type(x) is nn.Conv1d and x.groups > 1 for x in m.children())]
    attention = [m for m in _innermost(modules, "Attention$|MLA$") if m not in recurrent]
    text = model.config.get_text_config()
    text.allow_global_per_layer_attribute_access = True
    kinds, source = getattr(text, "layer_types", None), inspect.getsource(sys.modules[type(model).__module__])
    if kinds and set(kinds) != {"attention"}:
        limits = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
        windowed = sum(bool(getattr(text, limits[kind], None)) for kind in kinds if kind in limits)
    else:
        has_window = getattr(text, "sliding_window", None) and (TEXT in config or "sliding_window" in source)
        windowed = len(attention) * bool(has_window)
    count = sum(parameter.numel() for parameter in model.parameters())
    return Built(count, len(attention), windowed, len(recurrent), len(_innermost(modules, "Experts$")))


def _innermost(modules: list[nn.Module], pattern: str) -> list[nn.Module]:
    found = [module for module in modules if re.search(pattern, type(module).__name__)]
    return [outer for outer in found if not any(re.search(pattern, type(m).__name__) for m in [*outer.modules()][1:])]


def planned(spec: Spec, architecture: Architecture) -> Built:
    stacks = [stack for stack in architecture.stacks if stack is architecture.decoder or not _has_towers(spec)]
    blocks = [block for stack in stacks for count, layer in stack.runs for block in layer * count]
    attention, recurrent, experts = (
        [x for x in blocks if isinstance(x, k)] for k in (AttentionBlock, Recurrent, Experts)
    )
    layers = [spec.attention[x.layer_type] for x in attention if x.layer_type in spec.attention]
    windowed = sum(bool(layer.window or layer.chunk) for layer in layers)
    return Built(architecture.parameters, len(attention), windowed, len(recurrent), len(experts))


def _has_towers(spec: Spec) -> bool:
    return not {"vision_config", "audio_config"}.isdisjoint(spec.config or ())


def _read(config: dict[str, Any], known: ModelType) -> Built | None:
    """None where the rules refuse the config themselves."""
    with suppress(ProblemsError, SpecError, UnknownSizeError):
        config = known.filled(config)
        spec = Spec.model_validate({"topology": {"cp": 1}, "config": config})
        spec = resolve(fill_from_config(spec, config))
        return planned(spec, architecture_of(spec, config_sizes(config), known.traits))
    return None


def _with(
    config: dict[str, Any], section: str, changes: dict[str, Any], without: tuple[str, ...] = ()
) -> dict[str, Any]:
    own = {key: value for key, value in (config[section] if section else config).items() if key not in without}
    return config | {section: own | changes} if section else own | changes


def _other_values(key: str, value: object) -> list[object]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        is_depth = "layer" in key or "depth" in key
        return [x for x in ((value // 2, value + 1) if is_depth else (4 * value, 2 * value, 2)) if x not in (0, value)]
    if isinstance(value, list) and value:
        half = len(value) // 2
        return [
            x for x in ([value[0]] * half + value[half:], [value[-1]] * half + value[half:], value[:-1]) if x != value
        ]
    return [1024, 2, [1]] if value is None else []


class Trial:
    """One model type. models: the results of `built` so far, by config."""

    def __init__(self, name: str, models: dict[str, Any]) -> None:
        self.name, self.models, self.config = name, models, default_config(name)
        self.sections = ["", *(key for key in _SECTIONS if isinstance(self.config.get(key), dict))]
        self.classes = classes_of(name)

    def built(self, config: dict[str, Any], index: int = 0) -> Built | None:
        key = f"{self.classes[index]} {hash_of(config)}"
        if key not in self.models:
            self.models[key] = built(config, self.classes[index])
        return self.models[key] and Built(*self.models[key])

    def entry(self) -> dict[str, Any] | None:
        text = self.config.get(TEXT) or self.config
        is_family = self.name in FAMILIES or text.get("model_type") in FAMILIES
        odd = set(text.get("layer_types") or ()) - set(LAYER_TYPES)
        masks = [
            key for key, value in text.items() if value and _OTHER_MASKS.search(key) and not _NO_EFFECT.search(key)
        ]
        masks = [key for key in masks if key not in _RULES or key.startswith("index")]
        if (model := self.built(self.config)) is None or (not is_family and (odd or masks)):
            return None
        sections = {name: self._section(name, is_family) for name in self.sections}
        if (known := self._with_traits(sections, model)) is None:
            return None
        sections = {name: self._tried(name, known) for name in self.sections}
        for tower in (name for name in self.sections if name not in ("", TEXT)):
            if not self._holds(_with(self.config, "", {}, (tower,)), known):
                sections[""]["needed"].append(tower)
        odd |= {
            kind for name in self.sections[1:] if name != TEXT for kind in self.config[name].get("layer_types") or ()
        }
        others = filter(None, (self.built(self.config, index) for index in range(1, len(self.classes))))
        if not all(map(model.agrees, others)):
            sections[""]["needed"].append("architectures")
            sections[""]["fixed"]["architectures"] = self.classes[:1]
        sections = {name: {key: x for key, x in section.items() if x} for name, section in sections.items()}
        plan = getattr(self._config_of(TEXT * (TEXT in self.sections)), "base_model_ep_plan", None) or {}
        traits = known.traits | ({"ep plan"} if "ep_dispatch_experts" in plan.values() else set())
        return {"traits": sorted(traits), "keys": sorted(self._keys() | odd), "sections": sections}

    def _config_of(self, section: str) -> Any:
        return getattr(_parsed(self.config), section) if section else _parsed(self.config)

    def _section(self, name: str, is_family: bool) -> Section:
        """A tower's defaults are those of its own class, whatever the model's default config has."""
        own = self._config_of(name)
        found = {key: each.default for key, each in inspect.signature(type(own).__init__).parameters.items()}
        defaults = {key: x for key, x in found.items() if isinstance(x, int | str | tuple) and f'"{key}"' in _RULES}
        defaults = {key: x for key, x in defaults.items() if not _NO_EFFECT.search(key)}
        if "tie_word_embeddings" not in found and getattr(own, "tie_word_embeddings", False):
            defaults["tie_word_embeddings"] = True
        if "attn_layer_indices" in found:
            defaults["attn_layer_indices"] = []
        if self.name in TASKS["masked"] and not (name or is_family):
            defaults["is_causal"] = False
        if name not in ("", TEXT):
            defaults["model_type"] = own.model_type
        return Section(own.model_type * (name == TEXT), json.loads(json.dumps(defaults)))

    def _with_traits(self, sections: dict[str, Section], model: Built) -> ModelType | None:
        """The fewest traits that come as near as any."""
        tables = _model(self.config, self.classes[0]).named_modules()
        learned = any(re.search("position|wpe", name) and not _TOWER.search(name) for name, m in tables if _is_table(m))
        options = [x for x in TRAITS if self.sections[1:] or not x.startswith("tower")]
        if self.name not in (*TASKS["masked"], "vit", "modernbert-decoder"):
            options.remove("head transform")
        best, least = None, TOLERANCE + 0.0005
        for traits in (each for count in range(4) for each in combinations(options, count)):
            known = ModelType(sections, frozenset((*traits, *["positions"] * learned)))
            found = _read(self.config, known)
            if model.agrees(found) and (error := abs(found.parameters / model.parameters - 1)) < least - 0.0005:
                best, least = known, error
        return best

    def _tried(self, name: str, known: ModelType) -> dict[str, Any]:
        given, fixed, needed = self.config[name] if name else self.config, {}, []
        keys = [key for key in given if key not in _SECTIONS and not _NO_EFFECT.search(key)]
        declared = inspect.signature(type(self._config_of(name)).__init__).parameters
        derived = [
            key for key in keys if given[key] is not None and getattr(declared.get(key), "default", None) is None
        ]
        for key in keys:
            without = _with(self.config, name, {}, (key,))
            if given[key] is not None and f'"{key}"' in _RULES and not self._holds(without, known, may_refuse=True):
                needed.append(key)
        plain = _with(self.config, name, {}, tuple(key for key in derived if key not in needed))
        plain = plain if self._holds(plain, known) and self.built(plain) else self.config
        read = self._keys_read(plain)
        for key in (key for key in keys if key in read or f'"{key}"' in _RULES):
            changed = (_with(plain, name, {key: value}) for value in _other_values(key, given[key]))
            config = next((each for each in changed if self.built(each)), None)
            if config is None:
                # A size that cannot change alone follows from others.
                follows = given[key] and not isinstance(given[key], str)
                is_right = follows or f'"{key}"' in _RULES or not may_be_a_size(key)
            else:
                is_right = self._holds(config, known, may_refuse=True)
            if not is_right:
                is_width = key != "hidden_size" and "embed" in key and given[key] == given.get("hidden_size")
                fixed[key] = "hidden_size" if is_width else given[key]
        return asdict(known.sections[name]) | {
            "fixed": config_sizes(fixed) | {k: 0 for k in fixed if not fixed[k]},
            "needed": needed,
        }

    def _holds(self, config: dict[str, Any], known: ModelType, *, may_refuse: bool = False) -> bool:
        with suppress(Exception):
            if _parsed(config).to_dict() == _parsed(self.config).to_dict():
                self.models[f"{self.classes[0]} {hash_of(config)}"] = self.built(self.config)
        model, found = self.built(config), _read(config, known)
        return model is None or model.agrees(found) or (may_refuse and found is None)

    def _keys_read(self, config: dict[str, Any]) -> set[str]:
        """The words in the code of the model and of its parts."""
        if (key := f"{self.name} words") not in self.models:
            files = {type(m).__module__ for m in _model(config, self.classes[0]).modules()}
            files |= {type(self._config_of(name)).__module__ for name in self.sections}
            source = "".join(inspect.getsource(sys.modules[x]) for x in files if x.startswith("transformers.models."))
            self.models[key] = sorted(set(re.findall(r'(?:config\.|self\.|")(\w+)', source)) | {"tie_word_embeddings"})
        return set(self.models[key])

    def _keys(self) -> set[str]:
        """Those that it saves, and older spellings that both transformers and the rules read."""
        saved = {key for name in self.sections for key in (self.config[name] if name else self.config)}
        spellings = {
            key for name in self.sections for pair in self._config_of(name).attribute_map.items() for key in pair
        }
        older = {key for key in self._keys_read(self.config) if f'"{key}"' in _RULES}
        return set(filter(may_be_a_size, saved | spellings | older))


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.weight.requires_grad


def hash_of(config: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(config, sort_keys=True).encode())


def _entry_of(name: str, folder: Path | None) -> dict[str, Any] | None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    path = folder and folder / f"{name}.json"
    try:
        trial = Trial(name, json.loads(path.read_text()) if path and path.exists() else {})
    except Exception:  # It has no default config.
        return None
    entry = trial.entry()
    if path:
        path.write_text(json.dumps(trial.models))
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="only these are tried again")
    parser.add_argument("--resume", type=Path, help="a folder that keeps the sizes of the built models")
    options = parser.parse_args()
    names = options.types or TYPES
    table = json.loads(TABLE.read_text()) if options.types else {}
    with ProcessPoolExecutor() as pool:
        table |= zip(names, pool.map(_entry_of, names, [options.resume] * len(names)), strict=True)
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(table.items()) if entry]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(lines)} of {len(TYPES)} types are understood.")


if __name__ == "__main__":
    main()
