"""The file format of a saved plan: the resolved spec, which is compiled again when it is loaded."""

import json
from typing import Any

from planner.errors import Problem, ProblemsError, suggest
from planner.spec.schema import Spec
from planner.spec.values import shown

_FORMAT = "seqplan plan"
_VERSION = 1
_KEYS = ("format", "version", "spec")


def dump_plan(spec: Spec) -> str:
    keys = spec.model_dump(mode="json", exclude_none=True, exclude=set() if spec.mixers else {"mixers"})
    data = {"format": _FORMAT, "version": _VERSION, "spec": keys}
    return json.dumps(data, indent=2) + "\n"


def is_plan(data: Any) -> bool:
    return isinstance(data, dict) and ("format" in data or "spec" in data) and "topology" not in data


def spec_of_plan(data: dict[str, Any]) -> Any:
    again = "Compile the plan again from its spec."
    problems = [
        Problem((key,), f"is not a key of a plan file. {suggest(str(key), _KEYS)}") for key in data if key not in _KEYS
    ]
    if data.get("format") != _FORMAT:
        problems.append(Problem(("format",), f"is {shown(data.get('format'))}, not {_FORMAT}. {again}"))
    if str(data.get("version")).removesuffix(".0") != str(_VERSION):
        text = f"is {shown(data.get('version'))}, but this release reads plans of version {_VERSION}. Upgrade seqplan."
        problems.append(Problem(("version",), text))
    if not isinstance(data.get("spec"), dict):
        problems.append(Problem(("spec",), f"is {shown(data.get('spec'))}. {again}"))
    if problems:
        raise ProblemsError(*problems)
    return data["spec"]
