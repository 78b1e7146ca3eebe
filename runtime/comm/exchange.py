"""One rank's part in a transfer step: pack the messages, post them, and unpack what arrives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from runtime.base.meter import Meter
from runtime.base.online_softmax import Partial
from runtime.base.torch_internals import copy_each
from runtime.comm.transport import Message, Wait
from runtime.comm.wire import (
    Format,
    RankTransfer,
    Segment,
    WireLayout,
    buffer_under,
    new_buffer,
    planes_of,
)

Finish = Callable[[Sequence[Tensor]], None]
"""It awaits a transfer, and writes what has arrived to the targets."""


class Wire(Protocol):
    """What a transfer needs of a process group."""

    meter: Meter

    def turn(self) -> AbstractContextManager[None]: ...

    def post(self, step: str, sends: list[Message], receives: list[Message], device: torch.device) -> Wait: ...

    def all_to_all(self, step: str, sent: Tensor, sends: list[int], received: Tensor, receives: list[int]) -> Wait: ...


class Exchange:
    """Everything about a transfer that does not depend on the tensors' values.

    sends_in_place, lands_in_place: the sources, or the targets, are the buffer.
    """

    def __init__(
        self, transfer: RankTransfer, form: Format, *, sources_share_a_buffer: bool = False, packs_own: bool = False
    ) -> None:
        """packs_own: what the rank keeps goes through the buffers too, so that one kernel packs or unpacks it all."""
        self.transfer, self.form, self.name = transfer, form, transfer.step.name
        rank, dense, copies = transfer.rank, transfer.is_collective, transfer.step.combine == "copy"
        self._own = None
        if not (packs_own or dense):
            ends = [segment for segment in (*transfer.sends, *transfer.receives) if segment.peer == rank]
            self._own = (ends[0], ends[1]) if ends else None

        def layout(segments: list[Segment], size: tuple[int, int], may_overlap: bool) -> WireLayout:
            whole = WireLayout(segments, size, form, may_overlap=may_overlap, dense=dense)
            if self._own is None or whole.mirrors:
                return whole
            return WireLayout([s for s in segments if s.peer != rank], size, form, may_overlap=False, dense=False)

        self.outgoing = layout(transfer.sends, transfer.source_size, True)
        self.incoming = layout(transfer.receives, transfer.target_size, copies)
        self.sends_in_place = self.outgoing.mirrors and (sources_share_a_buffer or len(form.widths) == 1)
        self.lands_in_place = self.incoming.mirrors
        self._target_planes = planes_of(transfer.target_size, form)
        self._to_pack = self.outgoing.distinct()
        self._sends, self._receives = (
            {segment.peer: span for segment, span in zip(side.segments, side.spans, strict=True)}
            for side in (self.outgoing, self.incoming)
        )
        self._splits = [
            [spans[peer].stop - spans[peer].start if peer in spans else 0 for peer in range(transfer.ranks)]
            for spans in ((self._sends, self._receives) if dense else ())
        ]
        own_spans = (self._sends.pop(rank, None), self._receives.pop(rank, None))
        self._own_spans = own_spans if self._own is None and own_spans[0] is not None else None

    def new_targets(self, device: torch.device) -> list[Tensor]:
        """The tensors that a copy fills."""
        if self.lands_in_place and len(self._target_planes) > 1:
            buffer = new_buffer(self.incoming.nbytes, device)
            return [plane.of(buffer) for plane in self._target_planes]
        return [torch.empty(plane.shape, dtype=plane.dtype, device=device) for plane in self._target_planes]

    def landing_buffer(self, targets: Sequence[Tensor], device: torch.device) -> Tensor:
        nbytes = self.incoming.nbytes
        return buffer_under(targets, nbytes) if self.lands_in_place else new_buffer(nbytes, device)

    def post(self, wire: Wire, sent: Tensor, received: Tensor) -> Wait:
        if self._splits:
            sent, received = sent[: self.outgoing.nbytes], received[: self.incoming.nbytes]
            return wire.all_to_all(self.name, sent, self._splits[0], received, self._splits[1])
        if self._own_spans is not None:
            received[self._own_spans[1]].copy_(sent[self._own_spans[0]])
        sends = [(peer, sent[span]) for peer, span in self._sends.items()]
        receives = [(peer, received[span]) for peer, span in self._receives.items()]
        return wire.post(self.name, sends, receives, sent.device)

    def start(self, wire: Wire, sources: Sequence[Tensor], new_targets: Sequence[Tensor] = ()) -> Finish:
        """Pack and post with torch's own ops. new_targets: those of a copy."""
        received = self.landing_buffer(new_targets, sources[0].device)
        wait = self.post(wire, self._packed(sources), received)
        own = [] if self._own is None else [(self._own[1], [self._own[0].read(source) for source in sources])]

        def finish(targets: Sequence[Tensor]) -> None:
            wait()
            arrivals = list(own)
            if not self.lands_in_place:
                for segment, planes in zip(self.incoming.segments, self.incoming.planes, strict=True):
                    arrivals.append((segment, [plane.of(received) for plane in planes]))
            for segment, parts in arrivals:
                self._combine(segment, targets, parts)

        return finish

    def _packed(self, sources: Sequence[Tensor]) -> Tensor:
        if self.sends_in_place:
            if len(sources) == 1:
                sources = [sources[0].to(self.form.dtypes[0], memory_format=torch.contiguous_format).contiguous()]
            return buffer_under(sources, self.outgoing.nbytes)
        buffer, planes, parts = new_buffer(self.outgoing.nbytes, sources[0].device), [], []
        for segment, places in self._to_pack:
            for source, place in zip(sources, places, strict=True):
                if isinstance(segment.tokens, slice) or source.dtype != place.dtype:
                    planes.append(place.of(buffer))
                    parts.append(segment.read(source))
                else:
                    index = segment.index(source.device)
                    torch.index_select(source[:, :, segment.heads], 1, index, out=place.of(buffer))
        if planes:
            copy_each(planes, parts)
        return buffer

    def _combine(self, segment: Segment, targets: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        combine = self.transfer.step.combine
        if combine == "merge":
            merged = Partial(*map(segment.read, targets))
            merged.merge(*parts)
            parts = merged
        for target, part in zip(targets, parts, strict=True):
            (segment.add if combine == "add" else segment.write)(target, part)
