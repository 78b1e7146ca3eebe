"""What a check found. It is the same on every rank."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from planner.backend import printable
from runtime.comm.transport import Group

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_SCALE = 1 << 55


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    ok: bool

    def line(self, width: int) -> str:
        """width: of the subjects' column."""
        return printable(f"{'ok    ' if self.ok else 'FAILED'}  {self.subject:{width}}  {self.text}")


class Report:
    """The result of `runtime.check`. `ok` says whether all is well, and `str()` lists the findings."""

    def __init__(self, findings: list[Finding]) -> None:
        self._findings = findings

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self._findings)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(finding.subject) for finding in self._findings)
        return "\n".join(finding.line(width) for finding in self._findings)

    __repr__ = __str__


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES[dtype]


def difference(got: Tensor, want: Tensor, *, floor: float = 0.0) -> float:
    """The largest error, relative to the largest entry or to `floor`. A nan or another shape is infinitely far."""
    if got.shape != want.shape:
        return math.inf
    if not want.numel():
        return 0.0
    got, want = (tensor.detach().to("cpu", torch.float64) for tensor in (got, want))
    error = float(torch.where(got == want, 0, got - want).abs().max())
    scale = max(float(want.nan_to_num(0, 0, 0).abs().max()), floor)
    return math.inf if math.isnan(error) else error / scale if scale else error


def on_each_rank(group: Group, numbers: list[float]) -> list[list[float]]:
    """Every rank's numbers from 0 to 100, exchanged as integers, which every transport carries."""
    rows = group.all_gather([round(min(number, 100) * _SCALE) for number in numbers])
    return [[number / _SCALE for number in row] for row in rows]


def worst(group: Group, differences: dict[str, float]) -> tuple[str, float]:
    """The name and size of the largest difference on any rank."""
    largest = map(max, zip(*on_each_rank(group, list(differences.values())), strict=True))
    return max(zip(differences, largest, strict=True), key=lambda pair: pair[1])
