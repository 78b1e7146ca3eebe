"""The flags that a launch passes, and an account of those that did not reach the spec."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

from planner.cli.megatron.shell_tokens import Token, unresolved_in
from planner.errors import SpecError, printable

T = TypeVar("T")

_SHAPES = "seq-length|num-layers|hidden-size|num-attention-heads|group-query-attention|num-query-groups|kv-channels"
_OTHERS = "micro-batch-size|tensor-model-parallel-size|bf16|fp16|reset-attention-mask|calculate-per-sample-loss"
_ATTENTION = r"attention-mask-type|sliding-window.*|window-size|multi-(head-)?latent-attention"
_CP = r"(.*-)?(context-parallel|cp|ulysses|ring-attn|ring-attention)(-.*)?"
# The flags that bear on the spec. Each is either carried over or named.
_RELEVANT = re.compile(f"--({_SHAPES}|{_OTHERS}|{_ATTENTION}|{_CP})")


@dataclass(eq=False)
class Flag:
    word: Token
    values: list[Token] = field(default_factory=list)
    rival: "Flag | None" = None

    @property
    def unresolved(self) -> str | None:
        if self.rival is not None:
            return f"Another command gives it another value on line {self.rival.word.line}"
        unexpanded = "$" in "".join(value.text for value in self.values[:1])
        return unresolved_in([self.word, *self.values[:1]]) or (
            "Its variable is never expanded" if unexpanded else None
        )


class Flags:
    """commands: the script's. loose: the words of its variables, which count where no command has a flag."""

    def __init__(self, source: str, commands: list[list[Token]], loose: list[Token], arguments: list[Token]) -> None:
        self._source, self._read, self._left = source, set[str](), list[tuple[int, str]]()
        launches = [(words, flags) for words in commands if (flags := _flags_in(words))]
        self._flags: dict[str, Flag] = {} if launches else _flags_in(loose)
        for words, flags in launches:
            self._note_unknown_words(words)
            for name, flag in flags.items():
                first = self._flags.setdefault(name, flag)
                if [value.text for value in first.values] != [value.text for value in flag.values]:
                    first.rival = flag
        self._flags |= _flags_in(arguments)
        if not self._flags:
            raise SpecError(
                printable(
                    f"{source}: There is no flag of MindSpeed or Megatron here, such as --context-parallel-size. "
                    "Pass the script that starts the training, or its flags."
                )
            )

    def __contains__(self, name: str) -> bool:
        return name in self._flags

    def switch(self, name: str) -> bool:
        return self._certain(name) is not None

    def value(self, name: str, parse: Callable[[Any], T], *, needed: bool = False) -> T | None:
        """None where the flag is absent, or in doubt. needed: there is no spec without it, so doubt is an error."""
        flag = self._certain(name, needed=needed)
        return None if flag is None else self._parsed(name, parse, flag.values[0].text if flag.values else None)

    def values(self, name: str, parse: Callable[[Any], T]) -> list[T] | None:
        flag = self._certain(name)
        if flag is None:
            return None
        # A variable that the script does not set may follow the list, and has been reported on its own.
        texts = [text for value in flag.values if value.text[0] != "$" for text in value.text.split(",") if text]
        if unresolved := unresolved_in([value for value in flag.values if value.text[0] != "$"]):
            self.leave(name, f"{unresolved}.")
            return None
        return [self._parsed(name, parse, text) for text in texts or [""]]

    def leave(self, name: str, why: str) -> None:
        """Name a flag as not carried over, if it is there."""
        if name in self._flags:
            self._read.add(name)
            self._left.append((self._flags[name].word.line, f"{name} was not carried over. {why}"))

    def error(self, name: str, text: str) -> SpecError:
        return SpecError(printable(f"{self._place(self._flags[name].word.line)}{name} {text}"))

    def left_behind(self) -> list[str]:
        for name in [name for name in self._flags if name not in self._read]:
            hint = "Set `window` under `attention`: the keys seen, with the query's own." if "window" in name else ""
            hint = "Set `head_dim` and `value_dim` under `attention`." if "latent" in name else hint
            self.leave(name, hint or "A spec has no key for it.")
        return [f"{self._place(line)}{text}" for line, text in sorted(set(self._left))]

    def _certain(self, name: str, *, needed: bool = False) -> Flag | None:
        flag = self._flags.get(name)
        self._read.add(name)
        if flag is None or flag.unresolved is None:
            return flag
        mend = f"Pass {name} after the script's name to settle it."
        if needed:
            raise self.error(name, f"cannot be read. {flag.unresolved}. {mend}")
        self.leave(name, f"{flag.unresolved}. {mend}")
        return None

    def _parsed(self, name: str, parse: Callable[[Any], T], text: str | None) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise self.error(name, str(error)) from None

    def _note_unknown_words(self, words: list[Token]) -> None:
        for before, word in pairwise(words):
            is_value = before.text.startswith("-") and not re.search("ARG|OPT|FLAG|[@*]", word.text.upper())
            if word.unresolved and re.fullmatch(r"\$([\w@*]+|[({]\.\.\.[)}])", word.text) and not is_value:
                self._left.append((word.line, f"{word.text} may hold further flags. {word.unresolved}."))

    def _place(self, line: int) -> str:
        return f"{self._source}:{line}: " if line else ""


def _flags_in(words: list[Token]) -> dict[str, Flag]:
    """As in argparse, the last of a repeated flag counts."""
    flags: dict[str, Flag] = {}
    current = None
    for word in words:
        if word.text.startswith("--"):
            name, equals, value = word.text.partition("=")
            name, current = name.replace("_", "-"), Flag(word)
            if len(name) < 100 and _RELEVANT.fullmatch(name):
                flags[name] = current
            if equals:
                current.values, current = [Token(value.strip("\"'") or " ", word.line, word.unresolved)], None
        elif current is not None:
            current.values.append(word)
    return flags
