"""The commands of a shell script, with its variables filled in."""

import re

from planner.cli.megatron.scanner import WORD_ENDS, Scanner
from planner.cli.megatron.shell_tokens import Token, Value, joined, split_words

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_COMMENT = re.compile(r"#[^\n]*")
_SEPARATOR = re.compile(r"&&|\|\||;;|[\n;&|()]")
_HERE_DOCUMENT = re.compile(r"<<-?[ \t]*['\"\\]?([\w.-]+)['\"]?")
_REDIRECTION = re.compile(r"(?:\d?[<>]+[&|]?|&>+)[ \t]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]\n]{0,80}\])?(\+?)=", re.ASCII)
_ARITHMETIC = re.compile(r"\(\(")
_LINE = re.compile(r"[^\n]*\n?")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_DECLARING = ("export", "local", "declare", "readonly", "typeset")
# They set the variables that they name to values which only running them could tell.
_CHANGING = ("for", "read", "let", "getopts", "mapfile", "select")
_OPENING, _CLOSING, _TURNING = ("if", "case", "do", "{"), ("fi", "esac", "done", "}"), ("else", "elif")
_SILENT = ("echo", "printf", "[", "[[", "test", ":", "grep", "sed", "awk", *_DECLARING, *_CHANGING)


def read_script(text: str, name: str) -> tuple[list[list[Token]], list[Token]]:
    """The words of each command, and those that the variables hold at the end."""
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    # Blanks after a backslash cannot be seen, and whoever left them there meant the line to go on.
    script = _Script(Scanner(re.sub(r"\\[ \t]+\n", "\\\\\n", text), name))
    script.read()
    values = script.scanner.variables.values.values()
    return script.commands, [word for value in values for word in split_words(value)]


class _Script:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner, self.commands = scanner, list[list[Token]]()
        self._words: list[Value] = []
        self._here_documents: list[str] = []
        # What the assignments of this command replaced. Before a program, they last only as long as it does.
        self._replaced: dict[str, Value | None] = {}
        self._conditional = False

    def read(self) -> None:
        scanner = self.scanner
        while scanner.take(_BLANKS) and scanner.at < len(scanner.text):
            if comment := scanner.take(_COMMENT):
                # A flag that is commented out with its backslash leaves the command going on, as its writer meant.
                scanner.at += comment[0].endswith("\\") and bool(self._words)
            elif here := scanner.take(_HERE_DOCUMENT):
                self._here_documents.append(here[1])
            elif scanner.take(_REDIRECTION):
                scanner.read(WORD_ENDS)
            elif scanner.take(_ARITHMETIC):
                scanner.at -= 1
                self._lose(
                    re.findall(r"(?<!\w)(\w+) *(?:[-+*/%]?=(?!=)|\+\+|--)", joined(scanner.read(")", opened="(")))
                )
            elif separator := scanner.take(_SEPARATOR):
                self._end_command(separator[0])
            elif (not self._words or self._program in _DECLARING) and (assignment := scanner.take(_ASSIGNMENT)):
                self._assign(*assignment.groups())
            else:
                self._add_word(scanner.read(WORD_ENDS))
        self._end_command("")

    @property
    def _program(self) -> str:
        return joined(self._words[0][:4]) if self._words else ""

    def _assign(self, name: str, index: str | None, append: str) -> None:
        scanner, line, variables = self.scanner, self.scanner.line, self.scanner.variables
        if scanner.text.startswith("(", scanner.at):
            scanner.at += 1
            value = [Token(" ", line), *scanner.read(")", opened="("), Token(" ", line)]
        else:
            value = scanner.read(WORD_ENDS)
        if index:
            value = [Token(f" {joined(value)} ", line, f"The script sets {name} an element at a time")]
        if (append or index) and name in variables.values:
            value = [*scanner.lookup(name, line), *value]
        self._replaced.setdefault(name, variables.values.get(name))
        variables.set(name, value)

    def _add_word(self, word: Value) -> None:
        text, variables = joined(word), self.scanner.variables
        if self._program == "function" and text == "{":
            self._words = []
        if not self._words and text in (*_OPENING, *_CLOSING, *_TURNING, "then", "while", "until", "!"):
            if text in (*_CLOSING, *_TURNING):
                self.scanner.spend(variables.close_branch())
            if text in (*_OPENING, *_TURNING):
                variables.open_branch()
            return
        if not self._words and text not in _DECLARING:
            variables.values |= {name: old for name, old in self._replaced.items() if old is not None}
        self._words.append(word)
        self.scanner.rereading |= text in ("eval", "-c", "-lc")

    def _end_command(self, separator: str) -> None:
        scanner, variables = self.scanner, self.scanner.variables
        if self._program in _CHANGING:
            named = self._words[1:2] if self._program in ("for", "select") else self._words[1:]
            self._lose([match[0] for word in named if (match := _VARIABLE.match(joined(word)))])
        elif self._program == "unset":
            for word in self._words[1:]:
                variables.set(joined(word), [])
        elif self._words and self._program not in _SILENT:
            self.commands.append([each for word in self._words for each in split_words(word)])
        # After && the command may stand on the next line.
        waiting = self._conditional and separator == "\n" and not (self._words or self._replaced)
        if separator == ";;" or (self._conditional and not waiting):
            scanner.spend(variables.close_branch())
        if separator in (";;", "&&", "||"):
            variables.open_branch()
        self._conditional = waiting or separator in ("&&", "||")
        self._words, self._replaced, scanner.rereading = [], {}, False
        while separator == "\n" and self._here_documents:
            line = scanner.take(_LINE)
            if line is None or not line[0] or line[0].strip() == self._here_documents[0]:
                del self._here_documents[0]

    def _lose(self, names: list[str]) -> None:
        for name in names:
            unresolved = f"The script works out {name} as it runs"
            self.scanner.variables.set(name, [Token(f"${name}", self.scanner.line, unresolved)])
