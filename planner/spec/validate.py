"""Check plain data against the schema, and word pydantic's findings for people."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from planner.errors import KeyPath, Problem, ProblemsError, dotted, suggest
from planner.spec.values import shown

Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of names to entries",
    "tuple_type": "a list, like [batch, text]",
    "string_type": "text",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}
_EXAMPLES = {"topology": "topology: {cp: 2}", "cp": "cp: 2", "dims": "dims: [batch, text]", "kind": "kind: delta_rule"}


def validate(model: type[Model], data: Any, at: KeyPath = (), *, noun: str = "a spec") -> Model:
    """Raise every fault at once. `at` is where `data` stands in a spec."""
    try:
        return model.model_validate(dict(data) if isinstance(data, Mapping) else data)
    except ValidationError as error:
        found = error.errors(include_url=False)
    raise ProblemsError(*(Problem((*at, *each["loc"]), _word(model, each, noun)) for each in found))


def _word(root: type[BaseModel], error: ErrorDetails, noun: str) -> str:
    path, kind = error["loc"], error["type"]
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "missing":
        return f"is missing. Add it, like `{_EXAMPLES.get(str(path[-1]), f'{path[-1]}: ...')}`."
    if kind == "extra_forbidden":
        return f"is not a key of {dotted(path[:-1]) or noun}. {_mend_key(root, path)}"
    if kind in _EXPECTED:
        return f"is {shown(error['input'])}. Write {_EXPECTED[kind]}."
    return f"is {shown(error['input'])}. {error['msg']}."


def _mend_key(root: type[BaseModel], path: KeyPath) -> str:
    key = str(path[-1])
    for name in root.model_fields:
        section = _section(root, (name,))
        if len(path) == 1 and section is not None and key in section.model_fields:
            return f"Indent it under {name}."
    section = _section(root, path[:-1])
    return suggest(key, section.model_fields if section else ())


def _section(root: type[BaseModel], path: KeyPath) -> type[BaseModel] | None:
    """The model that describes the mapping at a path."""
    found: Any = root
    for key in path:
        named_entries = get_args(found)
        found = named_entries[-1] if named_entries else found.model_fields[key].annotation
        if isinstance(found, UnionType):
            found = get_args(found)[0]
    return found if isinstance(found, type) and not get_args(found) and issubclass(found, BaseModel) else None
