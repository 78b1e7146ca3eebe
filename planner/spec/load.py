"""From a path, a shipped name or a dict, with `--set` overrides, to a resolved spec."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from planner.errors import Problem, ProblemsError, SpecError, printable
from planner.spec import saved, yaml_reader
from planner.spec.config_sizes import config_sizes, overlaid, stored_bits
from planner.spec.files import find_spec, read_text
from planner.spec.hardware import inline_hardware
from planner.spec.hf_config import doubt_about_layers, fill_from_config, read_config, whole_towers
from planner.spec.model_types import main_model, with_defaults
from planner.spec.resolve import resolve
from planner.spec.schema import Spec
from planner.spec.validate import validate
from planner.spec.yaml_reader import Origin

Source = str | os.PathLike[str] | Mapping[str, Any]


@contextmanager
def located(origin: Origin) -> Iterator[None]:
    """Give the problems raised inside their file and line."""
    try:
        yield
    except ProblemsError as error:
        raise SpecError("\n".join(map(origin.locate, error.problems))) from None


def load(source: Source, overrides: Iterable[str] = ()) -> tuple[Spec, Origin]:
    """The spec as it was typed, filled in from its `model`. It has been checked to resolve."""
    origin, folder = Origin(), Path()
    if isinstance(source, Mapping):
        data: Any = dict(source)
    elif isinstance(source, str | os.PathLike):
        path = find_spec(source)
        origin.name, folder = str(path), path.parent
        data, origin.lines = yaml_reader.parse(read_text(path), origin.name)
    else:
        raise SpecError(f"A spec is a path, a shipped name or a dict, not {type(source).__name__}.")
    with located(origin):
        if data is None:
            raise ProblemsError(Problem((), "is empty. The smallest spec is `topology: {cp: 2}`."))
        is_plan = saved.is_plan(data)
        if is_plan:
            data = saved.spec_of_plan(data)
            origin.lines = {path[1:]: line for path, line in origin.lines.items() if path[0] == "spec"}
        data = with_overrides(data, overrides, origin)
        spec = validate(Spec, inline_hardware(data, folder))
        # A saved plan already holds what its model filled in, and opens without the network.
        if spec.model is not None and (not is_plan or ("model",) in origin.typed):
            config = overlaid(main_model(read_config(spec.model, folder)), {} if is_plan else spec.config or {})
            spec, origin.notes = _filled(spec, config, origin), whole_towers(config)
        elif spec.config is not None and not is_plan:
            spec = _filled(spec, spec.config, origin)
        resolve(spec)
    return spec, origin


def _filled(spec: Spec, config: Mapping[str, Any], origin: Origin) -> Spec:
    training, config = spec.training, with_defaults(config)
    origin.doubt = doubt_about_layers(config)
    if training.frozen_bits is None and (bits := stored_bits(config)):
        training = training.model_copy(update={"frozen_bits": bits})
    return fill_from_config(spec, config).model_copy(update={"config": config_sizes(config), "training": training})


def with_overrides(data: Any, overrides: Iterable[str], origin: Origin) -> Any:
    """A spec's data after each KEY=VALUE. Their keys are added to `origin.typed`."""
    for override in overrides:
        data = _override(data, override, origin)
    return data


def _override(data: Any, override: str, origin: Origin) -> Any:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise SpecError(printable(f"--set: {override} is not KEY=VALUE. Write it like --set topology.cp=4."))
    origin.typed.add(path)

    def put(section: Any, keys: tuple[str, ...]) -> Any:
        if not keys:
            return yaml_reader.parse(text, f"--set {key}")[0]
        section = section if isinstance(section, dict) else {}
        return section | {keys[0]: put(section.get(keys[0]), keys[1:])}

    return put(data, path)
