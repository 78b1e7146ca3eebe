"""Numbers and choices as people type them. Each parser's error continues a sentence after the key."""

import operator
import os
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from planner.errors import suggest

MAX_TOKENS = 1 << 28
MAX_DOCUMENTS = 1 << 20
MAX_RANKS = 4096

_NUMBER = re.compile(
    r"(?P<digits>[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d{1,2})?) ?(?P<unit>[km]?)", re.ASCII
)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
_BYTES = re.compile(r"(?P<digits>[\d,_.]+) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b", re.ASCII)

Documents = tuple[int, ...] | tuple[tuple[int, ...], ...]


def shown(value: object) -> str:
    """A value as it reads in a message."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    text = "empty" if value is None or value == "" else str(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _folded(value: object) -> str:
    """Lower case, with full-width letters and digits as plain ones."""
    return "".join(chr(ord(c) - 0xFEE0) if "\uff01" <= c <= "\uff5e" else c for c in str(value)).strip().lower()


def number(value: Any) -> Fraction:
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise ValueError(f"is {value}, which is not a number. Write a number.")
    if hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0:
        value = value.item() if hasattr(value, "item") else operator.index(value)
        if isinstance(value, int):
            return Fraction(value)
    text = _folded(value) if isinstance(value, str | float) else ""
    match = _NUMBER.fullmatch(text) if len(text) < 40 else None
    if match is None:
        raise ValueError(f"is {shown(value)}, which is not a number. Write it like 4096, 131_072 or 128k.")
    if re.match(r"[+-]?0[\d_]", text):
        raise ValueError(f"is {value}, which YAML reads as octal. Write it without the leading zero.")
    return Fraction(re.sub("[,_]", "", match["digits"])) * _UNITS[match["unit"]]


def whole(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        parsed = value if type(value) is int else number(value)
        if parsed.denominator != 1:
            raise ValueError(f"is {shown(value)}, which is not a whole number. Round it.")
        if not least <= parsed <= most:
            raise ValueError(f"is {shown(value)}. Use a number from {least} to {most:,}.")
        return int(parsed)

    return parse


def seconds(value: Any) -> float:
    parsed = number(value)
    if not 0 < parsed <= 10**7:
        raise ValueError(f"is {shown(value)}. Use a number of seconds above 0 and at most 10,000,000.")
    return float(parsed)


def byte_size(value: Any) -> int:
    """Bytes as a plain number, or with a unit: GiB counts in powers of 1,024 and GB in powers of 1,000."""
    match = _BYTES.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    try:
        size = number(match["digits"] if match else value)
    except ValueError:
        raise ValueError(f"is {shown(value)}, which is not a size. Write it like 20GiB, 500MB or 1048576.") from None
    if match and match["prefix"]:
        size *= (1024 if match["binary"] else 1000) ** ("kmgt".index(match["prefix"]) + 1)
    if not 1 <= size <= 1 << 60:
        raise ValueError(f"is {shown(value)}. Use a size from 1 byte to 1,048,576TiB.")
    return int(size)


def name_or_file(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"is {shown(value)}. Write the name of a preset or the path of a file.")
    return text.strip()


def choice(options: tuple[str, ...], aliases: Mapping[str, str] | None = None) -> Callable[[Any], str]:
    """Any letter case, with `-` or a space for `_`."""
    spellings = {option.replace("-", "_"): option for option in options}

    def parse(value: Any) -> str:
        word = re.sub("[- ]", "_", _folded(value))
        word = (aliases or {}).get(word, word)
        if word not in spellings:
            raise ValueError(f"is {shown(value)}. {suggest(word, options)}")
        return spellings[word]

    return parse


def as_list(value: Any) -> list[Any] | None:
    """The items of a list, tuple, range, array or tensor, and None for anything else."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else None


def counts(value: Any, *, least: int) -> tuple[int, ...]:
    items = as_list(value)
    if not items:
        raise ValueError(f"is {'empty' if items == [] else shown(value)}. Write a list of lengths, like [300, 700].")
    if len(items) > MAX_DOCUMENTS:
        raise ValueError(f"has {len(items):,} entries. The limit is {MAX_DOCUMENTS:,}.")
    parse, result = whole(least, MAX_TOKENS), []
    for index, item in enumerate(items):
        try:
            result.append(parse(item))
        except ValueError as error:
            raise ValueError(f"has an entry (number {index + 1}) that {error}") from None
    return tuple(result)


def documents(value: Any) -> Documents:
    """Document lengths, or a list of them for each row."""
    rows = as_list(value)
    if rows and as_list(rows[0]) is not None:
        return tuple(counts(row, least=1) for row in rows)
    return counts(value, least=1)


def parents(value: Any) -> Documents:
    """The parent of each document, or a list of them for each row."""
    rows = as_list(value)
    if rows and as_list(rows[0]) is not None:
        return tuple(counts(row, least=-1) for row in rows)
    return counts(value, least=-1)


def window(value: Any) -> int | tuple[int, int]:
    """The keys on a side with the query's own, or FlashAttention's (left, right), in which -1 is no limit."""
    sides = as_list(value)
    if isinstance(value, Mapping) and set(value) == {"left", "right"}:
        sides = [value["left"], value["right"]]
    if sides is None and not isinstance(value, Mapping):
        return whole(1, MAX_TOKENS)(value)
    if sides is None or len(sides) != 2:
        raise ValueError(f"is {shown(value)}. Write one number, or the keys before and after a query, like [127, 16].")
    left, right = counts(sides, least=-1)
    return left, right


def prefixes(value: Any) -> int | tuple[int, ...]:
    return whole(0, MAX_TOKENS)(value) if as_list(value) is None else counts(value, least=0)


def patterns(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else as_list(value)
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError(f"is {shown(value)}. Write a pattern over module names, like model.layers.*.self_attn.")
    return tuple(item.strip() for item in items)
