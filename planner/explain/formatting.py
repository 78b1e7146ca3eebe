"""Numbers, shapes and tables as `explain` writes them. Text from a spec is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from planner.errors import printable

_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red", "bright_cyan", "bright_yellow")


def colour(rank: int) -> str:
    return _COLOURS[rank % len(_COLOURS)]


def line(*parts: str | tuple[str, str] | Text) -> Text:
    """Parts are plain text, (text, style), or styled already."""
    safe = (
        p if isinstance(p, Text) else printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts
    )
    return Text.assemble(*safe)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_bytes(size: float) -> str:
    return _scaled(size, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    number = seconds * scale
    return f"{number:,.{0 if number >= 100 or not number else 1 if number >= 10 else 2}f} {unit}"


def format_number(number: float) -> str:
    return _scaled(number, 1000, ("", " k", " M", " G", " T", " P"))


def _scaled(number: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while number >= base and power + 1 < len(units):
        number, power = number / base, power + 1
    return f"{number:.{0 if power == 0 or number >= 100 else 1}f}{units[power]}"


def few(items: Sequence[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def spans(ranges: Iterable[Sequence[int]], most: int = 4) -> str:
    return few([f"{start}:{stop}" for start, stop in ranges], most) or "none"


def table(rows: Sequence[Sequence[str | Text]], align: str, *, header: bool = True) -> list[Text]:
    """align: `l` or `r` for each column. A row of one cell is written as it is, and sets no width."""
    cells = [[line(cell) for cell in row] for row in rows]
    widths = [max((row[i].cell_len for row in cells if len(row) > 1), default=0) for i in range(len(align))]
    lines = []
    for row in cells:
        for cell, width, side in zip(row if len(row) > 1 else (), widths, align, strict=False):
            cell.align("left" if side == "l" else "right", width)
        lines.append(line("  ", Text("  ").join(row)))
    if header:
        lines[0].stylize("dim")
    return lines
