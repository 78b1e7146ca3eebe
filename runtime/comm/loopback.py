"""A stand-in for the other ranks, so that one rank's program can run alone: in a self-check, or in a benchmark."""

from contextlib import nullcontext

import torch
from torch import Tensor

from runtime.base.meter import Meter
from runtime.comm.transport import Message, Wait
from runtime.comm.wire import BYTE


class Loopback:
    """Each message that would arrive is copied from `noise`, which is as large as any of them.

    sent: a copy of each message that was sent, if `records` is set.
    """

    def __init__(self, noise: Tensor, *, records: bool = False) -> None:
        self._noise, self._records = noise.view(-1).view(BYTE), records
        self.sent: list[Tensor] = []
        self.meter = Meter()

    def turn(self) -> nullcontext[None]:
        return nullcontext()

    def post(self, step: str, sends: list[Message], receives: list[Message], device: torch.device) -> Wait:
        if self._records:
            self.sent += [message.clone() for _, message in sends]
        for _, message in receives:
            message.copy_(self._noise[: len(message)])
        return lambda: None

    def all_to_all(self, step: str, sent: Tensor, sends: list[int], received: Tensor, receives: list[int]) -> Wait:
        return self.post(step, [(0, sent)], [(0, received)], sent.device)
