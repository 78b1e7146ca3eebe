"""Each kind of transfer on its own, with numbers that show where they came from."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from runtime.comm.transport import Group

Transfer = Callable[[Group, torch.device], bool]
"""Collective. Whether this rank received what it should."""


def _message(source: int, target: int, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Whole numbers below 256, which every dtype holds exactly."""
    return ((torch.arange(size) + 7 * source + 31 * target) % 251).to(device, dtype)


def _all_reduce(dtype: torch.dtype, group: Group, device: torch.device) -> bool:
    parts = [(torch.arange(1001) % group.size == rank) * (rank % 100 + 1) for rank in range(group.size)]
    total = group.all_reduce(parts[group.index].to(device, dtype, copy=True))
    return torch.equal(total.cpu(), torch.stack(parts).sum(0).to(dtype))


def _broadcast(group: Group, device: torch.device) -> bool:
    first, own = (_message(rank, 0, 1001, device, torch.bfloat16) for rank in (0, group.index))
    return torch.equal(group.broadcast(own), first)


def _all_gather(group: Group, device: torch.device) -> bool:
    wanted = torch.stack([_message(rank, 0, 1001, device, torch.bfloat16) for rank in range(group.size)])
    table = torch.zeros_like(wanted)
    table[group.index] = wanted[group.index]
    return torch.equal(group.fill_rows(table), wanted)


def _all_to_all(group: Group, device: torch.device) -> bool:
    """Of uneven sizes, and with nothing from the first rank to the last."""

    def between(source: int, target: int) -> Tensor:
        size = _uneven(source, target, group.size) * (not _first_to_last(source, target, group.size))
        return _message(source, target, size, device, torch.bfloat16)

    sends = [between(group.index, peer) for peer in range(group.size)]
    wanted = [between(peer, group.index) for peer in range(group.size)]
    received = torch.zeros_like(torch.cat(wanted))
    group.all_to_all("check", torch.cat(sends), [*map(len, sends)], received, [*map(len, wanted)])()
    return torch.equal(received, torch.cat(wanted))


def _send_and_receive(size_of: Callable[[int, int, int], int], group: Group, device: torch.device) -> bool:
    """size_of(source, target, ranks): the elements of a message, or 0 for none."""
    me, peers = group.index, [peer for peer in range(group.size) if peer != group.index]

    def between(source: int, target: int) -> Tensor:
        return _message(source, target, size_of(source, target, group.size), device, torch.bfloat16)

    sends = [(peer, message) for peer in peers if len(message := between(me, peer))]
    wanted = {peer: message for peer in peers if len(message := between(peer, me))}
    receives = [(peer, torch.zeros_like(message)) for peer, message in wanted.items()]
    group.post("check", sends, receives, device)()
    return all(torch.equal(received, wanted[peer]) for peer, received in receives)


def _around_a_ring(source: int, target: int, ranks: int) -> int:
    return (1 << 22) * (target == (source + 1) % ranks)


def _uneven(source: int, target: int, ranks: int) -> int:
    return 1001 + 17 * source + 5 * target


def _first_to_last(source: int, target: int, ranks: int) -> int:
    return 3 * (source == 0 and target == ranks - 1)


_SUMMED = (torch.float32, torch.bfloat16, torch.int64)
TRANSFERS: dict[str, Transfer] = {
    **{f"all-reduce of {str(dtype).removeprefix('torch.')}": partial(_all_reduce, dtype) for dtype in _SUMMED},
    "broadcast": _broadcast,
    "all-gather": _all_gather,
    "uneven all-to-all": _all_to_all,
    "8 MiB around a ring": partial(_send_and_receive, _around_a_ring),
    "to all peers in one batch": partial(_send_and_receive, _uneven),
    "one way, the others idle": partial(_send_and_receive, _first_to_last),
}
