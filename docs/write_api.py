"""Write api.md from the docstrings of the public names."""

import inspect
from pathlib import Path

import planner
import runtime

HEAD = "# API reference\n\nOnly these names are public. `make docs` writes this page from their docstrings.\n"


def entry(name, value):
    text = inspect.getdoc(value)
    prose, _, sections = text.partition("\n\nArgs:")
    call = ""
    if sections:
        signature = inspect.signature(value)
        plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
        call = f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"
        call = f"\n```\n{call}\n\nArgs:{sections}\n```\n"
    return f"\n## `{name}`\n\n{prose}\n{call}"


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
