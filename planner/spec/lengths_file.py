"""A file with the lengths of a dataset's documents."""

import os
import re
from pathlib import Path

from planner.errors import SpecError, printable
from planner.spec import values
from planner.spec.files import read_text


def read_document_lengths(path: Path) -> list[int]:
    """One on each line, or a list as Python and JSON write it. An empty document is left out."""
    lines = [line.partition("#")[0].strip() for line in read_text(Path(os.path.expanduser(path))).splitlines()]
    # In a column of numbers, 12,345 is one of them.
    is_column = sum(map(bool, lines)) > 1 and not any("[" in line for line in lines)
    separators = re.compile(r'[\s"]+|,(?!\d{3}\b)' if is_column else r'[][\s",]+')
    parse, lengths = values.whole(0, values.MAX_TOKENS), []
    for number, line in enumerate(lines, 1):
        try:
            lengths += [parse(word) for word in separators.split(line) if word]
        except ValueError as error:
            raise SpecError(printable(f"{path}:{number}: A length {error}")) from None
    if not any(lengths):
        raise SpecError(printable(f"{path} has no lengths. Write the tokens of each document on a line."))
    return [length for length in lengths if length]
