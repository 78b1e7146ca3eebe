"""The `planner import` command."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from planner.cli.megatron import import_spec
from planner.errors import SpecError, printable
from planner.spec.files import read_text, write_whole

# A pasted command line begins with a flag or with one of these, and not with a script.
_LAUNCHER = re.compile(r"-.*|\w+=.*|torchrun|python[\d.]*|deepspeed|msrun|.*\.py|\S+ .*--.*", re.DOTALL)


def import_flags(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[SCRIPT] [FLAGS]", help="A launch script, flags, or a script and flags that override it."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to the terminal.")
    ] = None,
) -> None:
    """Write the spec for the flags of a MindSpeed or Megatron launch. The script is read, and never run."""
    if output is not None and output.is_file():
        raise SpecError(printable(f"{output} exists. Remove it, or choose another name."))
    if _LAUNCHER.fullmatch(words[0]) and not words[0].endswith(".sh"):
        text, left = import_spec(None, "the command line", words)
    else:
        text, left = import_spec(read_text(Path(words[0])), words[0], words[1:])
    if output is None:
        sys.stdout.write(text)
    else:
        write_whole(output, text)
    for line in left:
        print(line, file=sys.stderr)
