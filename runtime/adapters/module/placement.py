"""One forward of a plain model, and where a tensor holds its tokens."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from runtime.adapters.common.forward_context import Batch
from runtime.adapters.module.stack_inspection import running_modules
from runtime.comm.sharding import local_positions


@dataclass(eq=False)
class Run:
    """names: of the model's modules. number: counts the model's forwards. finished: the forward has returned.

    mixed: for each sequence, an operation that needed all of it since the last attention.
    borrowed: views that were taken of gathered copies, with their versions. Writing to one changes no shard.
    watcher: the last hook that was shown the shape of a shard. nodes: the numbers of the forward's autograd nodes.
    """

    batch: Batch
    names: dict[nn.Module, str]
    number: int
    finished: bool = False
    attended: bool = False
    mixed: dict[str, str] = field(default_factory=dict)
    borrowed: list[tuple[Tensor, int, str]] = field(default_factory=list)
    watcher: Any = None
    nodes: range = range(0)

    def modules(self) -> list[nn.Module]:
        """The model's modules that are running, innermost first."""
        return [module for module in running_modules() if module in self.names]

    def where(self) -> str:
        return next((f"{self.names[m]} ({type(m).__name__})".strip() for m in self.modules()), "the model")

    def is_packed(self, sequence: str) -> bool:
        return self.batch.compiled.shape(sequence).packed

    def hides_more(self, sequence: str) -> bool:
        """Whether the plan hides pairs of which the model knows nothing."""
        compiled = self.batch.compiled
        return bool(compiled.masks) or any(row.padding or row.documents[1:] for row in compiled.shape(sequence).rows)


@dataclass(frozen=True)
class Place:
    """The dim `dim` counts outer x tokens x inner entries, as after a reshape that joins the batch or the heads."""

    run: Run
    sequence: str
    dim: int
    outer: int = 1
    inner: int = 1

    @property
    def length(self) -> int:
        return self.run.batch.compiled.shape(self.sequence).length

    @property
    def size(self) -> int:
        """Of the dim in the whole tensor."""
        return self.outer * self.length * self.inner

    @property
    def held(self) -> int:
        """Of the dim on this rank."""
        return self.outer * len(self.positions(torch.device("cpu"))) * self.inner

    def positions(self, device: torch.device) -> Tensor:
        return local_positions(self.run.batch.compiled, self.sequence, device)

    def at(self, dim: int) -> "Place":
        return replace(self, dim=dim)

    def reshaped(self, old: torch.Size, new: torch.Size) -> "Place | None":
        """The place after a reshape between two whole shapes, or None if that cuts the tokens over several dims."""
        before = prod(old[: self.dim]) * self.outer
        # A lone token fits several dims, and is then given the smallest.
        for dim, size in sorted(enumerate(new), key=lambda entry: entry[1]):
            outer, rest = divmod(before, prod(new[:dim]))
            if not rest and size % (outer * self.length) == 0:
                return replace(self, dim=dim, outer=outer, inner=size // (outer * self.length))
        return None
