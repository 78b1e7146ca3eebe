"""Fill in a spec from a model's config.json, and refuse what the spec says against it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from planner.errors import Problem, ProblemsError, suggest
from planner.spec.files import read_text
from planner.spec.hf_families import FAMILIES, read_sections
from planner.spec.hf_text import Config
from planner.spec.model_types import doubt_about, main_model
from planner.spec.schema import Attention, Sequence, Spec
from planner.spec.validate import validate

_BY_HAND = "type the shapes in its place, like `attention: {decoder: {heads: 32, kv_heads: 8, head_dim: 128}}`"
_WITHOUT_ATTENTION = ("rwkv", "xlstm")
_TOWER_CONFIGS = ("vision_config", "audio_config")
_WHOLE = re.compile(r"\s*[0-9]{1,18}(\.0*)?\s*")
_MAX_LAYERS = 1 << 16
_FACTS = (
    "sequence",
    "kv_sequence",
    "layers",
    "heads",
    "kv_heads",
    "head_dim",
    "value_dim",
    "window",
    "chunk",
    "latent_dim",
    "rope_dim",
)


def read_config(model: str, folder: Path) -> Config:
    """`model` is a folder or a file, beside the spec or else in the working directory, or a hub name."""
    places = [base / os.path.expanduser(model) for base in (folder, Path())]
    path = next((place for place in places if os.path.exists(place)), None) or _download(model)
    try:
        config = json.loads(read_text(path / "config.json" if path.is_dir() else path))
    except (ValueError, RecursionError) as error:
        _fail(f"is {model}, whose config.json is unreadable ({str(error).rstrip('.')}). Fix it, or {_BY_HAND}.")
    if not isinstance(config, dict):
        _fail(f"is {model}, whose config.json is not a mapping. Fix it, or {_BY_HAND}.")
    try:
        return dict(with_whole_numbers(config))
    except RecursionError:
        _fail(f"is {model}, whose config.json is nested too deeply. Fix it, or {_BY_HAND}.")


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import, and most specs do without.

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub client raises errors of several unrelated families.
        _fail(
            f"is {model}, which is no folder here, and its config.json could not be fetched "
            f"({type(error).__name__}). Name a folder that holds it, or {_BY_HAND}."
        )


def describe(config: Config, *, all_towers: bool = False) -> Spec:
    """The sequences, attention and tensors of a model, as a spec for one rank.

    all_towers: also those of a config from which a text model can be loaded too.
    """
    config = with_whole_numbers(config)
    if (name := config.get("model_type")) in _WITHOUT_ATTENTION:
        _fail(f"is of type {name}, which has no attention to plan. Remove it and {_BY_HAND}.")
    if "_class_name" in config:
        _fail(f"is {config['_class_name']} of diffusers, whose config is not read. Remove it: apply finds its layers.")
    _check_layers(config)
    try:
        return validate(Spec, {"topology": {"cp": 1}, **read_sections(config, all_towers=all_towers)})
    except KeyError as error:
        _fail(f"has a config.json without {error}. Fix it, or {_BY_HAND}.")
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        _fail(f"has a config.json with unusable sizes ({str(error).splitlines()[0]}). Fix it, or {_BY_HAND}.")


def whole_towers(config: Config) -> list[str]:
    """A sentence for each tower that is not split."""
    config = main_model(config)
    family = FAMILIES.get(str(config.get("model_type")))
    whole = [] if family and family.towers else [key for key in _TOWER_CONFIGS if config.get(key)]
    return [f"Its {key.removesuffix('_config')} tower runs whole on each rank, and is not counted." for key in whole]


def doubt_about_layers(config: Config) -> str | None:
    """Why `describe` may be wrong about a config that has its defaults, or None."""
    family, text = FAMILIES.get(str(config.get("model_type"))), config.get("text_config") or config
    is_family = family is not None and (not family.open or text.get("model_type", family.decoder) in FAMILIES)
    return None if is_family else doubt_about(config)


def with_whole_numbers(value: Any, key: str = "") -> Any:
    """A config in which a size that was saved as "4096" or 4096.0 is 4096."""
    if isinstance(value, Mapping):
        return {name: with_whole_numbers(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [with_whole_numbers(item, key) for item in value]
    if isinstance(value, str) and not key.endswith(("type", "name", "version")) and _WHOLE.fullmatch(value):
        return int(value.partition(".")[0])
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_layers(config: Config) -> None:
    """The families list their layers one by one."""
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in section.items():
            if str(key).endswith(("layer", "layers", "depth")) and isinstance(value, int) and value > _MAX_LAYERS:
                _fail(f"has a config.json with {value:,} for {key}. The limit is {_MAX_LAYERS:,} layers.")


def fill_from_config(spec: Spec, config: Config, *, loaded: bool = False) -> Spec:
    """The spec with the model's entries. What was typed adds choices, and must agree on the facts.

    loaded: it is the config of a model in memory, which so has all the towers that the config lists.
    """
    model = describe(config, all_towers=loaded or len(spec.sequences) > 1)
    problems = [
        Problem(("sequences", name), f"is not a sequence of the model. {suggest(name, model.sequences)}")
        for name in spec.sequences
        if name not in model.sequences
    ]
    attention = {}
    unused = {name: typed for name, typed in spec.attention.items() if name not in model.attention}
    for name, found in model.attention.items():
        if name not in spec.attention:
            # An entry under a name of the user's own stands for the layer type that it describes.
            fitting = (own for own, typed in unused.items() if not _conflicts(own, typed, found))
            name = next(fitting if len(model.attention) > 1 else iter(unused), name)
            unused.pop(name, None)
        typed = spec.attention.get(name, Attention())
        problems += _conflicts(name, typed, found)
        attention[name] = found.model_copy(update=typed.model_dump(exclude_none=True))
    problems += [
        Problem(("attention", name), f"describes no layer of the model. {suggest(name, model.attention)}")
        for name in unused
    ]
    problems += [
        Problem(("tensors", name, "dims"), f"differ from the model's. Write [{', '.join(found.dims)}].")
        for name, found in model.tensors.items()
        if spec.tensors.get(name, found).dims != found.dims
    ]
    problems += [
        Problem(("sequences", name, "feeds"), "differs from the model's. Remove the key.")
        for name, found in model.sequences.items()
        if spec.sequences.get(name, found).feeds not in (None, found.feeds)
    ]
    problems += [
        Problem(("mixers", name), "differs from the model's. Remove the entry.")
        for name, typed in spec.mixers.items()
        if typed.model_copy(update={"sequence": typed.sequence or "text"}) not in model.mixers.values()
    ]
    if problems:
        raise ProblemsError(*problems)
    sequences = {name: _merged(spec.sequences.get(name, Sequence()), found) for name, found in model.sequences.items()}
    tensors = model.tensors | spec.tensors
    return spec.model_copy(
        update={"sequences": sequences, "attention": attention, "mixers": model.mixers, "tensors": tensors}
    )


def _merged(typed: Sequence, found: Sequence) -> Sequence:
    """The model's own length is a default, and the modules that it needs gathered cannot be left out."""
    length = typed.length or (None if typed.documents else found.length)
    gather = tuple(dict.fromkeys((*(found.gather or ()), *(typed.gather or ()))))
    return typed.model_copy(update={"length": length, "gather": gather or None, "feeds": found.feeds})


def _conflicts(name: str, typed: Attention, found: Attention) -> list[Problem]:
    facts: dict[str, Any] = {key: getattr(found, key) for key in _FACTS}
    facts["value_dim"] = found.value_dim or found.head_dim
    facts["kv_sequence"] = found.kv_sequence or found.sequence
    if typed.mask != "general":
        facts["mask"] = found.mask
    return [
        Problem(("attention", name, key), f"is {own}, but the model has {fact or 'none'}. Remove the key.")
        for key, fact in facts.items()
        if (own := getattr(typed, key)) not in (None, fact)
    ]


def _fail(text: str) -> NoReturn:
    raise ProblemsError(Problem(("model",), text)) from None
