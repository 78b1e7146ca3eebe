"""The planner's errors, and the words that they are made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

KeyPath = tuple[str | int, ...]


class SpecError(ValueError):
    """A spec cannot be compiled or bound. Each line of the message gives a place, a key and a fix."""


class VerificationError(RuntimeError):
    """A plan would compute the wrong thing or hang. That is a fault of the planner, never of the spec."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault of a spec. `text` continues a sentence that begins with the key."""

    path: KeyPath
    text: str

    def __str__(self) -> str:
        return printable(f"{dotted(self.path) or 'The spec'} {self.text}")


class TooLargeError(SpecError):
    """A plan whose tables would fill the memory."""


class ProblemsError(SpecError):
    """Faults known by their keys. Whoever knows the file adds the lines."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def suggest(word: str, choices: Iterable[str]) -> str:
    """The mend for a word that is not among the choices."""
    choices = list(choices)
    if not choices:
        return "Remove it."
    nearest = get_close_matches(word.lower(), choices, n=1)
    return (f"Did you mean {nearest[0]}? " if nearest else "") + f"Use {either(choices)}."
