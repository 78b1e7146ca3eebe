"""Text that remembers where it was written, and whether only running the script could tell its value."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Token:
    """line: 0 on the command line. unresolved: why the text may be another, as a sentence without its full stop."""

    text: str
    line: int
    unresolved: str | None = None


Value = list[Token]


def joined(value: Value) -> str:
    return "".join(piece.text for piece in value)


def unresolved_in(value: Value) -> str | None:
    return next((piece.unresolved for piece in value if piece.unresolved), None)


def split_words(value: Iterable[Token]) -> list[Token]:
    """Split at blanks, quoted or not: no flag that is read has one in its value, and `bash -c` splits again.

    A # that begins a word hides the rest of its line, as whoever wrote it into a string of flags meant it to.
    """
    words: list[Value] = [[]]
    hidden = False
    for piece in value:
        line = piece.line
        for part in re.findall(r"\n|[^\S\n]+|\S+", piece.text):
            hidden = part != "\n" and (hidden or (part[0] == "#" and not words[-1]))
            if part.isspace():
                words += [[]] if words[-1] else []
                line += part == "\n" and line > 0
            elif not hidden:
                words[-1].append(Token(part, line, piece.unresolved))
    found = (Token(joined(word).strip("\"'\\"), word[0].line, unresolved_in(word)) for word in words if word)
    return [word for word in found if word.text]
