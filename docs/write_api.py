"""Write api.md from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import planner
import runtime

HEAD = """# API reference

Only these names are public. `make docs` generates this page from their docstrings.
Every rank of the group must call a function that is marked *collective*. The entries omit these common arguments:

- `plan`: in a function on a rank's shards, it must be [bound to the batch](spec.md#binding-a-batch).
- `sequence`, `name`: which sequence or attention layer type, if the spec has several.
- `dim`: the token dim.
"""
STATED_IN_HEAD = {
    "plan: A plan that is bound to the batch.",
    "sequence: The sequence, where the spec has several.",
    "sequence: Which of the spec's sequences. Optional where there is only one.",
    "name: The layer type, where the spec has several.",
    "dim: The dim of the tokens.",
}
EMPTY_SECTIONS = {"Args:", "Returns:\n    None.", "Raises:\n    Nothing of its own."}


def entry(name, value):
    prose, *sections = re.split(r"\n\n(?=(?:Args|Returns|Raises|Example):\n)", inspect.getdoc(value))
    if not sections:
        return f"\n## `{name}`\n\n{prose}\n"
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    call = f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"
    sections = ["\n".join(line for line in each.split("\n") if line.strip() not in STATED_IN_HEAD) for each in sections]
    body = "\n\n".join([call, *(each for each in sections if each not in EMPTY_SECTIONS)])
    return f"\n## `{name}`\n\n{prose}\n\n```\n{body}\n```\n"


def reference():
    parts = [HEAD]
    for package in (planner, runtime):
        for name in package.__all__:
            value = getattr(package, name)
            parts.append(entry(f"{package.__name__}.{name}", value))
            members = vars(value).items() if inspect.isclass(value) else ()
            parts += [entry(f"{name}.{key}", member) for key, member in members if key[0] != "_" and member.__doc__]
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference())
