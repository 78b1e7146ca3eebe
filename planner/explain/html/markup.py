"""HTML and SVG in which a plain string is always text, and small PNG images."""

import base64
import html
import struct
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from planner.errors import printable


class Markup(str):
    """What `tag` made, and so may be put in a page as it is."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """In an attribute's name `_` stands for `-`, and a last one is dropped."""
    words = {key: value if isinstance(value, str) else f"{value:.6g}" for key, value in attributes.items()}
    listed = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(word)}"' for key, word in words.items())
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{listed}>{''.join(p if isinstance(p, Markup) else _text(p) for p in parts)}</{name}>")


def _text(text: str) -> str:
    return html.escape(printable(text))


def png(pixels: NDArray[np.generic]) -> str:
    """A data address for [height, width, 3] values from 0 to 255."""
    height, width = pixels.shape[:2]
    rows = np.zeros((height, 1 + 3 * width), dtype=np.uint8)
    rows[:, 1:] = pixels.reshape(height, -1)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows.tobytes()))
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (*chunks, b"IEND"))
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
