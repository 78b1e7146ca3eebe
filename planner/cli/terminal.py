"""Print styled text, in plain characters where the terminal has no others."""

from rich.console import Console
from rich.text import Text

from planner.explain.ascii_art import PLAIN_CHARACTERS


def show(text: Text, *, stderr: bool = False) -> None:
    console = Console(soft_wrap=True, stderr=stderr)
    if not console.encoding.startswith("utf"):
        text.plain = text.plain.translate(PLAIN_CHARACTERS)
    console.print(text)
