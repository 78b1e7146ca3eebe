"""Read YAML into plain data and the line of each key, without letting YAML guess at types or run code."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from planner.errors import KeyPath, Problem, SpecError, dotted, printable

MAX_BYTES = 16 << 20
_MAX_DEPTH = 16
_MAX_VALUES = 1 << 21
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass
class Origin:
    """Where the keys of a spec were written. `typed` are the keys that came from `--set`."""

    name: str | None = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    typed: set[KeyPath] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    """Sentences about the model that the spec names."""
    doubt: str | None = None
    """Why its layers may have been read wrong."""

    def locate(self, problem: Problem) -> str:
        """The problem, after the place of its key or of the nearest key above it."""
        paths = [problem.path[:depth] for depth in range(len(problem.path), -1, -1)]
        if any(path in self.typed for path in paths):
            return f"--set: {problem}"
        if self.name is None:
            return str(problem)
        line = next((self.lines[path] for path in paths if path in self.lines), 1)
        return f"{printable(self.name)}:{line}: {problem}"


def decode(raw: bytes) -> str:
    """Text in any encoding that editors save."""
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding, errors="replace")
    if b"\0" in raw[:2] and len(raw) % 2 == 0:
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def parse(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Every scalar comes back as text or None. The schema decides what it means."""
    text = _tidied(text)
    reader = _Reader(text, name)
    try:
        return reader.document(), reader.lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if re.match(r" *\t", "".join(text.splitlines()[line : line + 1])):
            reader.fail(line, "This line is indented with a tab, which YAML forbids. Indent with spaces.")
        opened = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        reader.fail(line, f"This is not valid YAML: {error.problem}{opened}. Check indents, colons and brackets.")
    except (yaml.YAMLError, UnicodeError):
        control = re.search(r"[^\t\n\r -~\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, control.start()) if control else 0
        reader.fail(line, "This line holds a control character. Save the spec as plain text.")


def _tidied(text: str) -> str:
    """Undo what pasting does, and the parts of JSON as people write it that YAML lacks. Lines keep their numbers."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"^```\w*[ \t]*(?=\r?$)|^[ \t]*//.*?(?=\r?$)", "", text, flags=re.MULTILINE)
    if text.lstrip().startswith("{"):
        pair = r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
        text = re.sub(pair, lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text, flags=re.I)
    return text


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.lines: dict[KeyPath, int] = {}
        self._text = text
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def fail(self, line: int, text: str) -> NoReturn:
        raise SpecError(printable(f"{self.name}:{line + 1}: {text}")) from None

    def document(self) -> Any:
        self._events = yaml.parse(self._text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        data = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                found = self._value(next(self._events), ())
                if found is not None and data is not None:
                    self.fail(self._line(event), "A second YAML document starts here. Keep one spec in a file.")
                data = data if found is None else found
        return data

    @staticmethod
    def _line(event: Any) -> int:
        return int(event.start_mark.line)

    def _value(self, event: Any, path: KeyPath) -> Any:
        line, before = self._line(event), self._values
        self._values += 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self.fail(line, f"*{event.anchor} names no earlier anchor. Quote a value that begins with *.")
            value, size = self._anchors[event.anchor]
            self._values += size
        elif event.tag not in _PLAIN_TAGS:
            self.fail(line, f"{dotted(path) or 'The spec'} has the tag {event.tag}. Remove it: a spec is plain data.")
        elif len(path) > _MAX_DEPTH:
            self.fail(line, f"The spec nests deeper than {_MAX_DEPTH} levels. Flatten it.")
        else:
            value = self._fresh(event, path)
            if event.anchor is not None:
                self._anchors[event.anchor] = (value, self._values - before)
        if self._values > _MAX_VALUES:
            self.fail(line, f"The spec holds over {_MAX_VALUES:,} values, aliases expanded. Shorten it.")
        return value

    def _fresh(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            return None if not event.style and event.value in _NULLS else event.value
        return self._list(path) if isinstance(event, yaml.SequenceStartEvent) else self._mapping(path)

    def _list(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        previous, spaced, grouped = None, False, None
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            if isinstance(event, yaml.ScalarEvent) and isinstance(previous, yaml.ScalarEvent):
                touching = event.start_mark.index - previous.end_mark.index == 1  # type: ignore[union-attr]
                spaced |= not touching
                if touching and re.fullmatch(r"\d{1,3},\d{3}", pair := f"{previous.value},{event.value}"):
                    grouped = (event, pair)
            if grouped and (spaced or grouped[1][-3] == "0"):
                self.fail(
                    self._line(grouped[0]),
                    f"{dotted(path)} has {grouped[1]}, which YAML reads as two numbers. "
                    f"Write {grouped[1].replace(',', '_')}, or put a space after the comma.",
                )
            items.append(self._value(event, (*path, len(items))))
            previous = event
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line, key = self._line(event), self._value(event, path)
            if not isinstance(key, str):
                self.fail(line, f"{dotted(path) or 'The spec'} has a key that is not a word. Write `key: value`.")
            if key in own:
                first = self.lines[(*path, key)]
                self.fail(line, f"{dotted((*path, key))} is repeated: it is on line {first} too. Keep one.")
            self.lines[(*path, key)] = line + 1
            value = self._value(next(self._events), (*path, key))
            if key != "<<":
                own[key] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    self.fail(line, "<< must name a mapping. Write `<<: *anchor`.")
                merged = other | merged
        return merged | own
