"""Read the words of a shell script, with their quotes and expansions. Nothing is ever run."""

import re
from bisect import bisect_right

from planner.cli.megatron.shell_tokens import Token, Value, joined, unresolved_in
from planner.cli.megatron.variables import Variables, unset
from planner.errors import SpecError, printable

_MAX_DEPTH = 32
_MAX_WORK = 1 << 22
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!]", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*|\d+|[@*])(?:\[[@*]\])?(:?[-=?+]|(?=\}))", re.ASCII)
_PLAIN = re.compile(r"[^\s\\'\"$`;&|()<>}]+|.", re.DOTALL)
WORD_ENDS = " \t\n;&|()<>"


class Scanner:
    """rereading: the words will be read again, by `eval` or `bash -c`, so single quotes protect nothing."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.at, self.variables, self.rereading = text, 0, Variables(), False
        self._name, self._depth, self._work = name, 0, 0
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    @property
    def line(self) -> int:
        return bisect_right(self._line_starts, self.at)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def error(self, line: int, text: str) -> SpecError:
        return SpecError(printable(f"{self._name}:{line}: {text}"))

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise self.error(self.line, "The variables grow too large. Pass the flags themselves as arguments.")

    def read(self, ends: str, *, opened: str = "") -> Value:
        """Up to one of the characters `ends`. opened: the quote or bracket that it closes, and is taken too."""
        value: Value = []
        first, quoted = self.line, opened in ('"', "'")
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise self.error(first, f"Quotes and brackets are nested more than {_MAX_DEPTH} deep. Is this a script?")
        while self.at < len(self.text) and (c := self.text[self.at]) not in ends:
            line = self.line
            if opened == "'" and not self.rereading:
                value.append(Token(self._plain(), line))
            elif c == "\\":
                self.at += 2
                if (escaped := self.text[self.at - 1 : self.at]) == "$" and self.rereading:
                    self.at -= 1
                elif escaped != "\n":
                    value.append(Token(escaped, line))
            elif c == "$":
                value += self._expansion()
            elif c == "`":
                value += self._substitution("`", "`")
            elif c in "\"'" and not quoted:
                self.at += 1
                value += self.read(c, opened=c)
            elif c == "(" and opened == "(":
                self.at += 1
                value += [Token("(", line), *self.read(")", opened="("), Token(")", line)]
            elif c == "#" and opened == "(" and self.text[self.at - 1].isspace():
                self.at = (self.text.find("\n", self.at) + 1) or len(self.text)
            else:
                value.append(Token(self._plain(), line))
        if opened and self.at >= len(self.text):
            raise self.error(first, f"This {opened} is never closed. Fix the script.")
        self.at += bool(opened)
        self._depth -= 1
        return value

    def _plain(self) -> str:
        match = self.take(_PLAIN)
        assert match is not None, "it takes any character"
        return match[0]

    def _expansion(self) -> Value:
        line = self.line
        self.at += 1
        if self.text.startswith("((", self.at):
            self.at += 1
            return [self.variables.calculate(self.read(")", opened="("), line)]
        if self.text.startswith("(", self.at):
            return self._substitution("(", ")")
        if self.text.startswith("{", self.at):
            self.at += 1
            return self._braced(line)
        name = self.take(_NAME)
        return self.lookup(name[0], line) if name else [Token("$", line)]

    def _substitution(self, opening: str, closing: str) -> Value:
        line = self.line
        self.at += 1
        if opening == "`":
            self.at = (self.text.find("`", self.at) + 1) or len(self.text) + 1
            if self.at > len(self.text):
                raise self.error(line, "This ` is never closed. Fix the script.")
        else:
            self.read(closing, opened=opening)
        return [Token("$(...)", line, "It is the output of a command, and no command is run")]

    def _braced(self, line: int) -> Value:
        match, rest = self.take(_BRACED), self.read("}", opened="{")
        if match is None:
            return [Token("${...}", line, "It takes part of a variable, which only the shell can work out")]
        name, operator = match.groups()
        value = self.variables.values.get(name)
        absent = value is None or (operator.startswith(":") and not joined(value))
        if operator.endswith("+"):
            unresolved = unset(name) if value is None else unresolved_in(value)
            return [Token(p.text, p.line, p.unresolved or unresolved) for p in rest] if unresolved or not absent else []
        if absent and operator.endswith(("-", "=")):
            if operator.endswith("="):
                self.variables.set(name, rest)
            return rest
        return self.lookup(name, line)

    def lookup(self, name: str, line: int) -> Value:
        value = self.variables.values.get(name, [Token(f"${name}", line, unset(name))])
        self.spend(sum(len(piece.text) + 8 for piece in value))
        return value
