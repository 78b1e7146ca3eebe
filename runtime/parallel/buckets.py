"""Collectives over many tensors in calls of bounded size, and a way to run them beside the computation."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base.online_softmax import accum_dtype
from runtime.base.streams import side_stream
from runtime.base.torch_internals import traced
from runtime.comm.transport import Group

BUCKET_ELEMENTS = 1 << 23


def broadcast(group: Group, tensors: Iterable[Tensor]) -> None:
    """Give every rank the first rank's values."""
    if group.size > 1:
        in_buckets(tensors, lambda flat: group.broadcast(flat.view(torch.uint8)).view(flat.dtype))


def average(group: Group, tensors: Iterable[Tensor], may_write: "Guard" = lambda: nullcontext(True)) -> None:
    """Replace each tensor by its mean over the group. The sum is taken in float32 at least."""

    def mean(flat: Tensor) -> Tensor:
        return group.all_reduce(flat.to(accum_dtype(flat.dtype)), "average gradients").div_(group.size)

    with traced("average gradients"):
        in_buckets(tensors, mean, may_write)


Guard = Callable[[], AbstractContextManager[bool]]
"""Entered around the writing of each result, which is left out where it gives False."""


@torch.no_grad()
def in_buckets(
    tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor], may_write: Guard = lambda: nullcontext(True)
) -> None:
    """Replace each tensor by its part of the collective's result, with few calls of bounded size."""

    def flush(bucket: list[Tensor]) -> None:
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        with may_write() as allowed:
            parts = flat.split([tensor.numel() for tensor in bucket])
            for tensor, part in zip(bucket, parts, strict=True) if allowed else ():
                tensor.copy_(part.view_as(tensor))

    bucket: list[Tensor] = []
    elements = 0
    for whole in tensors:
        for tensor in whole.view(-1).split(BUCKET_ELEMENTS) if whole.is_contiguous() else (whole,):
            alike = bucket and (bucket[0].dtype, bucket[0].device) == (tensor.dtype, tensor.device)
            if bucket and (not alike or elements + tensor.numel() > BUCKET_ELEMENTS):
                flush(bucket)
                bucket, elements = [], 0
            bucket.append(tensor)
            elements += tensor.numel()
    if bucket:
        flush(bucket)


class Zeros(NamedTuple):
    """Sent in place of a gradient that this rank lacks. They exist only while they travel, and the mean is dropped."""

    like: Tensor
    dtype: torch.dtype

    def numel(self) -> int:
        return self.like.numel()


def _made(parts: list[Tensor | Zeros]) -> Iterator[Tensor]:
    return (torch.zeros_like(x.like, dtype=x.dtype) if isinstance(x, Zeros) else x for x in parts)


class BackgroundAverage:
    """Averages tensors in place while the caller goes on: on a side stream of an accelerator, or else in a thread.

    The group must carry nothing else meanwhile. It holds one bucket's worth of memory, however much is queued.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._counted, self._device = group, device
        self._group = group.detached() if device.type == "cpu" else group
        self._tensors: list[Tensor | Zeros] = []
        self._queue: SimpleQueue[list[Tensor | Zeros] | None] = SimpleQueue()
        self._lock, self._cancelled = threading.Lock(), False
        self._error: Exception | None = None
        self._thread = self._stream = None
        if device.type == "cpu":
            self._thread = threading.Thread(target=self._serve, name="seqplan-gradients", daemon=True)
            self._thread.start()
        elif device.type != "meta":
            self._stream = side_stream(device, "gradients")

    def add(self, tensors: list[Tensor | Zeros]) -> None:
        """Nothing may write to the tensors until `wait` or `cancel`."""
        self._tensors += tensors  # The allocator must not hand their memory to another stream meanwhile.
        if self._thread is not None:
            self._counted.calls += 1
            self._queue.put(tensors)
        elif self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))
            with self._stream:
                average(self._group, _made(tensors))
        else:
            average(self._group, _made(tensors))

    def wait(self) -> None:
        """What the caller computes from now on sees the means. On an accelerator the host does not wait."""
        self._close()
        if self._thread is not None:
            self._thread.join()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """No later write of the caller's is overwritten. The collectives still run, as the peers expect them."""
        with self._lock:
            self._cancelled = True
        self._close()

    def join(self) -> None:
        """After `cancel`: wait until the group is free again."""
        if self._thread is not None:
            self._thread.join()

    def _close(self) -> None:
        self._queue.put(None)
        if self._stream is not None:
            torch.accelerator.current_stream(self._device).wait_stream(self._stream)
        self._tensors = []

    def _serve(self) -> None:
        try:
            while (tensors := self._queue.get()) is not None:
                average(self._group, _made(tensors), self._unless_cancelled)
        except Exception as error:  # Raised again by `wait`.
            self._error = error

    @contextmanager
    def _unless_cancelled(self) -> Iterator[bool]:
        with self._lock:
            yield not self._cancelled
