"""How a transfer's tensors lie in its messages. Tensors are [batch, tokens, heads, width], and buffers are bytes.

A rank sends each peer one message, because HCCL allows no more in a batch. A message holds one contiguous plane for
each tensor, and all messages of a transfer lie in one buffer:

    | k for rank 1 | v for rank 1 | k for rank 3 | v for rank 3 |
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from planner.backend import Ints, Messages, ShardSpec, Transfer, expand, ints
from runtime.base.upload import upload

BYTE = torch.int8
# Kernels load 16 bytes at a time.
_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Segment:
    """The tokens and heads of a local tensor that one message carries."""

    peer: int
    tokens: slice | Ints
    count: int
    heads: slice
    _indices: dict[torch.device, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        return self.count, self.heads.stop - self.heads.start

    def token_list(self) -> Ints:
        return np.arange(self.tokens.start, self.tokens.stop) if isinstance(self.tokens, slice) else self.tokens

    def read(self, tensor: Tensor) -> Tensor:
        """A view where the tokens are one run, and a copy otherwise."""
        if isinstance(self.tokens, slice):
            return tensor[:, self.tokens, self.heads]
        return tensor[:, :, self.heads].index_select(1, self.index(tensor.device))

    def write(self, tensor: Tensor, part: Tensor) -> None:
        tokens = self.tokens if isinstance(self.tokens, slice) else self.index(tensor.device)
        tensor[:, tokens, self.heads] = part.to(tensor.dtype)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        if isinstance(self.tokens, slice):
            self.read(tensor).add_(part)
        else:
            self.write(tensor, self.read(tensor).add_(part))

    def index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = upload(cast(Ints, self.tokens), device)
        return self._indices[device]


class RankTransfer(NamedTuple):
    """One rank's messages in a transfer, by ascending peer, and the (tokens, heads) that it holds at each end.

    is_collective: the transfer is an all-to-all among the whole CP group.
    """

    step: Transfer
    rank: int
    ranks: int
    sends: list[Segment]
    receives: list[Segment]
    source_size: tuple[int, int]
    target_size: tuple[int, int]
    is_collective: bool

    @classmethod
    def of(cls, step: Transfer, rank: int) -> "RankTransfer":
        (sends, receives), ranks = step.messages(rank), len(step.source.heads)
        return cls(
            *(step, rank, ranks),
            _segments(sends, sends.receiver, step.source, rank),
            _segments(receives, receives.sender, step.target, rank),
            local_size(step.source, rank),
            local_size(step.target, rank),
            step.is_collective,
        )


class Format(NamedTuple):
    """What the tensors of a transfer are, besides their tokens and heads."""

    batch: int
    widths: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]


class Plane(NamedTuple):
    """A contiguous tensor in a buffer. offset: in elements of its dtype."""

    dtype: torch.dtype
    shape: tuple[int, int, int, int]
    offset: int

    def of(self, buffer: Tensor) -> Tensor:
        _, tokens, heads, width = self.shape
        strides = (tokens * heads * width, heads * width, width, 1)
        return buffer.view(self.dtype).as_strided(self.shape, strides, self.offset)


class WireLayout:
    """The buffer of the messages that a rank sends, or of those that it receives.

    spans: each segment's bytes in the buffer. planes: each segment's tensors.
    mirrors: the buffer equals the local tensors, end to end. They can then be the buffer, and nothing is copied.
    """

    def __init__(
        self, segments: list[Segment], size: tuple[int, int], form: Format, *, may_overlap: bool, dense: bool
    ) -> None:
        """may_overlap: messages may share bytes. dense: each follows the last without a gap, as all-to-all needs."""
        self.segments, self.size, self.form = segments, size, form
        starts = _places_in_the_tensors(segments, size, form) if may_overlap else None
        lengths = [message_bytes(segment.size, form) for segment in segments]
        end_to_end = np.cumsum([0, *(length if dense else _aligned(length) for length in lengths)]).tolist()
        self.mirrors = starts is not None and (not dense or starts == end_to_end[:-1])
        if starts is None or not self.mirrors:
            starts = end_to_end[:-1]
        self.nbytes: int = message_bytes(size, form) if self.mirrors else end_to_end[-1]
        self.spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        self.planes = [planes_of(segment.size, form, start) for segment, start in zip(segments, starts, strict=True)]

    def distinct(self) -> list[tuple[Segment, list[Plane]]]:
        """The segments to pack. Several peers may get the same bytes."""
        by_start = {span.start: each for span, *each in zip(self.spans, self.segments, self.planes, strict=True)}
        return [cast(tuple[Segment, list[Plane]], tuple(each)) for each in by_start.values()]


def new_buffer(nbytes: int, device: torch.device) -> Tensor:
    """It is rounded up, so that it can be viewed as any dtype."""
    return torch.empty(_aligned(nbytes), dtype=BYTE, device=device)


def buffer_under(tensors: Sequence[Tensor], nbytes: int) -> Tensor:
    """The bytes of one contiguous tensor, or the buffer of which several tensors are the planes."""
    as_bytes = tensors[0].view(-1).view(BYTE)
    return as_bytes if len(tensors) == 1 else as_bytes.as_strided((nbytes,), (1,), 0)


def message_bytes(size: tuple[int, int], form: Format) -> int:
    return form.batch * prod(size) * sum(w * d.itemsize for w, d in zip(form.widths, form.dtypes, strict=True))


def planes_of(size: tuple[int, int], form: Format, start: int = 0) -> list[Plane]:
    """The float32 log-sum-exp goes last, to leave the others aligned, unless that would misalign itself."""
    cells, items = form.batch * prod(size), [dtype.itemsize for dtype in form.dtypes]
    narrow = sum(cells * width * item for width, item in zip(form.widths, items, strict=True) if item < max(items))
    planes = {}
    for index in sorted(range(len(items)), key=items.__getitem__, reverse=narrow % max(items) > 0):
        planes[index] = Plane(form.dtypes[index], (form.batch, *size, form.widths[index]), start // items[index])
        start += cells * form.widths[index] * items[index]
    return [planes[index] for index in range(len(items))]


def local_size(shard_spec: ShardSpec, rank: int) -> tuple[int, int]:
    """The tokens and heads that a rank holds."""
    first, last = shard_spec.heads[rank].tolist()
    return int(shard_spec.tokens(ints([rank])).sizes()[0]), last - first


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _places_in_the_tensors(segments: list[Segment], size: tuple[int, int], form: Format) -> list[int] | None:
    """Where each message starts in the local tensors laid end to end, if each is one run of their bytes."""
    if not segments:
        return None
    if all(segment.size == size for segment in segments):
        return [0] * len(segments)
    runs = [s.tokens.start for s in segments if isinstance(s.tokens, slice) and s.size[1] == size[1]]
    covered = sum(segment.count for segment in segments) >= size[0]
    if form.batch == len(form.widths) == 1 and len(runs) == len(segments) and covered:
        return [message_bytes((start, size[1]), form) for start in runs]
    return None


def _segments(messages: Messages, peers: Ints, shard_spec: ShardSpec, rank: int) -> list[Segment]:
    tokens = messages.tokens
    start = shard_spec.tokens(ints([rank])).local(tokens.row * 0, tokens.start)
    stop = start + tokens.stop - tokens.start
    bounds = tokens.row.searchsorted(range(len(peers) + 1)).tolist()
    heads = (messages.heads - shard_spec.heads[rank, 0]).tolist()
    segments = []
    for index, (peer, count) in enumerate(zip(peers.tolist(), tokens.sizes().tolist(), strict=True)):
        ranges = slice(bounds[index], bounds[index + 1])
        first, last = int(start[ranges][0]), int(stop[ranges][-1])
        where = slice(first, last) if last - first == count else expand(start[ranges], stop[ranges])[1]
        segments.append(Segment(peer, where, count, slice(*heads[index])))
    return sorted(segments, key=lambda segment: segment.peer)
