"""Saved tensors that wait in host memory, and travel on a side stream while the next layer computes.

    forward    layer 0 | layer 1 | layer 2          backward   layer 2 | layer 1 | layer 0
    to host    input 0 | input 1 | input 2          to device  input 1 | input 0 |

torch's `save_on_cpu`, which transformers uses, copies on the compute stream.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.base import streams
from runtime.base.torch_internals import write_count

# torch rounds each block of pinned memory up to a power of two, which could nearly double the host's need.
_BLOCK_BYTES = 1 << 26


class SideStream:
    """Copies between one device and the host, in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = streams.side_stream(device, "offload")

    def host_block(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor], on_device: Tensor) -> object:
        """The copies begin after all that the compute stream has been given so far. The result is for `wait`."""
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        # A graph that is dropped early frees the tensor without a wait.
        on_device.record_stream(self._stream)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        """The compute stream waits, and the host goes on."""
        torch.accelerator.current_stream(self._device).wait_event(event)


class _AtOnce(SideStream):
    """For CPU ranks. Their copies lie outside torch's allocator, so that its record shows what a device would hold."""

    def __init__(self) -> None:
        pass

    def host_block(self, size: int) -> Tensor:
        return torch.from_numpy(np.empty(size, np.uint8))

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor], on_device: Tensor) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def wait(self, event: object) -> None:
        pass


def side_stream(device: torch.device) -> SideStream:
    return _AtOnce() if device.type == "cpu" else SideStream(device)


class _HostCopy:
    """A saved tensor in host memory. earlier: the copy that was saved before it, which backward needs next."""

    def __init__(self, x: Tensor, stream: SideStream, earlier: "weakref.ref[_HostCopy] | None") -> None:
        self._stream, self._earlier = stream, earlier
        self._order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
        dense = x.detach().permute(self._order).contiguous()
        self._shape, self._dtype, self._device = dense.shape, x.dtype, x.device
        sources = _blocks(dense)
        self._host = [stream.host_block(len(block)) for block in sources]
        self._on_device: Tensor | None = dense
        self._writes, self._event = write_count(dense), stream.start(self._host, sources, dense)

    def release(self) -> Tensor | None:
        """Let go of the device's tensor, once the copy from it or into it is done."""
        dense, self._on_device = self._on_device, None
        if dense is not None:
            self._stream.wait(self._event)
            if write_count(dense) != self._writes:
                raise RuntimeError("A layer has changed its input in place, so memory.checkpoint cannot run it again.")
        return dense

    def fetch(self) -> None:
        if self._on_device is None:
            dense = self._on_device = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._event = self._stream.start(_blocks(dense), self._host, dense)
            self._writes = write_count(dense)

    def take(self) -> Tensor:
        self.fetch()
        dense = self.release()
        assert dense is not None
        if self._earlier is not None and (earlier := self._earlier()) is not None:
            earlier.fetch()
        return dense.permute([self._order.index(dim) for dim in range(dense.ndim)])


def _blocks(dense: Tensor) -> Sequence[Tensor]:
    return torch.split(dense.view(-1).view(torch.uint8), _BLOCK_BYTES)


class Offloader:
    """For the layers of one model. The autograd graph owns the copies, so they are freed with it."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, SideStream] = {}
        self._latest: weakref.ref[_HostCopy] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model starts afresh."""
        return type(self), ()

    @contextmanager
    def saving(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Inside, these go to the host if autograd saves them. Each leaves the device when the next one starts out."""
        # autograd keeps the hooks as long as the graph, so they must not hold the tensors.
        wanted = {_identity(x) for x in tensors if x.numel()}

        def pack(x: Tensor) -> object:
            if type(x) is not Tensor or _identity(x) not in wanted:
                return x.detach()
            if self._latest is not None and (latest := self._latest()) is not None:
                latest.release()
            if x.device not in self._streams:
                self._streams[x.device] = side_stream(x.device)
            copy = _HostCopy(x, self._streams[x.device], self._latest)
            self._latest = weakref.ref(copy)
            return copy

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield


def _identity(x: Tensor) -> tuple[int, torch.Size]:
    return x.data_ptr(), x.shape


def _unpack(saved: _HostCopy | Tensor) -> Tensor:
    return saved.take() if isinstance(saved, _HostCopy) else saved
