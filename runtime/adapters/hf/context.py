"""One forward of a transformers model. It goes down as a keyword, which a recomputation is given again."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runtime.adapters.common.batch_metadata import TextInputs
from runtime.adapters.common.forward_context import Batch
from runtime.adapters.common.rng_streams import Streams

RUN_KEYWORD = "seqplan_batch"

HeadInput = Literal["all", "local", "none"]


@dataclass(eq=False, kw_only=True)
class Run(Batch):
    """last: the sequence whose result the head reads. head_sees: which tokens of it the model's own head gets.

    key_masks: [rows, tokens], for a sequence whose padded positions must be computed too, as the head reads them.
    biases: the position bias, or None, of each attention module that would build a dense one.
    handed: the last stack's local results, until the head takes them.
    fuse: for a multimodal model, from the base model's arguments to those with the towers' features put in.
    extras: arguments for the last stack that are shards already.
    scope: what lasts from the last stack to the end of the model's forward.
    """

    inputs: dict[str, TextInputs]
    last: str
    head_sees: HeadInput
    streams: Streams
    key_masks: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[nn.Module, nn.Module | None] = field(default_factory=dict)
    handed: dict[str, tuple[Tensor, ...]] = field(default_factory=dict)
    fuse: Callable[["Run", dict[str, Any]], dict[str, Any]] | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    scope: ExitStack = field(default_factory=ExitStack)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def local(self, x: Tensor, sequence: str) -> Tensor:
        """The shard of a [rows, tokens, ...] tensor that may be one already. A shard of full length is the whole."""
        return self.shard(x, 1, sequence) if x.shape[1] == self.compiled.shape(sequence).length else x

    def check_attended(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self.attended:
                raise ValueError(
                    f"{type(module).__name__} did not call the attention of its plan, so it saw only a shard."
                )

    def whole(self, x: Tensor, sequence: str) -> Tensor:
        return self.gather(self.local(x, sequence), 1, sequence)

    def held(self, x: Tensor, sequence: str) -> Tensor:
        """The shard without the filler."""
        return self.without_filler(self.local(x, sequence), 1, sequence)
