"""Find and read the file behind a SPEC argument, and write files whole or not at all."""

import os
import stat
import uuid
from pathlib import Path

from planner.errors import SpecError, printable, suggest
from planner.spec.yaml_reader import MAX_BYTES, decode

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder() -> Path:
    """`specs/` lies inside the package in a wheel, and beside it in a checkout."""
    inside = _PACKAGE / "specs"
    return inside if inside.is_dir() else _PACKAGE.parent / "specs"


def find_spec(name: str | os.PathLike[str]) -> Path:
    """A file of that name, or else the shipped spec."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    shipped = {file.stem: file for file in sorted(shipped_folder().glob("*.yaml"))}
    word = os.fspath(name)
    if word in shipped:
        return shipped[word]
    found = "a folder" if os.path.isdir(path) else "no such file"
    raise SpecError(printable(f"{word}: {found}, and no shipped spec has that name. {suggest(word, shipped)}"))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(printable(f"{path}: cannot be read: {error.strerror}.")) from None
    if len(raw) > MAX_BYTES:
        raise SpecError(printable(f"{path}:1: The file is larger than {MAX_BYTES >> 20} MiB. Is it the right file?"))
    return decode(raw)


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """A failure leaves what was at `path` as it was."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe cannot be replaced, and a folder fails here with the right error.
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
