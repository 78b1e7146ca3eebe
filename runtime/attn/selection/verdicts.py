"""What the trial of each candidate has found, kept on disk: one file and one lock for each candidate.

A damaged file counts as no verdict, and a folder that cannot be written costs only the time of the trials.
"""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated

import filelock
import torch
from pydantic import BaseModel, Field, model_validator

from planner.backend import write_whole
from runtime.kernels.base import Traits

_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Verdict(BaseModel, frozen=True):
    """Either why a candidate is unfit, or its TFLOP/s on each kind of tile."""

    candidate: str
    fault: str | None = None
    forward: tuple[_Rate, _Rate, _Rate] | None = None
    backward: tuple[_Rate, _Rate, _Rate] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Verdict":
        if not (self.fault or (self.forward and self.backward)):
            raise ValueError("it has neither a fault nor rates")
        return self


class VerdictCache:
    """The verdicts for one model of device, one set of versions and one layer's traits."""

    def __init__(self, traits: Traits) -> None:
        # The number of heads changes no kernel, and the size of the softcap only an argument.
        layer = replace(traits, device=torch.device(traits.device.type), heads=0, softcap=float(traits.softcap > 0))
        key = (_device_name(traits.device), torch.__version__, torch.version.cuda, _software(), layer)
        default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "seqplan"
        self.folder = Path(os.environ.get("SEQPLAN_CACHE") or default) / "kernels" / _digest(repr(key))

    @contextmanager
    def lock(self, candidate: str, timeout: float) -> Iterator[bool]:
        """Yield False if another process still holds the candidate after `timeout` seconds."""
        with ExitStack() as held:
            is_free = True
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self._path(candidate).with_suffix(".lock"), timeout=timeout))
            except filelock.Timeout:
                is_free = False
            except (OSError, NotImplementedError):  # The folder is read-only, or its file system has no locks.
                pass
            yield is_free

    def read(self, candidate: str) -> Verdict | None:
        with suppress(OSError, ValueError):
            verdict = Verdict.model_validate_json(self._path(candidate).read_bytes())
            return verdict if verdict.candidate == candidate else None
        return None

    def write(self, verdict: Verdict) -> None:
        with suppress(OSError):
            write_whole(self._path(verdict.candidate), verdict.model_dump_json(indent=1))

    def forget(self, candidate: str) -> None:
        with suppress(OSError):
            self._path(candidate).unlink()

    def _path(self, candidate: str) -> Path:
        return self.folder / f"{_digest(candidate)}.json"


def _device_name(device: torch.device) -> str:
    if device.type in ("cpu", "meta"):
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return str(torch.get_device_module(device).get_device_name(device))


@cache
def _software() -> str:
    """The versions of Triton and torch_npu, and our own source as far as it runs in a trial."""
    versions = [each.version for name in ("triton", "torch-npu") for each in metadata.distributions(name=name)]
    runtime = Path(__file__).parents[2]
    sources = sorted(path for folder in ("attn", "kernels") for path in (runtime / folder).rglob("*.py"))
    return _digest(repr((versions, [path.read_bytes() for path in sources])))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
